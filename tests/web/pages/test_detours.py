"""What people do on the chat page besides sending one message after another."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.api import Chat, token
from tests.support.model import Held, calls, refuses, says
from tests.support.pages import PHONE, button, confirm, expect_texts, link, send
from tests.support.servers import eventually
from tests.support.uploads import image

pytestmark = pytest.mark.long


def stored(api):
    return sorted([turn["message"] for turn in Chat(api, it["id"]).turns()] for it in api.all("sessions"))


def test_a_first_message_keeps_a_conversation_of_its_own_and_a_refused_one_leaves_none(chat_page, node):
    page = chat_page()
    send(page, "x" * 501)
    expect(page.locator("#alert")).to_contain_text("too long")
    expect(page.locator("#message")).to_have_value("x" * 501)
    assert stored(node.api) == []

    page.clock.install()
    page.route("**/sessions?", lambda route: (route.fetch(), route.abort()), times=1)
    send(page, "first")
    expect(button(page, "Retry")).to_be_visible()
    link(page, "New conversation").click()
    expect(page.locator("#sessions")).to_contain_text("firstnot sent")
    send(page, "second")
    expect_texts(page, "second", "re: second")
    page.evaluate("dispatchEvent(new Event('online'))")
    eventually(lambda: page.wait_for_timeout(10) or stored(node.api) == [["first"], ["second"]])


def test_an_earlier_failure_is_retried_and_edits_and_memories_are_not_lost_unasked(chat_page, node, scripted):
    scripted.script(calls(("remember", {"text": "Likes tea."})), says("Noted."), refuses(500))
    chat = node.api.session()
    for message in ("one", "two", "three"):
        chat.send(message)
    page = chat_page(chat, bearer=token(node.user, ""))
    expect(page.locator("#turn-2 .notice span")).to_have_text("The model failed to answer.")
    button(page, "Retry").click()
    expect(page.locator("#turn-4 .markdown")).to_have_text("re: two")

    page.locator("#edit-1").click()
    expect(page.locator(".editor")).to_contain_text("A memory that was saved here will be removed.")
    page.locator("#editor").fill("uno")
    page.locator("#edit-3").click()
    confirm(page, "Cancel")
    expect(page.locator("#editor")).to_have_value("uno")
    button(page.locator("#sessions"), "Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text("Memories that were saved in it go too: 1.")


def test_a_second_click_on_stop_spares_the_next_reply_and_finished_text_stays_selected(chat_page, node, scripted):
    first, second = Held(), Held(before=("One.\n\nTwo.\n\n", "Three"))
    scripted.script(first, second)
    page = chat_page()
    for message in ("a", "b", "c"):
        send(page, message)
    button(page.locator("#turn-3"), "Withdraw").click()
    expect(page.locator("#turn-3")).to_contain_text("Not sent.")
    page.clock.set_fixed_time(1e9)
    button(page, "Stop").click()
    expect(page.locator("#turn-2 .markdown p")).to_have_count(3)
    button(page, "Stop").click()
    page.get_by_text("One.").select_text()
    second.release()
    expect(page.locator("#turn-2.completed")).to_contain_text("time.")
    assert page.evaluate("getSelection().toString()") == "One."


def test_a_message_waits_for_a_file_that_was_attached_before_a_detour(chat_page, node):
    node.api.session(title="Other")
    page, held = chat_page(), []
    page.route("**/files?", lambda route: held.append(route))
    page.locator("#files").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": image()})
    link(page, "Other").click()
    link(page, "New conversation").click()
    send(page, "Look")
    expect(page.locator(".foot")).to_contain_text("Your message will then be sent.")
    held[0].continue_()
    page.locator("#turn-1 .file img").click()
    expect(page.locator("dialog .enlarged")).to_be_visible()


def test_a_search_opens_at_its_match_and_a_word_from_staff_elsewhere_shows(chat_page, node):
    node.api.session().add(*[(f"q{n}", "A zebra." if n == 7 else "a") for n in range(1, 70)])
    waiting = node.api.session(title="Waiting")
    waiting.hand_over()
    page = chat_page(waiting)
    page.clock.install()
    page.reload()
    expect(page.locator(".foot")).to_contain_text("Waiting for a person")
    page.locator("#search").fill("zebras")
    page.locator(".excerpt", has_text="A zebra.").click()
    expect(page.locator("#turn-7")).to_be_in_viewport()
    page.locator("#search").fill("")
    expect(link(page, "Waiting")).to_be_visible()
    waiting.staff_says("Hello")
    page.clock.fast_forward(10_000)
    expect(page).to_have_title(re.compile(r"^\(1\) "))
    expect(page.locator("#sessions")).to_contain_text("Waitingnew")


def test_a_guest_on_a_phone_breaks_a_line_and_keeps_the_conversation_on_signing_in(visit, node, scripted):
    scripted.script(says("So $" + " + ".join(f"x_{n}" for n in range(40)) + "$."))
    page = visit(node.url, **PHONE)
    page.locator("#message").press_sequentially("a\nb")
    button(page, "Send").tap()
    expect(page.locator("math")).to_be_visible()
    assert page.locator("#scroll").evaluate("it => it.scrollWidth <= it.clientWidth")
    page.goto(f"{node.url}/#token={node.api.token}")
    eventually(lambda: page.wait_for_timeout(10) or stored(node.api) == [["a\nb"]])
