import csv
import io
import json
import os
import re
from datetime import date, timedelta
from pathlib import Path

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from chatsvc.cli import cli
from tests.support.api import ok, token
from tests.support.model import calls, refuses, says
from tests.support.node import variables
from tests.support.pages import PHONE, button, confirm, downloaded, expect_texts, link, send, sign_in
from tests.support.servers import Nginx, eventually

pytestmark = pytest.mark.slow


def conversation(user, *times, **fields):
    """A line of a file to import, with a turn at each time."""
    sides = ("user", "assistant")
    messages = [{"role": side, "content": f"{side} {time}", "timestamp": time} for time in times for side in sides]
    return json.dumps({"user": user, "messages": messages} | fields) + "\n"


def add(node, *lines):
    ok(node.api.admin.request("POST", "admin/import", "".join(lines).encode()))


def search(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    button(page, "Search").click()


def test_search_review_chart_export_and_erase(console, node, scripted, hostile):
    chat = node.api.session(title=hostile, metadata={"note": hostile}).add((hostile, hostile))
    scripted.script(refuses(500))
    chat.send("订单SO-2026-0042")
    chat.say("订单SO-2026-0042 在北京", replaces=2)
    chat.rate(3, "down", hostile)
    node.api.signed_in("bob").session().say("hello")
    page = console()
    rows = page.locator("#results tbody tr")
    expect(rows).to_have_count(2)

    link(page, "Statistics").click()
    expect(page.locator(".tiles dd").first).to_have_text("4")
    expect(page.locator(".chart title").filter(has_text="1 failed")).to_have_count(1)

    link(page, "Turns").click()
    page.get_by_label("Text").fill("北京")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(1)
    assert downloaded(page, "Export turns (CSV)").count(chat.id) == 1

    rows.get_by_role("link").click()
    expect(page.locator("#transcript .turn .badge")).to_have_text(
        ["imported", "failed", "superseded by 3", "rated down"]
    )
    for place in ("h2", ".message", ".reply", ".tools q", "code"):
        expect(page.locator(f"#transcript {place}").first).to_contain_text("<img src=x onerror=alert(1)>")
    expect(page.locator("aside img, a[href^=javascript]")).to_have_count(0)
    page.get_by_label("Show the prompt").last.click()
    expect(page.locator("#prompt section pre")).to_have_text([it["content"] for it in chat.prompt(3)["messages"]])
    page.keyboard.press("Escape")

    for answer, left in [("Cancel", 1), ("Erase", 0)]:
        page.get_by_role("button", name="Erase user").click()
        page.get_by_role("dialog").get_by_role("button", name=answer).click()
        expect(rows).to_have_count(left)
        assert len(node.api.all("sessions")) == left
    expect(page.locator("#alert")).to_contain_text("sessions 1, turns 3")


def test_a_reviewer_is_offered_no_erasure_and_a_user_is_told_why_not(visit, node):
    chat = node.api.session().add(("q", "a"))
    page = visit(f"{node.url}/admin#token={token('rita', 'reviewer')}&session={chat.id}")
    expect(page.locator("#transcript .reply")).to_have_text("a")
    expect(page.get_by_role("button", name="Erase")).to_have_count(0)
    expect(visit(f"{node.url}/admin#token={token()}").locator("#results")).to_contain_text("not allowed")


@pytest.mark.long
def test_results_and_transcripts_grow_a_page_at_a_time(console, node):
    chat = node.api.session().add(*[(f"q{number}", "a") for number in range(1, 402)])
    page, held = console(), []
    link(page, "Turns").click()
    expect(page.locator("#results tbody tr")).to_have_count(50)
    page.route("**/admin/turns*", lambda route: held.append(route))
    button(page, "Show more").dblclick()
    eventually(lambda: page.wait_for_timeout(10) or held)[0].continue_()
    expect(page.locator("#results tbody tr")).to_have_count(100)
    assert len(held) == 1

    page.goto(f"{node.url}/admin#session={chat.id}&turn=201")
    expect(page.locator("#transcript .message")).to_have_count(400)
    expect(page.locator("#turn-201")).to_be_in_viewport()
    more = page.locator("#transcript").get_by_role("button", name="Show more")
    more.click()
    expect(page.locator("#transcript .message").last).to_have_text("q401")
    expect(more).to_be_hidden()


@pytest.mark.long
def test_the_pages_work_under_a_sub_path(visit, lite):
    node = lite.node(trusted_proxies=1)
    guide = (Path(__file__).parents[3] / "docs/guides/operations.md").read_text()
    location = re.search(r"location /chat/ \{.*?\}", guide, re.DOTALL)[0].replace("http://127.0.0.1:8000", node.url)
    proxy = lite.cleanup.enter_context(Nginx(location))
    page, requests = visit("about:blank"), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{proxy.url}/chat/#token={token(scope='admin')}")
    expect(page.locator("#profile")).to_have_value("default")
    page.get_by_label("Message", exact=True).fill("*hi*")
    with page.expect_response(lambda response: response.status == 201) as created:
        page.keyboard.press("Enter")
    assert created.value.headers["location"].startswith("/chat/api/v1/sessions/alice_")
    expect(page.locator(".completed .reply em")).to_have_text("hi")
    page.goto(f"{proxy.url}/chat/admin#token={token(scope='admin')}")
    expect(page.locator("#results tbody tr")).to_have_count(1)
    page.goto(f"{proxy.url}/chat/docs")
    expect(page.locator(".servers")).to_contain_text(f"{proxy.url}/chat")
    assert [url for url in requests if url.startswith("http") and not url.startswith(f"{proxy.url}/chat/")] == []


def test_one_selection_in_every_view_and_format_in_the_services_time_zone(console, node):
    add(node, conversation(node.user, "2026-11-20T10:00:00Z", "2026-11-24T17:30:00Z", "2026-11-25T16:30:00Z"))
    add(node, conversation("bob", "2026-11-25T10:00:00Z"))
    [session] = node.api.all("sessions")
    for number in (1, 2, 3):
        ok(node.api.request("PUT", f"sessions/{session['id']}/turns/{number}/feedback", {"rating": "down"}))
    page = console(timezone_id="America/Los_Angeles")
    page.get_by_label("Rating").select_option("down")
    page.get_by_label("Active from").fill("2026-11-25")
    search(page, "Active through", "2026-11-25")
    expect(page).to_have_url(re.compile("to=2026-11-25"))
    expect(page.locator("tbody tr")).to_contain_text([node.user])
    assert json.loads(downloaded(page, "Export whole sessions (JSONL)"))["id"] == session["id"]
    assert [row["number"] for row in csv.DictReader(io.StringIO(downloaded(page, "Export turns (CSV)")))] == ["2"]
    link(page, "Turns").click()
    expect(page.locator("tbody tr")).to_have_text([re.compile(r"Nov 25, 2026, 1:30\sAM")])
    expect(page.locator("#timezone")).to_contain_text("Asia/Shanghai")
    link(page, "Statistics").click()
    expect(page.locator("tbody tr")).to_have_text([re.compile("^2026-11-251")])


def test_a_failed_erasure_is_seen_where_it_was_confirmed_and_old_errors_clear(console, node, site):
    chat = node.api.session().add(("q", "a"))
    page = console(f"session={chat.id}")
    button(page, "Erase user").click()
    site.database.cut()
    try:
        confirm(page, "Erase")
        expect(page.get_by_role("dialog").get_by_role("alert")).to_be_in_viewport()
        confirm(page, "Cancel")
        button(page, "Take over").click()
        expect(page.locator("#alert .bad")).to_be_in_viewport()
    finally:
        site.database.mend()
    eventually(lambda: all(node.api.get("sessions").is_success for _ in range(20)))
    link(page, "Turns").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator(".notice.bad")).to_have_count(0)


