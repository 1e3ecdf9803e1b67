import json
import re
import threading

import pytest
from playwright.sync_api import expect

from tests.support.api import Chat, token
from tests.support.model import Held, call_delta, calls, refuses, says, thinks
from tests.support.pages import PHONE, button, confirm, downloaded, expect_texts, link, send, sign_in
from tests.support.servers import eventually
from tests.support.uploads import image

pytestmark = pytest.mark.slow


def test_send_reload_in_mid_reply_stop_edit_and_regenerate(visit, node, scripted):
    page = visit(re.search(r"http\S+#token=\S+", node.banner)[0])
    expect(page.locator("#profile")).to_have_value("default")
    assert "token" not in page.url
    replies, carried_on, stopped = page.locator(".reply"), Held(), Held()
    scripted.script(carried_on, stopped)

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
    scripted.script(says("Again."))
    button(page, "Regenerate").click()
    expect(replies).to_have_text(["Again."])
    page.reload()
    expect(page.locator(".message, .reply")).to_have_text(["ONE", "Again."])


def test_errors_and_cut_off_replies_show_and_can_be_retried(chat_page, node, scripted):
    page = chat_page()
    scripted.script(refuses(500), says("Half", finish="length"))
    send(page, "one")
    for problem in ("answered 500", "cut off"):
        expect(page.locator(".turn .notice")).to_contain_text(problem)
        button(page, "Retry").click()
    expect(page.locator(".completed .reply")).to_have_text(["re: one"])
    send(page, "x" * 501)
    expect(page.locator("#alert")).to_contain_text("the limit is 500")
    expect(page.locator("#message")).to_have_value("x" * 501)


def test_enter_does_not_send_while_an_input_method_composes(chat_page, node, scripted):
    page = chat_page()
    page.locator("#message").focus()
    ime = page.context.new_cdp_session(page)
    ime.send("Input.imeSetComposition", {"text": "nihao", "selectionStart": 5, "selectionEnd": 5})
    ime.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    ime.send("Input.insertText", {"text": "你好"})
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("x")
    page.keyboard.press("Enter")
    expect(page.locator(".completed")).to_have_count(1)
    assert [request["messages"][-1]["content"] for request in scripted.requests] == ["你好\nx"]


def test_markdown_is_rendered_and_markup_stays_text(chat_page, node, hostile):
    markdown = "**bold** [ok](https://example.com)\n\n```py\nprint('<b>')\n```\n\n|a|\n|-:|\n|1|"
    page = chat_page(node.api.session(title=hostile).add((hostile, hostile), ("q", markdown)))
    for place in ("#title", "#sessions a", ".message", ".reply"):
        expect(page.locator(place).first).to_contain_text("<img src=x onerror=alert(1)> [a](javascript:alert(2))")
    expect(page.locator("#turns img, a[href^=javascript]")).to_have_count(0)
    expect(page.locator(".reply strong, .reply pre, .reply td")).to_have_text(["bold", "print('<b>')", "1"])
    expect(page.get_by_role("link", name="ok")).to_have_attribute("rel", "noopener noreferrer")
    for path in ("/", "/admin", "/static/docs.html"):
        assert "unsafe" not in node.http.get(path).headers["Content-Security-Policy"]


def test_a_reply_is_rendered_as_it_streams_and_finished_blocks_are_not_sent_again(chat_page, node, scripted):
    page, sent = chat_page(), []
    page.on("request", lambda it: it.url.endswith("/markdown?") and sent.extend(it.post_data_json["texts"]))
    first, second = threading.Event(), threading.Event()

    def answer(wire):
        wire.begin()
        wire.piece("# Title\n\n**bold**\n\n1. one\n\n2")
        first.wait(20)
        wire.piece(". two")
        second.wait(20)
        wire.end()

    scripted.script(answer)
    send(page, "one")
    expect(page.locator(".running .reply :is(h1, strong, li)")).to_have_text(["Title", "bold", "one"])
    first.set()
    expect(page.locator(".running .markdown > ol")).to_have_text(["one two"], use_inner_text=True)
    assert sent[-1] == "1. one\n\n2. two"
    second.set()
    expect(page.locator(".completed .reply :is(h1, strong, li)")).to_have_text(["Title", "bold", "one", "two"])


def test_a_reply_does_not_wait_for_slow_rendering(chat_page, node, scripted):
    page = chat_page()
    page.route("**/api/v1/markdown*", lambda _: None)
    scripted.script(says("**a**"))
    send(page, "one")
    expect(page.locator(".completed .reply")).to_have_text("**a**")
    page.unroute("**/api/v1/markdown*")
    expect(page.locator(".completed .reply strong")).to_have_text("a")


