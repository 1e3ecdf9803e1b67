"""The real `@ag-ui/client` from npm."""

import base64
import json
from pathlib import Path

import pytest

from tests.support.api import Chat, refusal
from tests.support.model import calls, refuses, says, thinks
from tests.support.npm import run_script

ORDER = {"order": "1"}


@pytest.fixture
def drive(shared_node):
    def drive(*steps):
        """The client's state after each step, and the texts that are stored."""
        node = shared_node()
        api = node.api
        printed = run_script(Path(__file__).with_name("drive.js"), node.url, api.token, json.dumps(steps))
        [session] = api.all("sessions")
        stored = [(turn["message"], turn["reply"]) for turn in Chat(api, session["id"]).turns()]
        return list(map(json.loads, printed.splitlines())), stored

    return drive


def outline(state):
    return [
        (it["role"], it.get("content") or [call["function"]["name"] for call in it["toolCalls"]])
        for it in state["messages"]
    ]


def test_tools_on_both_sides_an_approval_and_a_reload(drive, model, shop):
    model.script(calls(("look_up", ORDER)), calls(("locate", {})), calls(("pay", ORDER)), says("Paid."))
    states, stored = drive(["send", "Pay"], ["result", "Oslo"], ["reload"], ["decide", True], ["reload"], ["edit"])
    assert [it["error"] for it in states] == [None] * 6
    assert states[1]["outcome"]["interrupts"] == states[2]["outcome"]["interrupts"]
    assert [role for role, _ in outline(states[3])] == ["user", *["assistant", "tool"] * 3, "assistant"]
    assert states[3]["messages"] == states[4]["messages"] == states[5]["messages"]
    assert (stored, shop.names, "Oslo" in str(model.last)) == ([("Pay", "Paid.")], ["look_up", "pay"], True)


@pytest.mark.parametrize("step", [["decide", False], ["writeInstead", "No"]])
@pytest.mark.long
def test_a_call_that_is_not_approved_does_not_run(drive, model, shop, step):
    model.script(calls(("pay", ORDER)), says("Fine."))
    states, _ = drive(["send", "Pay"], step)
    assert (states[1]["error"], outline(states[1])[-1], shop.names) == (None, ("assistant", "Fine."), [])


def test_a_retry_after_an_error_runs_no_tool_again(drive, model, shop):
    model.script(calls(("refund", ORDER)), refuses(500), says("Done."))
    states, stored = drive(["send", "Refund"], ["run"], ["reload"])
    assert (states[0]["error"], states[1]["error"]) == ("model_error", None)
    assert (stored, shop.names) == ([("Refund", "Done.")], ["refund"])
    assert states[1]["messages"] == states[2]["messages"]


@pytest.mark.long
def test_a_dropped_run_is_taken_up_and_a_message_is_edited_or_answered_anew(drive, model):
    model.script(says("One two three"), says("Again"))
    states, stored = drive(["sendAndDrop", "a"], ["run"], ["edit"], ["reload"], ["edit", "b"], ["send", "c"])
    assert [outline(it)[-1][1] for it in states[1:3]] == ["One two three", "Again"]
    assert stored == [("b", "re: b"), ("c", "re: c")]


def test_reasoning_and_files_are_carried_and_reloaded(drive, model):
    source = {"type": "data", "mimeType": "text/plain", "value": base64.b64encode(b"Code 4711").decode()}
    content = [
        {"type": "text", "text": "Read"},
        {"type": "document", "source": source, "metadata": {"filename": "a.txt"}},
    ]
    model.script(thinks("Hmm", "Read it."))
    states, _ = drive(["send", content], ["reload"], ["edit"])
    assert outline(states[0])[1:] == outline(states[1])[1:] == [("reasoning", "Hmm"), ("assistant", "Read it.")]
    assert states[1]["messages"][0]["content"][1]["metadata"] == {"filename": "a.txt"}
    assert (len(model.requests), "Code 4711" in model.said[0]) == (2, True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "none from the user"),
        ({"messages": [{"id": "a", "role": "user"}]}, "content"),
        ({"messages": [{"id": "a", "role": "user", "content": "\0"}]}, "U+0000"),
        ({"tools": [{"name": "a b", "description": ""}]}, "tools.0.name"),
        ({"context": [{"description": "Page", "value": "Cart"}]}, "context"),
    ],
)
def test_a_run_that_is_refused_stores_nothing(lite, fields, cause):
    api, run = (
        lite.start().signed_in("bob"),
        {"threadId": "t", "runId": "r", "messages": [{"id": "a", "role": "user", "content": "Hi"}]},
    )
    assert cause in refusal(api.post("ag-ui", **run | fields))[2]
    assert api.all("sessions") == []


def test_a_repeated_run_takes_no_later_turn_away_from_either_side(lite, model):
    chat = lite.start().session()
    run = {"threadId": chat.id, "runId": "r", "messages": [{"id": "a", "role": "user", "content": "Hi"}]}
    chat.api.post("ag-ui", **run)
    chat.staff_says("Staff here")
    assert "re: Hi" in chat.api.post("ag-ui", **run | {"runId": "again"}).text
    history = chat.api.get(f"ag-ui/threads/{chat.id}/messages").json()["items"]
    assert chat.api.post("ag-ui", **run | {"messages": history}).text.count("data:") == 2
    assert (len(chat.turns()), len(model.requests)) == (2, 1)