def test_the_view_and_filters_are_in_the_address_and_what_is_shown_is_exported(console, node):
    for word in ("apple", "pear"):
        node.api.session().add((word, "a"))
    page = console("view=turns")
    rows = page.locator("tbody a")
    for word in ("apple", "pear"):
        search(page, "Text", word)
        expect(rows).to_have_text([word])
    page.go_back()
    expect(rows).to_have_text(["apple"])
    page.evaluate("token => sessionStorage.setItem('chatsvc.admin-token', token)", token("root", "admin", exp=1))
    page.reload()
    sign_in(page, token("root", "admin"))
    expect(page.get_by_label("Text")).to_have_value("apple")

    page.get_by_label("Text").fill("")
    assert len(downloaded(page, "Export turns (CSV)").splitlines()) == 2
    search(page, "Metadata", "no equals sign")
    expect(page.locator("#alert")).to_contain_text("such as shop=north")
    page.get_by_label("Metadata").fill("")
    page.get_by_label("Active from").fill("2026-02-02")
    search(page, "Active through", "2026-02-01")
    expect(page.locator("#alert")).to_contain_text("The first date is after the last one.")


def test_a_sessions_id_and_a_name_with_a_space_after_it_are_found(console, node):
    chat = node.api.session(title="Wanted")
    node.api.signed_in("bob").session(title="Parcel SO_20261225_001")
    page = console()
    for label, text, title in [
        ("Text", f" {chat.id} ", "Wanted"),
        ("User", f"{node.user} ", "Wanted"),
        ("Text", "SO_20261225_001", "Parcel SO_20261225_001"),
    ]:
        page.goto(f"{node.url}/admin#")
        expect(page.locator("tbody a")).to_have_count(2)
        search(page, label, text)
        expect(page.locator("tbody a")).to_have_text([title])


