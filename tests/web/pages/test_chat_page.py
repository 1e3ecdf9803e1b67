import re
import threading

import pytest
from playwright.sync_api import expect

from tests.support.api import Chat, token
from tests.support.model import Held, refuses, says
from tests.support.servers import eventually

pytestmark = pytest.mark.slow


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def opened(visit, node, chat=None, **device):
    page = visit(f"{node.url}/#token={node.api.token}" + (f"&session={chat.id}" if chat else ""), **device)
    expect(page.locator("#profile option").first).to_be_attached()
    return page


def test_send_reload_in_mid_reply_stop_edit_and_regenerate(visit, node, model):
    page = visit(re.search(r"http\S+#token=\S+", node.banner)[0])
    expect(page.locator("#profile")).to_have_value("default")
    assert "token" not in page.url
    replies, carried_on, stopped = page.locator(".reply"), Held(), Held()
    model.script(carried_on, stopped)

    send(page, "one")
    expect(replies).to_have_text(["Once upon"])
    page.reload()
    expect(replies).to_have_text(["Once upon"])
    carried_on.release()
    expect(page.locator(".completed .reply")).to_have_text(["Once upon a time."])

    send(page, "two")
    expect(replies.last).to_have_text("Once upon")
    button(page, "Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()
    assert stopped.abandoned.wait(10)

    button(page, "Edit").first.click()
    page.get_by_label("Edited message").fill("ONE")
    page.keyboard.press("Enter")
    expect(page.locator(".completed .reply")).to_have_text(["re: ONE"])
    model.script(says("Again."))
    button(page, "Regenerate").click()
    expect(replies).to_have_text(["Again."])
    page.reload()
    expect(page.locator(".message, .reply")).to_have_text(["ONE", "Again."])


def test_errors_and_cut_off_replies_show_and_can_be_retried(visit, node, model):
    page = opened(visit, node)
    model.script(refuses(500), says("Half", finish="length"))
    send(page, "one")
    for problem in ("answered 500", "cut off"):
        expect(page.locator(".turn .notice")).to_contain_text(problem)
        button(page, "Retry").click()
    expect(page.locator(".completed .reply")).to_have_text(["re: one"])
    send(page, "x" * 501)
    expect(page.get_by_role("alert")).to_contain_text("the limit is 500")
    expect(page.locator("#message")).to_have_value("x" * 501)


def test_a_reply_is_picked_up_again_when_the_service_comes_back(visit, lite, model):
    node = lite.node(sessions={"lease_seconds": 1})
    page = opened(visit, node)
    model.script(Held())
    send(page, "one")
    expect(page.locator(".reply")).to_have_text("Once upon")
    node.stop()
    node.start()
    expect(page.locator(".turn .notice")).to_contain_text("stopped before the reply was finished")


def test_enter_does_not_send_while_an_input_method_composes(visit, node, model):
    page = opened(visit, node)
    page.locator("#message").focus()
    ime = page.context.new_cdp_session(page)
    ime.send("Input.imeSetComposition", {"text": "nihao", "selectionStart": 5, "selectionEnd": 5})
    ime.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    ime.send("Input.insertText", {"text": "你好"})
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("x")
    page.keyboard.press("Enter")
    expect(page.locator(".completed")).to_have_count(1)
    assert [request["messages"][-1]["content"] for request in model.requests] == ["你好\nx"]


def test_markdown_is_rendered_and_markup_stays_text(visit, node, hostile):
    markdown = "**bold** [ok](https://example.com)\n\n```py\nprint('<b>')\n```\n\n|a|\n|-:|\n|1|"
    page = opened(visit, node, node.api.session(title=hostile).add((hostile, hostile), ("q", markdown)))
    for place in ("#title", "#sessions a", ".message", ".reply"):
        expect(page.locator(place).first).to_contain_text("<img src=x onerror=alert(1)> [a](javascript:alert(2))")
    expect(page.locator("#turns img, a[href^=javascript]")).to_have_count(0)
    expect(page.locator(".reply strong, .reply pre, .reply td")).to_have_text(["bold", "print('<b>')", "1"])
    expect(page.get_by_role("link", name="ok")).to_have_attribute("rel", "noopener noreferrer")
    for path in ("/", "/admin", "/static/chat.html"):
        assert "unsafe" not in node.http.get(path).headers["Content-Security-Policy"]


def test_a_reply_is_rendered_as_it_streams_and_finished_blocks_are_not_sent_again(visit, node, model):
    page, sent = opened(visit, node), []
    page.on("request", lambda it: it.url.endswith("/markdown?") and sent.extend(it.post_data_json["texts"]))
    first, second = threading.Event(), threading.Event()

    def answer(wire):
        wire.begin()
        wire.piece("# Title\n\n**bold**\n\n1. one\n\n2")
        first.wait(20)
        wire.piece(". two")
        second.wait(20)
        wire.end()

    model.script(answer)
    send(page, "one")
    expect(page.locator(".running .reply :is(h1, strong, li)")).to_have_text(["Title", "bold", "one"])
    first.set()
    expect(page.locator(".running .reply > ol")).to_have_text(["one two"], use_inner_text=True)
    assert sent[-1] == "1. one\n\n2. two"
    second.set()
    expect(page.locator(".completed .reply :is(h1, strong, li)")).to_have_text(["Title", "bold", "one", "two"])


def test_a_reply_does_not_wait_for_slow_rendering(visit, node, model):
    page, waiting = opened(visit, node), []
    page.route("**/api/v1/markdown*", lambda route: waiting.append(route))
    model.script(says("**a**"))
    send(page, "one")
    expect(page.locator(".completed .reply")).to_have_text("**a**")
    for route in waiting:
        route.continue_()
    expect(page.locator(".completed .reply strong")).to_have_text("a")


def test_a_reply_that_cannot_be_rendered_is_shown_as_text(visit, node, model, hostile):
    page = opened(visit, node)
    page.route("**/api/v1/markdown*", lambda route: route.abort())
    held = model.script(Held(["**a** ", hostile], ["!"]))
    send(page, "one")
    expect(page.locator(".running .reply")).to_have_text(f"**a** {hostile}")
    held.release()
    expect(page.locator(".completed .reply")).to_have_text(f"**a** {hostile}!")


def test_history_pages_as_one_scrolls_up(visit, node):
    page = opened(visit, node, node.api.session().add(*[(f"q{n}", "a") for n in range(1, 51)]))
    expect(page.locator(".turn")).to_have_count(20)
    for shown, kept_in_view in [(40, "q31"), (50, "q11")]:
        page.locator("#scroll").evaluate("view => view.scrollTop = 0")
        expect(page.locator(".turn")).to_have_count(shown)
        expect(page.get_by_text(kept_in_view)).to_be_in_viewport()


def test_profile_thumbs_prompt_rename_and_delete_work_by_keyboard(visit, node):
    page = opened(visit, node)
    page.get_by_label("Profile").select_option("support")
    expect(page.locator("#greeting")).to_have_text("Hello! How can I help you today?")
    send(page, "one")
    button(page, "Bad reply").press("Enter")
    chat = Chat(node.api, page.url.rpartition("=")[2])
    assert eventually(lambda: chat.turn(1)["feedback"])["rating"] == "down"

    button(page, "Show the prompt").press("Enter")
    expect(page.locator("#prompt dd")).to_have_text([str(tokens) for tokens in chat.prompt(1)["breakdown"].values()])
    expect(page.locator("#prompt pre").first).to_contain_text("customer support agent")
    page.keyboard.press("Escape")
    expect(button(page, "Show the prompt")).to_be_focused()

    button(page, "Rename").press("Enter")
    page.get_by_label("Title").fill("退货")
    page.keyboard.press("Enter")
    expect(page.locator("#title, #sessions a")).to_have_text(["退货"] * 2)
    button(page, "Delete").press("Enter")
    button(page.get_by_role("dialog"), "Delete").press("Enter")
    expect(page.get_by_text("No conversations yet.")).to_be_visible()
    assert node.api.all("sessions") == []


def test_on_a_phone_in_the_dark_nothing_overflows_and_a_user_sees_no_prompts(visit, node):
    node.api.session(title="Earlier").say("x" * 400)
    phone = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True, "color_scheme": "dark"}
    page = visit(f"{node.url}/#token={token(scope='')}", **phone)
    button(page, "Conversations").tap()
    page.get_by_role("link", name="Earlier").tap()
    expect(button(page, "Good reply")).to_be_in_viewport()
    expect(button(page, "Show the prompt")).to_have_count(0)
    expect(page.locator("body")).to_have_css("background-color", "rgb(23, 25, 28)")
    assert page.locator("#scroll").evaluate("view => view.scrollWidth") <= 360


def test_a_refused_token_leads_to_signing_in(visit, node):
    page = visit(f"{node.url}/#token={token(exp=1)}")
    expect(page.get_by_role("dialog")).to_contain_text("expired")
    page.get_by_label("Token").fill(token("张三"))
    page.keyboard.press("Enter")
    expect(page.locator("#user")).to_have_text("张三")


def test_a_guest_is_let_in_and_keeps_their_sessions(visit, lite):
    page = visit(lite.node(guests={"enabled": True}).url)
    expect(page.locator("#profile")).to_have_value("default")
    send(page, "one")
    expect(page.locator(".completed")).to_have_count(1)
    page.reload()
    expect(page.locator("#sessions a, #user")).to_have_text(["one", "Guest"])


def test_the_api_documentation_loads_with_no_network(visit, node):
    expect(visit(f"{node.url}/docs").get_by_text("Send a message, and get the reply")).to_be_visible()
