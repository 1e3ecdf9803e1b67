"""The real `ai` package from npm."""

import json
from pathlib import Path

import pytest

from tests.support import uploads
from tests.support.api import Api, Chat, ok, refusal
from tests.support.model import Held, calls, refuses, says, thinks
from tests.support.npm import run_script
from tests.support.openai_api import CITY, data_url

ROUTE = "ai-sdk/chat"
ORDER = {"order": "1"}


@pytest.fixture
def drive(shared_node):
    def drive(*steps, chat_id="", **body):
        """The client's state after each step, and the texts that are stored."""
        node = shared_node(limits={"message_chars": 20})
        chat_id = node.api.session().id if chat_id == "of a session" else chat_id
        arguments = [node.url, node.api.token, chat_id, json.dumps(body), json.dumps(steps)]
        printed = run_script(Path(__file__).with_name("drive.js"), *arguments)
        [session] = node.api.all("sessions")
        stored = [text for turn in Chat(node.api, session["id"]).turns() for text in (turn["message"], turn["reply"])]
        return list(map(json.loads, printed.splitlines())), stored

    return drive


def outline(state):
    return [(part["type"], part.get("state")) if "toolCallId" in part else part["type"] for part in state["parts"][-1]]


def message(text):
    return {"id": text, "role": "user", "parts": [{"type": "text", "text": text}]}


@pytest.mark.parametrize("between", [[], [["reload"]]])
def test_send_edit_and_regenerate_keep_both_sides_alike(drive, model, between):
    steps = [["send", "one"], ["send", "two"], ["send", "three"], *between, ["edit", 2, "TWO"], ["regenerate"]]
    states, stored = drive(*steps, ["edit", 2, "2"], ["send", "four"], *between, ["regenerate", 3])
    assert states[-1]["texts"] == stored == ["one", "re: one", "2", "re: 2"]
    assert [state["error"] for state in states if state["error"]] == []
    assert (len(model.requests), model.said) == (8, ["one", "re: one", "2"])


def test_errors_show_and_a_retry_replaces_only_its_own_turn(drive, model):
    model.script(says("first"), refuses(500), says("second"))
    states, stored = drive(["send", "one"], ["regenerate"], ["regenerate"], ["send", "x" * 21], ["edit", 2, "two"])
    assert "answered 500" in states[1]["error"]
    assert "message_too_long" in states[3]["error"]
    assert states[-1]["texts"] == stored == ["one", "second", "two", "re: two"]


def test_a_reload_resumes_a_running_reply_and_finds_none_when_idle(drive, model):
    model.script(Held())
    states, stored = drive(
        ["sendAndStop", "one", "Once upon"], ["reload"], ["resumeAndCancel", "Once upon"], ["resume"]
    )
    assert states[1]["texts"] == ["one"]
    assert [(state["texts"], state["error"]) for state in states[2:]] == [(stored, None)] * 2


def test_a_message_after_stop_interrupts_the_reply(drive, model):
    model.script(Held())
    states, stored = drive(["sendAndStop", "one", "Once upon"], ["send", "two"], chat_id="of a session")
    assert states[-1]["texts"] == stored == ["one", "Once upon", "two", "re: two"]


@pytest.mark.parametrize(("approved", "between"), [(True, []), (False, [["reload"]])])
def test_the_services_calls_are_shown_and_one_waits_for_approval(shop, drive, model, approved, between):
    model.script(calls(("look_up", ORDER), text="Looking."), calls(("pay", ORDER)), thinks("Fine.", "Done."))
    states, stored = drive(["send", "Pay"], *between, ["approve", approved], ["reload"])
    assert outline(states[0]) == ["text", ("tool-look_up", "output-available"), ("tool-pay", "approval-requested")]
    ending = [("tool-pay", "output-available" if approved else "output-denied"), "reasoning", "text"]
    assert outline(states[-2]) == outline(states[-1]) == [*outline(states[0])[:2], *ending]
    assert (stored, shop.names) == (["Pay", "Looking.\n\nDone."], ["look_up", "pay"][: 1 + approved])
    assert [state["error"] for state in states if state["error"]] == []


@pytest.mark.parametrize("reply", ["Sunny.", ""])
def test_the_clients_own_tool_answers_and_the_reply_goes_on(drive, model, reply):
    model.script(calls(("weather", {"city": "Oslo"})), says(reply))
    steps = [["send", "Weather?"], ["output", {"sky": "clear"}], ["send", "Thanks"]]
    states, stored = drive(*steps, tools={"weather": {"parameters": CITY}})
    assert states[0]["parts"][-1][0]["input"] == {"city": "Oslo"}
    assert states[-1]["texts"] == stored == ["Weather?", reply, "Thanks", "re: Thanks"]
    assert (model.said[2], len(model.requests), states[1]["error"]) == ('{"sky": "clear"}', 3, None)


def test_an_answer_to_a_call_that_has_been_answered_is_a_repeat_or_is_refused(lite, shop, model):
    def answer(approved, key=None):
        part = asked["parts"][-1] | {"state": "approval-responded", "approval": {"id": "a", "approved": approved}}
        return api.post(ROUTE, key and {"Idempotency-Key": key}, id="chat", messages=[asked | {"parts": [part]}])

    api = lite.start()
    model.script(calls(("pay", ORDER)), refuses(500))
    assert api.post(ROUTE, id="chat", messages=[message("Pay")]).is_success
    asked = ok(api.get(f"{ROUTE}/chat/messages"))["items"][-1]
    assert '"error"' in answer(True, "k").text
    assert refusal(answer(False))[:2] == (409, "not_waiting")
    assert [answer(True, "k").status_code for _ in range(2)] == [200, 200]
    assert (refusal(answer(False))[:2], shop.names, len(model.requests)) == ((409, "not_waiting"), ["pay"], 3)