def test_numbers_are_shown_as_stored_with_every_part_and_step(console, node, scripted):
    chat = node.api.session(metadata={"order": 12345678901234567890})
    scripted.script(calls(("look_up", {"order": "A"})), says('{"price": 19.90}'))
    chat.say("q", attachments=[node.api.upload("a.txt", b"hello")])
    page = console(f"session={chat.id}")
    expect(page.locator(".facts code")).to_have_text('{"order":12345678901234567890}')
    expect(page.locator(".reply > .structured dd")).to_have_text("19.90")
    expect(page.locator(".step")).to_contain_text(["Step 1 · tool_calls", "Step 2 · stop"])
    assert downloaded(page, "a.txt") == "hello"
    button(page, "Show as stored").click()
    expect(page.locator(".reply > .raw")).to_have_text('{"price": 19.90}')
    button(page, "Show the prompt").click()
    expect(page.locator("#prompt")).to_contain_text("Then, in step 2")


def test_long_statistics_are_whole_or_say_what_is_left_out(console, node):
    days = [f"{date(2026, 1, 1) + timedelta(number)}T00:00:00Z" for number in range(210)]
    add(node, conversation("early", *days), *(conversation(f"u{number}", days[0]) for number in range(40)))
    page = console("view=stats")
    expect(page.get_by_text("Rows shown: 200 of 210.")).to_be_visible()
    expect(page.locator(".chart").first.locator("rect")).to_have_count(210)
    button(page, "Show all").click()
    expect(page.locator("tbody tr")).to_have_count(210)
    page.get_by_label("Group by").select_option("user")
    expect(page.get_by_text("The charts show the first 40 rows")).to_be_visible()


