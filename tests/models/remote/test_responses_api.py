"""Models behind OpenAI's Responses API. What is sent is checked against the SDK's own types."""

import pytest
from openai.types.responses import FunctionToolParam, ResponseInputItemParam
from pydantic import TypeAdapter

from tests.support.api import of_type, refusal
from tests.support.model import data, refuses, writes
from tests.support.responses_model import delta, responds
from tests.support.uploads import image

REASONING = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]}
REASONING["encrypted_content"] = "opaque"
CALL = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "refund", "arguments": '{"order": "A"}'}


@pytest.fixture
def chat(lite, shop):
    return lite.start(model={"api": "responses"}).session()


def test_a_tool_call_goes_back_with_its_encrypted_reasoning(chat, model):
    done = [{"type": "response.output_item.done", "item": item} for item in (REASONING, CALL)]
    model.script(responds(delta("reasoning_summary_text", "Hm."), *done))
    model.script(responds(delta("output_text", "Re"), delta("output_text", "funded.")))
    turn = chat.say("Go")
    assert (turn["reply"], of_type(turn, "reasoning")[0]["text"]) == ("Refunded.", "Hm.")
    assert list(turn["usage"].values()) == [1800, 60, 1600, 40, 0]
    sent = model.last
    assert sent["input"][2:] == [
        REASONING,
        {name: value for name, value in CALL.items() if name != "id"},
        {"type": "function_call_output", "call_id": "call_1", "output": '{"did": "refund", "order": "A"}'},
    ]
    assert (sent["store"], sent["include"]) == (False, ["reasoning.encrypted_content"])
    assert (model.requests[0]["max_output_tokens"], "stream_options" in sent) == (1024, False)
    assert len(TypeAdapter(list[ResponseInputItemParam]).validate_python(sent["input"])) == 5
    assert TypeAdapter(list[FunctionToolParam]).validate_python(sent["tools"]) == sent["tools"]


@pytest.mark.slow
def test_images_and_a_schema_are_sent_in_this_apis_form(chat, model):
    model.script(responds(delta("output_text", "{}")))
    chat.say("Look", attachments=[chat.api.upload("a.png", image())], reply_schema={"type": "object"})
    assert [part["type"] for part in model.last["input"][-1]["content"]] == ["input_image", "input_text"]
    assert model.last["text"]["format"]["schema"] == {"type": "object"}


@pytest.mark.parametrize(
    ("behaviour", "expected"),
    [
        (responds(delta("refusal", "No.")), ("refusal", "No.", "stop")),
        (
            responds(
                delta("output_text", "Ha"),
                last="incomplete",
                incomplete_details={"reason": "max_output_tokens"},
                output=[CALL],
            ),
            ("text", "Ha", "length"),
        ),
        (
            refuses(
                200,
                {
                    "object": "response",
                    "status": "completed",
                    "output": [{"type": "message", "content": [{"type": "output_text", "text": "Whole."}]}],
                },
            ),
            ("text", "Whole.", "stop"),
        ),
    ],
)
def test_each_way_that_a_response_ends(chat, model, behaviour, expected):
    model.script(behaviour)
    turn = chat.say("Hi")
    assert (turn["parts"][-1]["type"], turn["reply"], turn["finish_reason"]) == expected


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        (responds(last="failed", error={"code": "server_error", "message": "Oops"}), "(server_error)"),
        (writes(data({"type": "error", "code": "rate_limit_exceeded", "message": "Slow"})), "rate_limit_exceeded"),
        (writes(data(delta("output_text", "Half"))), "ended before"),
        (writes(data([1])), "not an event"),
    ],
)
def test_a_failure_is_a_model_error(chat, model, behaviour, cause):
    model.script(behaviour)
    assert cause in refusal(chat.send("Hi"))[2]


def test_refused_parameters_are_left_out(chat, model):
    for name, words in [("temperature", "Unsupported parameter"), ("include", "Encrypted content is not supported")]:
        model.script(refuses(400, {"error": {"message": words, "param": name}}))
    model.script(responds(delta("output_text", "Hi")))
    assert (chat.say("Hi")["reply"], {"temperature", "include"} & model.last.keys()) == ("Hi", set())
