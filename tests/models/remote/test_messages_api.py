"""Models behind Anthropic's Messages API. Requests and scripted events are checked against the SDK's own types."""

import anthropic
import pytest
from anthropic.types import RawMessageStreamEvent
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from pydantic import TypeAdapter

from tests.support.api import of_type, ok, refusal
from tests.support.messages_model import (
    answers,
    error,
    events,
    redacted,
    refuses,
    says,
    streams,
    text,
    thinking,
    tool_use,
)
from tests.support.openai_api import said
from tests.support.uploads import image

WIRED = {"api": "anthropic", "api_key": "sk-test"}
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
USAGE = {"input_tokens": 50, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 50, "output_tokens": 30}
CALLING = answers(
    thinking("Hm.", "sig-1"),
    text("One ", "moment."),
    tool_use("toolu_1", "look_up", {"order": "A"}),
    redacted("opaque"),
    tool_use("toolu_2", "refund", {"order": "A"}),
    stop="tool_use",
    usage=USAGE | {"output_tokens_details": {"thinking_tokens": 20}},
)


def read_whole(value):
    """Pydantic checks an `Iterable` only as it is read, and drops the fields that it does not know."""
    if isinstance(value, dict):
        return {name: read_whole(it) for name, it in value.items()}
    return list(map(read_whole, value)) if hasattr(value, "__iter__") and not isinstance(value, str) else value


@pytest.fixture
def chat(lite, shop, model):
    model.documents["/v1/models/scripted"] = {"id": "scripted", "max_input_tokens": 200_000, "max_tokens": 8192}
    model.default = says("Done.")
    yield lite.start(model=WIRED).session()
    adapter = TypeAdapter(MessageCreateParamsStreaming)
    for request in model.requests:
        assert read_whole(adapter.validate_python(request)) == request


def test_the_official_sdk_reads_the_scripted_events(model):
    for event in model.script(CALLING).events:
        TypeAdapter(RawMessageStreamEvent).validate_python(event)
    client = anthropic.Anthropic(base_url=model.url.removesuffix("/v1"), api_key="sk-test")
    with client, client.messages.stream(model="scripted", max_tokens=9, messages=said("Hi.")) as stream:
        whole = stream.get_final_message()
    assert (whole.content[0].signature, whole.content[2].input, whole.stop_reason) == (
        "sig-1",
        {"order": "A"},
        "tool_use",
    )


def test_a_plain_turn(chat, model):
    model.script(says("Hel", "lo.", usage=USAGE))
    turn = chat.say("Hi.")
    assert (turn["reply"], list(turn["usage"].values())) == ("Hello.", [1000, 30, 900, 0, 50])
    assert (model.last["system"], model.last["max_tokens"]) == (
        [{"type": "text", "text": "Be brief.", **EPHEMERAL}],
        8192,
    )
    assert (model.headers["x-api-key"], model.headers["Authorization"]) == ("sk-test", None)
    assert (model.headers["anthropic-version"], chat.prompt(1)["budget"]) == ("2023-06-01", 200_000 - 8192)


def test_thinking_goes_back_in_its_place_with_its_signatures_and_only_within_its_turn(chat, model, shop):
    model.script(CALLING)
    turn = chat.say("Refund A.")
    assert (turn["reply"], sorted(shop.names)) == ("One moment.\n\nDone.", ["look_up", "refund"])
    assert ([it["text"] for it in of_type(turn, "reasoning")], turn["usage"]["reasoning_tokens"]) == (["Hm."], 20)
    _, step, results = model.last["messages"]
    assert [it["type"] for it in step["content"]] == ["thinking", "text", "tool_use", "redacted_thinking", "tool_use"]
    assert step["content"][0] == {"type": "thinking", "thinking": "Hm.", "signature": "sig-1"}
    assert [it["tool_use_id"] for it in results["content"]] == ["toolu_1", "toolu_2"]
    chat.say("Thanks.")
    assert [it["type"] for it in model.last["messages"][1]["content"]] == ["text", "tool_use", "tool_use"]


