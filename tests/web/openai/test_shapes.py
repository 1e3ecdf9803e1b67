"""Every kind of response and event meets the SDK's types, and the Open Responses specification.

The specification is not part of the project. To check against it, name its OpenAPI document in OPEN_RESPONSES_SPEC.
"""

import json
import os
from pathlib import Path

import jsonschema
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.api import ok
from tests.support.model import calls, deltas, refuses, says, thinks
from tests.support.openai_api import CHAT_WEATHER, CITY, WEATHER, said

OSLO = ("weather", {"city": "Oslo"})
EVERYTHING = {
    "instructions": "Rhyme.",
    "metadata": {"a": "b"},
    "temperature": 0,
    "max_output_tokens": 99,
    "reasoning": {"effort": "minimal", "summary": "auto"},
    "text": {"format": {"type": "json_schema", "name": "city", "schema": CITY, "strict": True}, "verbosity": "low"},
    "tools": [{"type": "function", "name": "bare"}, WEATHER],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]},
}
# What the model does, the request's options, and the status and the types of output that they give.
CASES = {
    "text": (says("He", "llo"), {}, "completed message"),
    "empty": (says(), {}, "completed message"),
    "cut off": (says("Half", finish="length"), {}, "incomplete message"),
    "reasoning": (thinks("Hm.", "Yes."), {}, "completed reasoning message"),
    "refusal": (deltas({"refusal": "I "}, {"refusal": "won't."}), {}, "completed message"),
    "calls": (
        calls(OSLO, OSLO, text="Wait."),
        {"tools": [WEATHER], "tool_choice": {"type": "function", "name": "weather"}},
        "completed message function_call function_call",
    ),
    "every option": (says('{"city": "Oslo"}'), EVERYTHING, "completed message"),
    "unstored": (says("Hello"), {"store": False}, "completed message"),
    "failure": (refuses(500), {}, "failed"),
}


@pytest.fixture(params=CASES)
def answers(request, lite, model):
    """The events of a streamed response, and that response as it is read or made without a stream."""
    api, (model.default, options, expected) = lite.start(), CASES[request.param]
    with api.events("POST", "/v1/responses", {"input": "x", "stream": True} | options) as stream:
        events = list(stream)
    final = events[-1].data["response"]
    assert " ".join([final["status"], *(item["type"] for item in final["output"])]) == expected
    assert [event.name for event in events] == [event.data["type"] for event in events]
    whole = (
        api.get(f"/v1/responses/{final['id']}") if final["store"] else api.post("/v1/responses", input="x", **options)
    )
    return [event.data for event in events], ok(whole)


def test_responses_meet_the_sdks_types_and_their_events_add_up(answers):
    events, whole = answers
    Response.model_validate(whole)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    final, done = events[-1]["response"], [it for it in events if it["type"] == "response.output_item.done"]
    assert [it["sequence_number"] for it in events] == list(range(len(events)))
    assert [(it["output_index"], it["item"]) for it in done] == list(enumerate(final["output"]))
    assert whole == final or not final["store"]
    for item in final["output"]:
        [part] = item.get("content") or item.get("summary") or [item]
        written = "".join(it["delta"] for it in events if it.get("item_id") == item["id"] and "delta" in it)
        assert written == next(part[name] for name in ("text", "refusal", "arguments") if name in part)


@pytest.mark.skipif(not os.environ.get("OPEN_RESPONSES_SPEC"), reason="OPEN_RESPONSES_SPEC names no file")
def test_responses_meet_open_responses(answers):
    spec = json.loads(Path(os.environ["OPEN_RESPONSES_SPEC"]).read_text(encoding="utf-8"))
    content = spec["paths"]["/responses"]["post"]["responses"]["200"]["content"]
    for media_type, values in zip(("text/event-stream", "application/json"), (answers[0], answers[1:]), strict=True):
        validator = jsonschema.Draft202012Validator(content[media_type]["schema"] | {"components": spec["components"]})
        assert [error.message[:300] for value in values for error in validator.iter_errors(value)] == []


@pytest.mark.parametrize("case", ["text", "empty", "cut off", "reasoning", "refusal", "calls"])
def test_chat_completions_meet_the_sdks_types_and_their_chunks_add_up(lite, model, case):
    api, model.default = lite.start(), CASES[case][0]
    body = {"model": "default", "messages": said("x"), "tools": [CHAT_WEATHER]}
    [choice] = ChatCompletion.model_validate(ok(api.post("/v1/chat/completions", **body))).choices
    with api.events("POST", "/v1/chat/completions", body | {"stream": True}) as events:
        chunks = [ChatCompletionChunk.model_validate(it.data).choices[0] for it in events if it.data != "[DONE]"]
    for name in ("content", "refusal", "reasoning_content"):
        assert "".join(getattr(it.delta, name, None) or "" for it in chunks) == (
            getattr(choice.message, name, None) or ""
        )
    streamed = [(call.index, call.function.arguments) for it in chunks for call in it.delta.tool_calls or ()]
    assert streamed == list(enumerate(call.function.arguments for call in choice.message.tool_calls or ()))
    assert chunks[-1].finish_reason == choice.finish_reason
    assert choice.message.refusal == ("I won't." if case == "refusal" else None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "field"), [("/v1/responses", "input"), ("/v1/chat/completions", "messages")])
def test_reasoning_is_for_those_who_may_see_it(lite, model, path, field, stream):
    api, model.default = lite.start(), thinks("Secret.", "Yes.")
    body = {"model": "default", field: said("x"), "stream": stream}
    assert ["Secret." in it.post(path, **body).text for it in (api, api.signed_in("bob"))] == [True, False]
