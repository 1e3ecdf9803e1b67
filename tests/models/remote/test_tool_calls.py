"""Tool calls as each kind of server streams them, and what each wants back."""

import json

import pytest

from tests.support.api import of_type, ok, refusal
from tests.support.model import DONE, call_delta, data, deltas, refuses, says, thinks, writes

A, B = '{"order": "A"}', '{"order": "B"}'
SIGNATURE = {"google": {"thought_signature": "c2ln"}}
WHOLE = {"tool_calls": [{"id": "x", "function": {"name": "refund", "arguments": {"order": it}}} for it in "AB"]}
WHOLE["tool_calls"][1]["id"] = "y"
STREAMS = {
    "OpenAI, interleaved": [
        call_delta("refund", "", index=0, id="x"),
        call_delta("refund", B[:5], index=1, id="y"),
        call_delta(None, A, index=0),
        call_delta(None, B[5:], index=1),
    ],
    "Gemini, with no index": [
        call_delta("refund", A[:5], id="x"),
        call_delta(None, A[5:]),
        call_delta("refund", B, id="y"),
    ],
    "Ollama, all under index 0": [call_delta("refund", A, index=0, id="x"), call_delta("refund", B, index=0, id="y")],
    "DashScope, with empty IDs later": [
        call_delta("refund", "", index=0, id="x", type="function"),
        call_delta("", A, index=0, id="", type="function"),
        call_delta("refund", B, index=1, id="y"),
        call_delta(None, "", index=1, id=""),
    ],
    "one ID for both": [call_delta("refund", A, index=0, id="x"), call_delta("refund", B, index=1, id="x")],
    "the ID and name on every delta": [
        call_delta("refund", A[:5], index=0, id="x"),
        call_delta("refund", A[5:], index=0, id="x"),
        call_delta("refund", B, index=1, id=None),
    ],
    "one ID and one index for both": [call_delta("refund", it, index=0, id="x") for it in (A, B)],
    "one ID and no index": [call_delta("refund", it, id="x") for it in (A, B)],
    "a whole call sent twice": [*[call_delta("refund", A, id="x")] * 2, call_delta("refund", B, id="y")],
    "repeated whole with no ID, and spaced otherwise": [
        call_delta("refund", A, index=0, id="x"),
        call_delta("refund", A.replace(" ", ""), index=0),
        call_delta("refund", B, index=1, id="y"),
    ],
    "both repeated in pieces under one ID": [
        call_delta("refund", it, id="x") for it in [A[:5], A[5:], B[:5], B[5:]] * 2
    ],
    "repeated under a new index": [call_delta("refund", it, index=n, id="x") for n, it in enumerate([A, B, A])],
    "empty arguments first": [call_delta("refund", it, index=0, id="x") for it in ("{}", A, B)],
    "no ID and no index": [call_delta("refund", A), call_delta("refund", B)],
    "arguments as an object": [WHOLE],
}