def test_a_reply_that_cannot_be_rendered_is_shown_as_text(chat_page, node, scripted, hostile):
    page = chat_page()
    page.route("**/api/v1/markdown*", lambda route: route.abort())
    held = scripted.script(Held(["**a** ", hostile], ["!"]))
    send(page, "one")
    expect(page.locator(".running .reply")).to_have_text(f"**a** {hostile}")
    held.release()
    expect(page.locator(".completed .reply")).to_have_text(f"**a** {hostile}!")


def test_history_pages_as_one_scrolls_up(chat_page, node):
    page = chat_page(node.api.session().add(*[(f"q{n}", "a") for n in range(1, 51)]))
    expect(page.locator(".turn")).to_have_count(20)
    for shown, kept_in_view in [(40, "q31"), (50, "q11")]:
        page.locator("#scroll").evaluate("view => view.scrollTop = 0")
        expect(page.locator(".turn")).to_have_count(shown)
        expect(page.get_by_text(kept_in_view)).to_be_in_viewport()


def test_profile_thumbs_prompt_rename_and_delete_work_by_keyboard(chat_page, node):
    page = chat_page()
    page.get_by_label("Profile").select_option("support")
    expect(page.locator("#greeting")).to_have_text("Hello! How can I help you today?")
    send(page, "one")
    button(page, "Bad reply").press("Enter")
    chat = Chat(node.api, page.url.rpartition("=")[2])
    assert eventually(lambda: chat.turn(1)["feedback"])["rating"] == "down"

    button(page, "Show the prompt").press("Enter")
    breakdown, parts = chat.prompt(1)["breakdown"], ["system", "digest", "summary", "window", "recall", "message"]
    expect(page.locator("#prompt dd")).to_have_text([str(breakdown[part]) for part in parts])
    expect(page.locator("#prompt section pre").first).to_contain_text("customer support agent")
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
    page = visit(f"{node.url}/#token={token(node.user, '')}", **PHONE, color_scheme="dark")
    button(page, "Conversations").tap()
    page.get_by_role("link", name="Earlier").tap()
    expect(button(page, "Good reply")).to_be_in_viewport()
    expect(button(page, "Show the prompt")).to_have_count(0)
    expect(page.locator("body")).to_have_css("background-color", "rgb(23, 25, 28)")
    assert page.locator("#scroll").evaluate("view => view.scrollWidth") <= 390


@pytest.mark.long
def test_a_reply_is_picked_up_again_when_the_service_comes_back(visit, lite, model):
    node = lite.serve(sessions={"lease_seconds": 1})
    page = visit(f"{node.url}/#token={node.api.token}")
    model.script(Held())
    send(page, "one")
    expect(page.locator(".reply")).to_have_text("Once upon")
    node.stop()
    node.start()
    expect(page.locator(".turn .notice")).to_contain_text("stopped before the reply was finished")


def test_the_api_documentation_loads_with_no_network(visit, node):
    expect(visit(f"{node.url}/docs").get_by_text("Send a message, and get the reply")).to_be_visible()


def test_chinese_bold_formulas_products_and_code_are_shown_as_meant(chat_page, node):
    reply = "**注意：**请先备份。\n\n\\(2*3*4\\)\n\n2*3*4 = 24\n\n```python\nimport os\n```"
    page = chat_page(node.api.session().add(("q", reply)), permissions=["clipboard-read", "clipboard-write"])
    expect(page.locator(".reply :is(strong, math, .code-keyword)")).to_have_text(["注意：", "2*3*4", "import"])
    expect(page.get_by_text("2*3*4 = 24")).to_be_visible()
    button(page, "Copy code").click()
    assert page.evaluate("navigator.clipboard.readText()") == "import os\n"


def test_a_wide_table_on_a_phone_keeps_its_words_whole_and_scrolls(chat_page, node):
    row = "|" + "international|" * 6
    page = chat_page(node.api.session().add(("q", f"{row}\n{'|-' * 6}|\n{row}")), **PHONE)
    expect(page.locator("td")).to_have_count(6)
    assert page.locator("td").first.bounding_box()["height"] < 45
    assert page.locator("table").evaluate("table => table.scrollWidth > table.clientWidth")
    assert page.locator("#scroll").evaluate("view => view.scrollWidth") <= 390


def test_a_structured_reply_is_readable_and_keeps_its_numbers(chat_page, node, hostile):
    reply = f'{{"price": 19.90, "note": "{hostile}", "rows": [{{"id": 12345678901234567890}}]}}'
    page = chat_page(node.api.session().add(("q", reply)))
    expect(page.locator(".structured dd")).to_have_text(["19.90", hostile, "id12345678901234567890"])
    button(page, "Show as stored").click()
    expect(page.locator(".raw")).to_have_text(reply)