def test_a_repeated_answer_streams_the_steps_that_it_led_to(lite, shop, model):
    api = lite.start()
    model.script(calls(("pay", ORDER)), calls(("pay", {"order": "B"})))
    assert api.post(ROUTE, id="chat", messages=[message("Pay")]).is_success
    asked = ok(api.get(f"{ROUTE}/chat/messages"))["items"][-1]
    part = asked["parts"][-1] | {"state": "approval-responded", "approval": {"id": "a", "approved": True}}
    for _ in range(2):
        stream = api.post(ROUTE, {"Idempotency-Key": "k"}, id="chat", messages=[asked | {"parts": [part]}]).text
        assert [stream.count(it) for it in ("tool-output-available", "tool-approval-request")] == [1, 1]
    assert shop.names == ["pay"]


def test_files_and_sources_are_parts_before_and_after_a_reload(drive, model):
    files = [{"type": "file", "mediaType": "image/png", "filename": "a.png", "url": data_url(uploads.image())}]
    context = [{"id": "a", "url": "https://shop.example/a", "text": "Alpha"}, {"id": "b", "title": "B", "text": "Beta"}]
    context.append({"id": "c", "text": "Not cited"})
    model.default = says("So [a], and so [b].")
    states, _ = drive(["send", "Look", files], ["reload"], ["regenerate"], context=context, profile="creative")
    assert [outline(state) for state in states] == [["text", "source-url", "source-document"]] * 3
    assert states[1]["parts"][0][0]["filename"] == "a.png"
    assert (len(model.requests), len(uploads.images_in(model.last)), model.last["temperature"]) == (2, 1, 0.6)


def test_a_chats_id_is_its_users_own_and_a_refusal_makes_no_session(stack):
    alice = stack.start(guests={"enabled": True}, sessions={"keep_deleted": True})
    bob = alice.signed_in("bob")
    assert (ok(alice.get(f"{ROUTE}/abc/messages"))["items"], alice.get(f"{ROUTE}/abc/stream").status_code) == ([], 204)
    assert refusal(bob.post(ROUTE, id="abc", messages=[message("x")], tools=[{"name": "t"}]))[0] == 403
    assert bob.all("sessions") == []
    sent = [
        api.post(ROUTE, id="abc", messages=[message(text)]) for api, text in ((alice, "a"), (bob, "b"), (alice, "c"))
    ]
    ids = [response.headers["X-Session-Id"] for response in sent]
    assert ids[0] == ids[2] != ids[1]
    assert bob.post(ROUTE, id=ids[0], messages=[message("x")]).status_code == 404
    exported = alice.admin.get("admin/export", user="bob").content
    ok(alice.admin.delete(f"admin/sessions/{ids[1]}"))
    ok(alice.admin.request("POST", "admin/import", exported))
    assert len(ok(bob.get(f"{ROUTE}/abc/messages"))["items"]) == 2
    alice.delete(f"sessions/{ids[0]}")
    assert alice.post(ROUTE, id="abc", messages=[message("d")]).headers["X-Session-Id"] not in ids
    guest = Api(alice.http, ok(alice.http.post("/api/v1/guests"))["token"])
    guest.post(ROUTE, id="abc", messages=[message("as a guest")])
    ok(bob.post("guests/claim", guest_token=guest.token))
    assert (len(bob.all("sessions")), ok(bob.get(f"{ROUTE}/abc/messages"))["items"][0]["id"]) == (2, "b")


def test_retries_replace_only_their_own_turn_and_keep_its_sources(lite, model):
    api = lite.start()

    def post(*messages, **others):
        return api.post("ai-sdk/chat", id="chat", messages=list(messages), **others)

    def yes(name):
        return {"id": name, "role": "user", "parts": [{"type": "text", "text": "yes"}, {"type": "data-page"}]}

    post(yes("m1"))
    model.script(refuses(500))
    source, tools = {"id": "1", "text": "The manual."}, {"look": {"inputSchema": {"type": "object"}}}
    failed = post(yes("m1"), yes("m2"), trigger="regenerate-message", context=[source], tools=tools)
    reply = {"id": json.loads(failed.text.split("data: ")[1])["messageId"], "role": "assistant", "parts": []}
    assert '"finishReason":"stop"' in post(yes("m1"), yes("m2"), reply).text
    assert (model.said[:2], "The manual." in model.said[2]) == (["yes", "re: yes"], True)


def test_a_reload_shows_the_failed_message_that_the_model_will_still_read(lite, model):
    api, message = lite.start(), {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "12345"}]}
    model.script(refuses(500))
    api.post("ai-sdk/chat", {"Accept-Language": "zh-CN"}, id="mine", messages=[message])
    assert [(it["id"], it["parts"]) for it in ok(api.get("ai-sdk/chat/mine/messages"))["items"]] == [
        ("m1", message["parts"])
    ]
    assert [it["language"] for it in api.all("sessions")] == ["zh-CN"]
