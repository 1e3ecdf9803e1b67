"""The chat page with a second tab, a broken network, a failing model and an expired token."""

import re
import time

import pytest
from playwright.sync_api import expect

from tests.support.api import Chat, token
from tests.support.model import Held, refuses, says
from tests.support.pages import button, confirm, expect_texts, link, second_tab, send, sign_in
from tests.support.servers import eventually

pytestmark = pytest.mark.long


def messages(chat):
    return [turn["message"] for turn in chat.turns()]


def skip_ahead_until(page, locator):
    """Runs the page's clock quickly, so that its waits between tries pass."""
    eventually(lambda: page.clock.fast_forward(9000) or locator.is_visible())


def edit(page, index, text):
    button(page, "Edit").nth(index).click()
    page.get_by_label("Edited message").fill(text)


def test_each_conversation_keeps_its_own_draft_and_only_for_its_user(chat_page, node):
    page = chat_page(node.api.session(title="Tea").add(("q", "a")))
    box = page.locator("#message")
    box.fill("about tea")
    edit(page, 0, "half an edit")
    link(page, "New conversation").click()
    expect(box).to_have_value("")
    box.fill("something new")
    page.reload()
    expect(box).to_have_value("something new")
    link(page, "Tea").click()
    expect(box).to_have_value("about tea")
    expect(page.get_by_label("Edited message")).to_have_value("half an edit")
    page.goto(f"{node.url}/#token={token('bob')}")
    expect(page.locator("#user")).to_have_text("bob")
    expect(box).to_have_value("")


def test_a_message_outlives_an_expired_token(chat_page, node):
    page = chat_page(bearer=token(node.user, exp=(expiry := time.time() + 600)))
    page.locator("#message").fill("Do not lose me")
    # The page takes up a renewed token from another tab. This one has run out.
    tab = second_tab(page)
    expect(tab.locator("#message")).to_have_value("Do not lose me")
    tab.evaluate("token => localStorage.setItem('chatsvc.token', token)", token(node.user, exp=expiry - 3600))
    tab.close()
    button(page, "Send").click()
    expect(page.get_by_role("dialog")).to_contain_text("expired")
    sign_in(page, "nonsense")
    expect(page.get_by_role("dialog")).to_contain_text("That is not a token.")
    sign_in(page, node.api.token)
    expect_texts(page, "Do not lose me")
    button(page, "Retry").click()
    expect_texts(page, "Do not lose me", "re: Do not lose me")


@pytest.mark.parametrize("then", ["retry", "reload"])
def test_a_message_whose_answer_was_lost_is_stored_once(chat_page, node, network, scripted, then):
    chat = node.api.session().add(("q", "a"))
    page = chat_page(chat, network.url)
    expect_texts(page, "q", "a")
    page.clock.install()
    page.route("**/sessions/*/events*", lambda route: route.abort())  # or the session's events would settle it
    network.loses_answers = True
    send(page, "once")
    eventually(lambda: page.wait_for_timeout(10) or scripted.requests)
    expect(page.get_by_text("Sending…")).to_be_visible()
    network.cut()
    skip_ahead_until(page, button(page.locator(".unconfirmed"), "Retry"))
    network.mend()
    if then == "retry":
        button(page.locator(".unconfirmed"), "Retry").click()
    else:
        page.unroute_all()
        page.reload()
    expect_texts(page, "q", "a", "once", "re: once")
    expect(page.locator(".unconfirmed")).to_have_count(0)
    assert messages(chat) == ["q", "once"]