def test_files_are_attached_by_button_paste_and_drop_or_refused_with_the_reason(chat_page, node, scripted):
    page = chat_page()
    chosen = {"photo.png": image(), "a.exe": b"MZ\0\0" * 50, "big.txt": b"x" * (2**20 + 1)}
    with page.expect_file_chooser() as chooser:
        button(page, "Attach files").click()
    chooser.value.set_files([{"name": name, "mimeType": "", "buffer": data} for name, data in chosen.items()])
    expect(page.locator(".composer img")).not_to_have_js_property("naturalWidth", 0)
    refusals = [re.compile("a.exe: .*PDF"), re.compile("big.txt: .*limit of 1 MiB")]
    expect(page.locator(".foot .notice.bad")).to_have_text(refusals)

    bring = """(box, [name, kind]) => {
        const data = new DataTransfer();
        data.items.add(new File([`text of ${name}`], name));
        const options = { bubbles: true, clipboardData: data, dataTransfer: data };
        box.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
    }"""
    for name, kind in [("<b>pasted.txt", "paste"), ("dropped.txt", "drop"), ("unwanted.txt", "drop")]:
        page.locator("#message").evaluate(bring, [name, kind])
        expect(button(page, f"Remove {name}")).to_be_visible()
        expect(page.get_by_text("Uploading…")).to_have_count(0)
    button(page, "Remove unwanted.txt").click()
    page.reload()
    button(page, "Send").click()
    expect(page.locator(".completed .file")).to_have_text(["", "<b>pasted.txt", "dropped.txt"])
    assert "text of dropped.txt" in str(scripted.last)
    assert downloaded(page, "dropped.txt") == "text of dropped.txt"


def test_calls_are_approved_or_denied_once_and_show_their_results(chat_page, site, scripted, hostile):
    page = chat_page()
    scripted.script(thinks("Let me see.", call_delta("pay", json.dumps({"order": hostile}), index=0, id="a")))
    send(page, "Pay")
    expect(page.locator(".call dd")).to_have_text(hostile)
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()
    page.reload()
    scripted.script(refuses(500), says("Paid."), calls(("pay", {"order": "B"})), says("Left."))
    button(page, "Approve").dblclick()
    button(page, "Retry").click()
    expect(page.locator(".completed .markdown")).to_have_text("Paid.")
    page.locator(".call summary").click()
    expect(page.locator(".call dd")).to_have_text([hostile, "pay", hostile])

    send(page, "Pay again")
    button(page, "Deny").click()
    expect(page.locator(".completed .call .badge")).to_have_text(["done", "denied"])
    assert site.shop.names == ["pay"]
    button(page, "Regenerate").click()
    expect(page.get_by_role("dialog")).to_contain_text("may call them again")


def test_cited_sources_are_numbered_links_and_are_listed_under_the_reply(chat_page, node, scripted, hostile):
    chat = node.api.session()
    sources = [{"id": "a", "title": hostile, "url": "https://example.com/a", "text": "A"}, {"id": "b", "text": "B"}]
    scripted.script(says("One [b]. Two [a, b]. `[a]` [x]"))
    chat.say("q", context=[*sources, {"id": "c", "text": "Not cited"}])
    page = chat_page(chat)
    expect(page.locator(".sources li")).to_have_text(["b", hostile])
    expect(page.locator(".completed .markdown")).to_have_text("One [1]. Two [2][1]. [a] [x]")
    expect(page.locator("a.citation")).to_have_attribute("href", "https://example.com/a")
    expect(page.locator(".sources a")).to_have_attribute("href", "https://example.com/a")


def test_messages_during_a_reply_are_queued_and_a_double_click_stops_nothing(chat_page, scripted):
    page = chat_page()
    held = scripted.script(Held())
    page.locator("#message").fill("one")
    button(page, "Send").dblclick(delay=150)
    expect_texts(page, "one", "Once upon")
    for text in ("two", "three"):
        send(page, text)
    expect(page.locator(".queued")).to_have_count(2)
    button(page, "Withdraw").first.click()
    expect(page.locator(".queued")).to_have_count(1)
    held.release()
    expect_texts(page, "one", "Once upon a time.", "two", "three", "re: three")


def test_memories_are_managed_and_all_data_is_exported_and_deleted(chat_page, node, hostile):
    page = chat_page(node.api.session(title="Tea").add(("q", "a")))
    link(page, "Memories and data").click()
    for action, text in [("Add a memory", "I like tea."), ("Edit", hostile)]:
        button(page, action).click()
        page.get_by_label("Memory", exact=True).fill(text)
        confirm(page, "Save")
        expect(page.locator("#memories li")).to_have_text([text])
    lines = [json.loads(line) for line in downloaded(page, "Export my data").splitlines()]
    assert [line["type"] for line in lines] == ["session", "turn", "memory"]
    button(page.locator("#memories"), "Delete").click()
    confirm(page, "Delete")
    expect(page.get_by_text("Nothing is saved.")).to_be_visible()
    button(page, "Delete my data").click()
    confirm(page, "Delete")
    expect(page.get_by_text("No conversations yet.")).to_be_visible()
    assert node.api.all("sessions") + node.api.all("memories") == []