def test_usage_and_cost_by_each_grouping_with_shares_rounded_once(console, node, scripted):
    usage = {"prompt_tokens": 100_000, "completion_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 12_349}}
    scripted.script(says("a", usage=usage))
    node.api.session().say("q")
    page = console(f"view=usage&user={node.user}")
    for by, key in [("user", node.user), ("profile", "default"), ("model", "scripted"), ("purpose", "replies")]:
        page.get_by_label("Group by").select_option(by)
        expect(page.locator("tbody td")).to_have_text([key, "0.21", "100,000", "12.3%", "1,000", "0"])
    link(page, "Statistics").click()
    expect(page.locator(".tiles")).to_contain_text("12.3%")


@pytest.mark.parametrize("device", [PHONE, {"viewport": {"width": 1280, "height": 800}}], ids=["phone", "desktop"])
def test_long_names_and_titles_push_nothing_out_of_view(console, node, device):
    node.api.signed_in("n" * 50, "developer").session(title="W" * 200).add(("x" * 400, "y" * 400))
    page = console(name="m" * 50, **device)
    for view in ("Sessions", "Turns"):
        link(page, view).click()
        expect(page.locator("tbody a")).to_contain_text("WWW" if view == "Sessions" else "xxx")
        rightmost = "all => Math.max(...all.map((it) => it.getBoundingClientRect().right))"
        assert page.locator("button, td, select, input").evaluate_all(rightmost) <= device["viewport"]["width"]


def test_rated_replies_are_reviewed_by_keyboard_and_their_comments_searched(console, node):
    for comment in ("Too slow", "Wrong price", "Wrong day"):
        chat = node.api.session().add(("q", "a"))
        chat.rate(1, "down", comment)
    page = console("view=turns&rating=down")
    search(page, "Comment", "wrong")
    expect(page.locator("tbody td:nth-child(3)")).to_have_text(["Wrong day", "Wrong price"])
    page.locator("tbody a").first.press("Enter")
    expect(page.locator("#transcript q")).to_have_text("Wrong day")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#transcript q")).to_have_text("Wrong price")
    expect(button(page, "Next result")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator("tbody a").last).to_be_focused()


@pytest.mark.long
def test_a_user_asks_for_a_person_and_staff_take_over_reply_and_hand_back(console, chat_page, node, hostile):
    inbox, colleague, user = console(name="agent-1", scope="agent"), console(name="agent-2", scope="agent"), chat_page()
    send(user, "Help")
    expect_texts(user, "Help", "re: Help")
    button(user, "Ask for a person").click()
    expect(user.get_by_text("Waiting for a person.")).to_be_visible()
    expect(inbox.locator("#waiting tbody tr")).to_contain_text([f"{node.user}under a minute"])
    link(inbox, "Help").click()
    button(inbox, "Take over").click()
    expect(user.get_by_text("You are talking to agent-1, a person.")).to_be_visible()
    expect(inbox.locator("#mine tbody tr")).to_have_count(1)

    inbox.get_by_label("Reply to the user").fill(hostile)
    inbox.reload()
    inbox.get_by_label("Reply to the user").press("Enter")
    expect(user.locator(".from-staff")).to_have_text(f"agent-1a person{hostile}")
    send(user, "Thanks")
    expect(inbox.locator("#transcript .message")).to_have_text(["Help", "Thanks"])

    link(colleague.locator("#others"), "Help").click()
    button(colleague, "Take over").click()
    expect(colleague.get_by_role("dialog")).to_contain_text("agent-1")
    confirm(colleague, "Cancel")
    button(inbox, "Hand back").click()
    expect(colleague.locator("tbody tr")).to_have_count(0)
    send(user, "More")
    expect(user.locator(".markdown").last).to_have_text("re: More")


def test_staff_approve_a_call_that_the_user_cannot(console, chat_page, site, scripted):
    inbox, user = console(name="agent-1", scope="agent"), chat_page()
    scripted.script(calls(("waive", {"order": "A"})), says("Waived."))
    send(user, "No fee")
    expect(user.locator(".call")).to_contain_text("needs approval by staff")
    expect(button(user, "Approve")).to_have_count(0)
    link(inbox, "No fee").click()
    button(inbox, "Approve").click()
    expect_texts(user, "No fee", "Waived.")
    expect(inbox.locator("#waiting tbody tr")).to_have_count(0)
    assert site.shop.names == ["waive"]


@pytest.mark.long
def test_an_import_reports_what_it_did_and_a_file_too_large_is_refused(console, node):
    page = console("view=import")
    lines = (conversation(None, "2026-01-01T00:00:00Z", title="导入") + "{broken\n").encode()
    page.get_by_label("The user for").fill(f"{node.user} ")
    for content, figures in [(lines, "10110"), (lines, "01100")]:
        page.get_by_label("File", exact=True).set_input_files({"name": "a.jsonl", "mimeType": "", "buffer": content})
        button(page, "Import").click()
        expect(page.locator("#report dd")).to_have_text(list(figures))
        expect(page.locator("#report h2")).to_have_text("Finished: a.jsonl")
    expect(page.locator("#report li")).to_contain_text(["line 2"])
    assert [session["title"] for session in node.api.all("sessions")] == ["导入"]
    large = b" " * (ok(node.api.get("me"))["limits"]["request_bytes"] + 1)
    page.get_by_label("File", exact=True).set_input_files({"name": "b.json", "mimeType": "", "buffer": large})
    button(page, "Import").click()
    expect(page.locator("#results .notice.bad")).to_contain_text("chatsvc archive import")


def test_a_staff_reply_whose_answer_was_lost_is_stored_once_whatever_is_typed_next(console, node):
    chat = node.api.session().add(("q", "a"))
    page = console(f"session={chat.id}", scope="agent")
    button(page, "Take over").click()
    page.route("**/messages?", lambda route: (route.fetch(), route.abort()), times=1)
    box = page.get_by_label("Reply to the user")
    box.fill("one")
    box.press("Enter")
    box.fill("one two")
    page.route("**/messages?", lambda route: route.fulfill(status=429), times=1)
    with page.expect_response(lambda response: response.status == 429):
        button(page.locator("#alert"), "Retry").click()
    box.press("Enter")
    expect(box).to_have_value(" two")
    assert [turn["reply"] for turn in chat.turns()] == ["a", "one"]


def test_staff_ask_why_it_forgot_and_delete_a_memory(console, node, hostile):
    (chat := node.api.session()).say(f"I play the tuba. {hostile}")
    chat.say("I play the oboe.", replaces=1)
    assert node.api.post("memories", text=hostile).is_success
    page = console(f"view=turns&session={chat.id}&prompt=2", "agent-1", "agent")
    for phrase, verdict in [("zebra", "No earlier turn"), ("tuba", "An edit had taken it out")]:
        page.get_by_label("Words that were said earlier").fill(phrase)
        page.keyboard.press("Enter")
        expect(page.locator("#why [role=status]")).to_contain_text(verdict)
    expect(page.locator("#why li q").first).to_have_text(f"I play the tuba. {hostile}")
    page.get_by_label("Close the prompt").click()
    page.get_by_text("Saved memories").click()
    expect(page.locator("#memories li")).to_contain_text(hostile)
    page.locator("#memories").get_by_label("Delete").click()
    page.locator("dialog").get_by_role("button", name="Delete").click()
    expect(page.locator("#transcript")).to_contain_text("Nothing is saved.")
    assert node.api.all("memories") == []


def test_knowledge_collections_are_listed_with_their_documents(console, node, hostile):
    body = {"title": hostile, "text": "We wrap gifts.", "url": "https://shop.example/gifts"}
    ok(node.api.admin.request("PUT", "admin/knowledge/help/documents/gifts", body))
    page = console("view=knowledge", scope="reviewer")
    page.locator(".collection", has_text="help").get_by_text("Documents: 1").click()
    expect(page.locator(".collection td a")).to_have_text(hostile)


def test_a_found_session_opens_at_its_match_and_the_grouping_keeps_the_focus(console, node):
    long = "# Head\n\n" + "- item\n" * 15
    node.api.session().add(*[(f"q{n}", long + "\nA zebra." * (n == 12)) for n in range(1, 25)])
    page = console("view=sessions&q=zebra")
    page.locator("tbody .excerpt").click()
    expect(page.locator(".pending")).to_have_count(0)
    expect(page.locator("#turn-12").get_by_text("A zebra.")).to_be_in_viewport()
    assert page.evaluate("[...CSS.highlights.get('match')].map(String)") == ["zebra"]
    page.goto(f"{node.url}/admin#view=stats")
    page.locator("#by").press("ArrowDown")
    expect(page.locator("thead")).to_contain_text("Profile")
    expect(page.locator("#by")).to_be_focused()


def test_a_user_with_no_sessions_is_found_and_erased(console, node):
    chat = node.api.session()
    chat.say("Hi")
    node.api.delete(chat.path)
    node.api.post("memories", text="I like tea.")
    page = console(f"view=sessions&user={node.user}")
    button(page, "Erase all of it").click()
    expect(page.get_by_role("dialog")).to_contain_text("memories 1, entries of usage 1")
    confirm(page, "Erase")
    expect(page.locator("#holdings")).to_have_count(0)
    assert set(node.api.admin.get("admin/users", user=node.user).json().values()) == {0}


def test_a_transcript_that_could_not_be_read_is_retried_in_its_panel(console, node):
    chat, page = node.api.session().add(("Hello", "Hi")), console()
    page.route(f"**/admin/sessions/{chat.id}?", lambda route: route.abort(), times=1)
    link(page, "Hello").click()
    button(page.locator("#transcript"), "Retry").click()
    expect(page.locator("#transcript .message")).to_have_text("Hello")


def test_a_case_is_saved_and_its_replay_is_shown_beside_it_with_both_prompts(console, node, site, scripted, tmp_path):
    chat = node.api.session()
    chat.say("Hello")
    page = console(f"session={chat.id}")
    button(page, "Save as a case").click()
    page.get_by_label("Suite").fill("greetings")
    page.get_by_label("Has these texts").fill("hello")
    confirm(page, "Save")
    expect(page.locator("#alert")).to_contain_text("greetings")

    (file := tmp_path / "new.toml").write_text('[profiles.default]\nsystem = "Be curt."')
    scripted.script(says("What?"))
    arguments, env = ["replay", "--against", str(file), "--suite", "greetings"], dict(variables(site.settings))
    assert CliRunner().invoke(cli, arguments, env=env).exit_code == 1
    page.goto(f"{node.url}/admin#view=replays")
    link(page, "new.toml (greetings)").first.click()
    expect(page.locator(".sides .plain-text")).to_have_text(["re: Hello", "What?"])
    expect(page.locator(".pair")).to_contain_text('Its reply lacks "hello".')
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/desktop-replay.png")
    for index, system in enumerate(["Be brief.", "Be curt."]):
        link(page, "Prompt").nth(index).click()
        expect(page.locator("#prompt")).to_contain_text(system)
        page.go_back()