def test_a_message_written_offline_is_sent_when_the_network_is_back(chat_page, node):
    page = chat_page()
    page.context.set_offline(True)
    expect(page.get_by_text("You are offline.")).to_be_visible()
    send(page, "one")
    expect(page.locator(".unconfirmed")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    expect_texts(page, "one", "re: one")
    assert [session["turn_count"] for session in node.api.all("sessions")] == [1]


def test_a_stalled_stream_times_out_and_resumes(chat_page, network, scripted):
    page = chat_page(url=network.url)
    page.clock.install()
    held = scripted.script(Held())
    send(page, "one")
    expect_texts(page, "one", "Once upon")
    network.stall()
    held.release()
    skip_ahead_until(page, page.locator(".completed").get_by_text("Once upon a time."))
    assert len(scripted.requests) == 1


def test_a_message_that_keeps_failing_is_shown_once_with_one_error(chat_page, node, scripted):
    page = chat_page()
    scripted.script(*[refuses(500)] * 4)
    send(page, "one")
    for number in (1, 2, 3):
        button(page.locator(f"#turn-{number}"), "Retry").click()
    expect(page.locator("#turn-4.failed")).to_be_visible()
    page.reload()
    expect(page.locator(".message, .turn .notice")).to_have_text(["one", re.compile("answered 500")])
    button(page, "Retry").click()
    expect_texts(page, "one", "re: one")


def test_tabs_stay_current(chat_page, node, scripted):
    page = chat_page(node.api.session().add(("q", "a")))
    tab, held = second_tab(page), scripted.script(Held())
    send(tab, "one")
    expect_texts(page, "q", "a", "one", "Once upon")
    held.release()
    edit(tab, 0, "Q")
    tab.keyboard.press("Enter")
    expect_texts(page, "Q", "re: Q")
    button(page, "Previous version").click()
    expect_texts(tab, "q", "a", "one", "Once upon a time.")
    expect(tab.locator(".versions")).to_have_text("1 / 2")


@pytest.mark.parametrize("change", ["regenerate", "edit"])
def test_a_tab_that_is_behind_removes_no_turns(chat_page, node, network, change):
    chat = node.api.session().add(("q", "a"))
    page = chat_page(chat, network.url)
    expect_texts(page, "q", "a")
    page.route("**/sessions/*/events*", lambda route: route.abort())
    network.cut()
    network.mend()
    chat.add(("one", "1"), ("two", "2"))
    if change == "edit":
        edit(page, 0, "Q")
    button(page, "Save and send" if change == "edit" else "Regenerate").click()
    expect(page.locator("#alert")).to_contain_text("changed in another window")
    expect(page.locator(".markdown")).to_have_text(["a", "1", "2"])
    assert messages(chat) == ["q", "one", "two"]
    if change == "edit":
        expect(page.get_by_label("Edited message")).to_have_value("Q")
        expect(page.locator(".editor")).to_contain_text("sets aside: 2")


def test_a_failed_edit_removes_nothing_later_and_any_edit_can_be_undone(chat_page, node, scripted):
    page = chat_page(node.api.session().add(("q1", "a1"), ("q2", "a2")))
    scripted.script(refuses(500), says("a3"), says("a4"))
    edit(page, 0, "Q1")
    page.keyboard.press("Enter")
    expect(page.locator(".failed")).to_contain_text("Nothing was replaced.")
    for text in ("q3", "q4"):
        send(page, text)
    whole = ["q1", "a1", "q2", "a2", "Q1", "q3", "a3", "q4", "a4"]
    expect_texts(page, *whole)
    expect(button(page, "Edit")).to_have_count(4)
    button(page.locator(".failed"), "Copy to the message box").click()
    expect(page.locator("#message")).to_have_value("Q1")

    edit(page, 1, "Q2")
    expect(page.locator(".editor")).to_contain_text("sets aside: 3")
    page.keyboard.press("Enter")
    expect_texts(page, "q1", "a1", "Q2", "re: Q2")
    page.reload()
    button(page, "Previous version").click()
    expect_texts(page, *whole)


def test_signing_out_reaches_every_tab_and_a_guest_is_warned_first(visit, node):
    page = visit(node.url)
    send(page, "one")
    expect_texts(page, "one", "re: one")
    tab = second_tab(page)
    expect(tab.locator("#sessions a, #user")).to_have_text(["one", "Guest"])
    button(page, "Sign out").click()
    expect(page.get_by_role("dialog")).to_contain_text("no way back")
    confirm(page, "Sign out")
    for each in (page, tab):
        expect(each.get_by_label("Token")).to_be_visible()
        expect(each.locator(".turn")).to_have_count(0)
    sign_in(page, token("张三"))
    for each in (page, tab):
        expect(each.locator("#user")).to_have_text("张三")
    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    page.reload()
    expect(page.locator("#user")).to_have_text("Guest")


def test_a_foreign_or_deleted_conversation_gives_a_notice_and_a_new_one(chat_page, node):
    page = chat_page(node.api.signed_in("bob", "developer").session().add(("secret", "a")))
    expect(page.locator("#alert")).to_contain_text("deleted, or is not yours")
    send(page, "one")
    expect_texts(page, "one", "re: one")
    page.locator("#message").fill("still typing")
    node.api.delete(Chat(node.api, page.url.rpartition("=")[2]).path)
    expect(page.locator("#title")).to_have_text("New conversation")
    button(page, "Send").click()
    expect_texts(page, "still typing", "re: still typing")


def test_a_slow_answer_does_not_land_in_another_conversation(chat_page, node):
    slow, held = node.api.session(title="Slow").add(("q", "a")), []
    node.api.session(title="Other").add(("other", "b"))
    page = chat_page(slow)
    page.route(f"**/{slow.id}/turns?", lambda route: held.append(route))
    send(page, "one")
    link(page, "Other").click()
    expect_texts(page, "other", "b")
    held[0].continue_()
    eventually(lambda: page.wait_for_timeout(10) or [it["reply"] for it in slow.turns()] == ["a", "re: one"])
    expect_texts(page, "other", "b")
    link(page, "Slow").click()
    expect_texts(page, "q", "a", "one", "re: one")


@pytest.mark.parametrize(("choice", "stored"), [("Retry", [1]), ("Discard", [])])
def test_a_message_that_one_tab_has_settled_is_gone_from_the_others(chat_page, node, choice, stored):
    page = chat_page()
    page.route("**/sessions?", lambda route: route.abort(), times=1)
    send(page, "one")
    tab = second_tab(page)
    expect(tab.locator(".unconfirmed")).to_contain_text("one")
    button(page, choice).click()
    for each in (tab, page):
        expect(each.locator(".unconfirmed")).to_have_count(0)
    tab.evaluate("dispatchEvent(new Event('online'))")
    tab.wait_for_timeout(300)
    assert [session["turn_count"] for session in node.api.all("sessions")] == stored


def test_a_first_message_that_is_slow_does_not_take_the_next_conversations_draft(chat_page, node):
    node.api.session(title="Other").add(("other", "b"))
    page, held = chat_page(), []
    page.route("**/sessions?", lambda route: held.append(route), times=1)
    send(page, "first")
    link(page, "Other").click()
    expect_texts(page, "other", "b")
    link(page, "New conversation").click()
    expect(page.locator("#title")).to_have_text("New conversation")
    page.locator("#message").fill("second topic")
    held[0].continue_()
    eventually(lambda: page.wait_for_timeout(10) or node.api.all("sessions")[0]["title"] == "first")
    expect(page.locator(".unconfirmed")).to_have_count(0)
    expect(page.locator("#message")).to_have_value("second topic")


def test_a_conversation_that_was_left_shows_its_unsent_message_and_sends_it_later(chat_page, node):
    page = chat_page(chat := node.api.session(title="Tea").add(("q", "a")))
    expect_texts(page, "q", "a")
    page.clock.install()
    page.context.set_offline(True)
    send(page, "one")
    skip_ahead_until(page, button(page.locator(".unconfirmed"), "Retry"))
    link(page, "New conversation").click()
    expect(page.locator("#sessions")).to_contain_text("not sent")
    page.context.set_offline(False)
    expect(page.locator("#sessions")).not_to_contain_text("not sent")
    assert messages(chat) == ["q", "one"]


def test_a_dialogs_text_outlives_a_reload(chat_page):
    page = chat_page()
    link(page, "Memories and data").click()
    button(page, "Add a memory").click()
    page.get_by_role("dialog").get_by_role("textbox").fill("I like tea")
    page.reload()
    button(page, "Add a memory").click()
    expect(page.get_by_role("dialog").get_by_role("textbox")).to_have_value("I like tea")


def test_a_page_that_cannot_reconnect_says_so(chat_page, node, network):
    page = chat_page(node.api.session().add(("q", "a")), network.url)
    expect_texts(page, "q", "a")
    network.cut()
    expect(page.get_by_text("Reconnecting.")).to_be_visible()
    network.mend()
    expect(page.get_by_text("Reconnecting.")).to_have_count(0)