def test_thinking_that_is_no_longer_valid_is_dropped_and_the_history_stays(chat, model):
    chat.add(("My name is Ann.", "Hello."))
    model.script(CALLING, refuses(400, "invalid_request_error", "Invalid `signature` in `thinking` block"))
    assert chat.say("Refund A.")["omitted"]["turns"] == 0
    assert ("Ann" in str(model.last), "sig-1" in str(model.last), len(model.requests)) == (True, False, 3)


def test_images_and_a_call_without_arguments(chat, model):
    model.script(answers(tool_use("toolu_1", "ping", {}), stop="tool_use"))
    turn = chat.say("", attachments=[chat.api.upload("a.png", image())], tools=[{"name": "ping"}])
    ok(chat.resume(1, results=[{"id": of_type(turn, "tool_call")[0]["id"], "output": ""}]))
    asked, step, _ = model.last["messages"]
    assert ([it["source"]["type"] for it in asked["content"]], step["content"][0]["input"]) == (["base64"], {})


def test_a_schema_is_sent_and_is_still_enforced_if_the_server_refuses_it(chat, model):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}}
    model.script(refuses(400, "invalid_request_error", "output_config.format.schema: 'minimum' is not supported"))
    model.script(says('{"n": 0}'), says('{"n": 1}'))
    assert chat.say("A number.", reply_schema=schema)["reply"] == '{"n": 1}'
    assert model.requests[0]["output_config"]["format"]["schema"] == schema | {"additionalProperties": False}


def test_a_callers_choices(chat, model):
    tool = {"type": "function", "function": {"name": "ping"}}
    body = {"model": "default", "messages": said("Hi."), "tools": [tool], "tool_choice": tool, "temperature": 1.5}
    ok(chat.api.post("/v1/chat/completions", **body, stop="END", reasoning_effort="low", parallel_tool_calls=False))
    assert model.last["tool_choice"] == {"type": "tool", "name": "ping", "disable_parallel_tool_use": True}
    assert (model.last["stop_sequences"], model.last["output_config"]) == (["END"], {"effort": "low"})
    assert "seed: " in refusal(chat.api.post("/v1/chat/completions", **body, seed=1))[2]


@pytest.mark.parametrize(
    ("stop", "reason"),
    [
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
        ("refusal", "content_filter"),
        ("stop_sequence", "stop"),
    ],
)
def test_stop_reasons(chat, model, stop, reason):
    model.script(says("So", stop=stop))
    assert chat.say("Hi.")["finish_reason"] == reason


@pytest.mark.parametrize("stop", ["max_tokens", "refusal", "schema_enforcement_failed"])
def test_a_call_in_an_answer_that_did_not_end_well_is_not_run(chat, model, shop, stop):
    model.script(answers(tool_use("toolu_1", "refund", {"order": "A"}), stop=stop))
    chat.send("Refund A.")
    assert shop.calls == []


@pytest.mark.parametrize(
    "failure",
    [
        refuses(529, "overloaded_error", "Overloaded"),
        streams([next(events()), error("overloaded_error", "Overloaded")]),
        streams(list(events(thinking("Hm.", "sig")))[:-2]),
    ],
)
def test_a_passing_failure_is_retried(chat, lite, model, failure):
    model.script(failure)
    assert chat.through(lite.start(model=WIRED | {"retries": 1})).say("Hi.")["reply"] == "Done."


def test_errors(chat, model):
    model.script(refuses(401, "authentication_error", "invalid x-api-key"))
    assert "(authentication_error). Check api_key" in refusal(chat.send("Hi."))[2]
    chat.add(*[("question", "answer " * 500)] * 40)
    model.script(refuses(400, "invalid_request_error", "prompt is too long: 30000 tokens > 16384 maximum"))
    assert 0 < chat.say("Hi.")["omitted"]["turns"] < 40


def test_one_schema_that_is_refused_does_not_affect_later_requests(lite, model):
    chat = lite.start(model={"api": "anthropic", "context_tokens": 100_000}).session()
    model.default = says('{"a": 1}')
    model.script(refuses(400, "invalid_request_error", "output_config.format.schema: 'minimum' is not supported"))
    for rule in ({"minimum": 0}, {}):
        chat.say("One?", reply_schema={"type": "object", "properties": {"a": {"type": "integer", **rule}}})
    assert ["output_config" in it for it in model.requests] == [True, False, True]