def test_the_list_stays_after_a_rename_and_a_new_conversation_has_the_default_profile(chat_page, node):
    node.api.session(title="Oldest", profile="tasks")
    for _ in range(50):
        node.api.session()
    page = chat_page()
    button(page, "Show more").click()
    link(page, "Oldest").click()
    expect(page.locator("#profile")).to_have_value("tasks")
    button(page, "Rename").last.click()
    page.get_by_label("Title").fill("Renamed")
    confirm(page, "Save")
    expect(page.locator("#sessions a").nth(50)).to_have_text("Renamed")
    link(page, "New conversation").click()
    expect(page.locator("#profile")).to_have_value("default")


def test_the_focus_follows_the_keyboard_and_escape_closes(chat_page, node):
    page = chat_page(node.api.session().add(("q", "a")), viewport=PHONE["viewport"])
    button(page, "Conversations").press("Enter")
    expect(link(page, "New conversation")).to_be_focused()
    button(page, "Rename").press("Enter")
    page.keyboard.press("Escape")
    expect(button(page, "Rename")).to_be_focused()
    page.keyboard.press("Escape")
    expect(button(page, "Conversations")).to_be_focused()
    expect(page.locator("#sidebar")).to_be_hidden()
    button(page, "Edit").press("Enter")
    page.keyboard.press("Escape")
    expect(button(page, "Edit")).to_be_focused()
    button(page, "Regenerate").press("Enter")
    expect_texts(page, "q", "re: q")
    expect(page.locator("#message")).to_be_focused()
    button(page, "Previous version").press("Enter")
    expect_texts(page, "q", "a")
    expect(button(page, "Previous version")).to_be_focused()


def test_the_language_is_the_browsers_until_another_is_chosen(chat_page, node):
    page = chat_page(locale="zh-CN")
    expect(page.locator("html")).to_have_attribute("lang", "zh-CN")
    send(page, "x" * 501)
    expect(page.locator("#alert")).to_contain_text("消息过长")
    page.get_by_label("Language").select_option("English")
    expect(button(page, "Send")).to_be_visible()
    page.goto(f"{node.url}/admin")
    sign_in(page, token("root", "admin"))
    expect(link(page, "Sessions")).to_be_visible()


def test_a_reply_that_was_cut_off_is_continued_and_what_was_left_out_is_said(visit, node, scripted):
    page = visit(re.search(r"http\S+#token=\S+", node.banner)[0])
    scripted.script(says("Step one is", finish="length"), says(" to mix."))
    rows = {"name": "rows.csv", "mimeType": "text/csv", "buffer": b"1,item,7.50,2026-01-01\n" * 2000}
    page.locator("input[type=file]").set_input_files(rows)
    expect(page.get_by_text("rows.csv")).to_be_visible()
    page.wait_for_load_state("networkidle")
    send(page, "How?")
    button(page, "Continue").click()
    expect(page.locator(".reply")).to_have_text(["Step one is to mix."])
    expect(button(page, "Continue")).to_have_count(0)
    expect(page.locator(".omitted")).to_have_text("Read only in part, or not at all: rows.csv.")


def test_a_chosen_encoding_leaves_a_files_other_warnings(chat_page):
    page, html = chat_page(), "<p>张伟</p><img src=a.png>".encode("gbk")
    page.set_input_files("#files", {"name": "a.html", "mimeType": "text/html", "buffer": html})
    page.get_by_label("Encoding").select_option("gb18030")
    expect(page.locator("#file-warnings")).not_to_contain_text("guessed")
    expect(page.locator("#file-warnings")).to_contain_text("pictures")


def test_a_guessed_encoding_is_named_and_can_be_changed(chat_page, scripted):
    page = chat_page()
    page.set_input_files("#files", {"name": "a.csv", "mimeType": "text/csv", "buffer": "name\n张伟".encode("gbk")})
    expect(page.locator("#file-warnings")).to_contain_text("a.csv: Its encoding was guessed to be")
    page.get_by_label("Encoding").select_option("gb18030")
    expect(page.locator("#file-warnings")).not_to_contain_text("guessed")
    page.locator("#message").press("Enter")
    expect(page.locator(".reply")).to_contain_text("re:")
    assert "张伟" in scripted.said[0]