@pytest.mark.parametrize(
    "behaviour",
    [
        *(pytest.param(deltas(*stream, finish="stop"), id=name) for name, stream in STREAMS.items()),
        pytest.param(writes(data({"choices": [{"delta": WHOLE}]}), DONE), id="no finish reason"),
        pytest.param(refuses(200, {"choices": [{"message": WHOLE, "finish_reason": "tool_calls"}]}), id="not streamed"),
    ],
)
def test_two_calls_are_told_apart(lite, shop, model, behaviour):
    model.script(behaviour, says("Done."))
    turn = lite.start().session().say("Go")
    assert [json.dumps(call["arguments"]) for call in of_type(turn, "tool_call")] == [A, B]
    *_, asked, first, second = model.last["messages"]
    assert [call["id"] for call in asked["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]
    assert "" != first["tool_call_id"] != second["tool_call_id"]


def test_a_stream_that_breaks_off_runs_none_of_its_calls(lite, shop, model):
    model.script(writes(data({"choices": [{"delta": WHOLE}]})))
    assert (refusal(lite.start().session().send("Go"))[1], shop.calls) == ("model_error", [])


def test_reasoning_and_signatures_go_back_only_to_the_model_that_wrote_them(lite, shop, model):
    signed = [call_delta("refund", A, id="functions.refund:0"), call_delta(extra_content=SIGNATURE)]
    model.script(thinks("First <think>.", *signed), deltas(call_delta("refund", B)), thinks("Last.", "Done."))
    chat = lite.start().session()
    chat.say("Go")
    chat.say("Next")
    first, second, last = (it for it in model.last["messages"] if it["role"] == "assistant")
    assert [it["reasoning_content"] for it in (first, second, last)] == ["First <think>.", "", "Last."]
    assert (first["tool_calls"][0]["id"], first["tool_calls"][0]["extra_content"]) == ("functions.refund:0", SIGNATURE)
    assert "c2ln" not in json.dumps(chat.turn(1))
    chat.through(lite.start(model={"name": "another"})).say("And you?")
    assert not any(word in json.dumps(model.last) for word in ("reasoning", "c2ln", "functions.refund"))


def test_openrouters_reasoning_details_are_joined_and_sent_back_once(lite, shop, model):
    encrypted = {"type": "reasoning.encrypted", "data": "abc", "id": "r1"}
    pieces = [{"type": "reasoning.text", "text": text} for text in ("Let me ", "see.")]
    details = [*pieces, {"type": "reasoning.text", "signature": "sig"}, encrypted]
    model.script(
        deltas(*({"reasoning": it.get("text"), "reasoning_details": [it]} for it in details), WHOLE), says("OK")
    )
    lite.start().session().say("Go")
    asked = model.last["messages"][2]
    assert asked["reasoning_details"] == [
        {"type": "reasoning.text", "text": "Let me see.", "signature": "sig"},
        encrypted,
    ]
    assert "reasoning" not in asked


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [
        (400, {"message": "registry.ollama.ai/library/gemma:2b does not support tools"}, "does not support tools"),
        (404, {"message": "No endpoints found that support tool use"}, "does not support tools"),
        (500, {"message": "tools param requires --jinja flag"}, "does not support tools"),
        (500, {"message": "Failed to parse tool call arguments as JSON"}, "answered 500"),
    ],
)
def test_a_refusal_of_tools_is_explained_and_not_retried(lite, shop, model, status, error, cause):
    model.default = refuses(status, {"error": error})
    chat = lite.start(model={"retries": 2}).session().add(("earlier", "turn"))
    assert (cause in refusal(chat.send("Go"))[2], len(model.requests)) == (True, 1)


def test_openais_newer_models_are_asked_without_reasoning_or_else_sent_to_responses(lite, shop, model):
    words = "Function tools with reasoning_effort are not supported for gpt-5.6 in /v1/chat/completions."
    refusing = refuses(400, {"error": {"message": words, "param": "reasoning_effort"}})
    model.script(refusing, says("OK"), refusing)
    chat = lite.start().session()
    assert (ok(chat.send("Go"))["reply"], model.last["reasoning_effort"]) == ("OK", "none")
    assert 'api = "responses"' in refusal(chat.send("Go"))[2]


def test_a_models_headers_are_sent_and_kept_out_of_errors(lite, model):
    settings = {"api_key": "unused", "headers": {"api-key": "s3cret-value", "authorization": "Custom x"}}
    lite.start(model=settings).session().say("Hi")
    assert (model.headers["api-key"], model.headers.get_all("Authorization")) == ("s3cret-value", ["Custom x"])
    model.default = refuses(401, {"error": {"message": "The key s3cret-value is wrong"}})
    assert "The key * is wrong" in lite.run("doctor", model=settings).output


def test_a_server_that_wants_reasoning_with_another_models_calls_gets_it_empty(lite, shop, model):
    model.script(deltas(WHOLE), says("Done."))
    chat = lite.start().session()
    chat.say("Go")
    model.script(refuses(400, {"error": {"message": "Missing `reasoning_content` field in the assistant message"}}))
    chat.say("Next")
    assert (model.last["messages"][2]["reasoning_content"], chat.prompt(2)["window"]) == ("", [1])
