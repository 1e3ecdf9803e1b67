"""What model servers really send."""

import json
import time
from email.utils import formatdate

import pytest

from tests.support.api import complete, refusal, text_of
from tests.support.model import DONE, data, refuses, says, writes
from tests.support.servers import free_port

STOP = data({"choices": [{"delta": {}, "finish_reason": "stop"}]})
OVERFLOWS = {
    "openai": {"error": {"code": "context_length_exceeded", "message": "Too long."}},
    "vllm-flat": {"object": "error", "code": 400, "message": "This model's maximum context length is 300 tokens."},
    "vllm": {"error": {"code": None, "message": "This model's maximum context length is 300 tokens."}},
    "llama.cpp": {"error": {"code": 400, "type": "exceed_context_size_error", "n_ctx": 300}},
    "litellm": {"error": {"message": "litellm.ContextWindowExceededError: no room", "code": "400"}},
    "dashscope": {"error": {"message": "InvalidParameter: Range of input length should be [1, 30720]"}},
    "code": {"error": {"code": "max_tokens_exceeded", "message": "No."}},
    "gemini": [{"error": {"message": "The input token count (9) exceeds the maximum number of tokens allowed (8)."}}],
    "fastchat": {"object": "error", "code": 40303, "message": "Too long."},
}


def delta(**fields):
    return data({"choices": [{"delta": fields, "finish_reason": None}]})


@pytest.fixture
def chat(lite):
    return lite.start(model={"retries": 2}).session()


def test_odd_chunks_keep_their_text_and_usage(chat, model):
    usage = {"prompt_tokens": 30, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 20}}
    chunks = [data({"choices": []}), delta(role="assistant"), delta(content=None), b": ping\n\n", delta(content="Hi")]
    model.script(writes(*chunks, STOP.replace(b"\n", b"\r\n"), data({"choices": [], "usage": usage}), DONE))
    turn = chat.say("hello")
    assert (turn["reply"], turn["usage"]) == (
        "Hi",
        {"prompt_tokens": 30, "reply_tokens": 2, "cached_tokens": 20, "reasoning_tokens": 0, "cache_write_tokens": 0},
    )


def test_text_survives_a_byte_per_write(chat, model):
    text = "进入\u2028😀\x85."
    raw = f"data: {json.dumps({'choices': [{'delta': {'content': text}}]}, ensure_ascii=False)}\n\n".encode() + STOP
    model.script(writes(*(bytes([byte]) for byte in raw)))
    with chat.stream("hello") as events:
        assert text_of(events) == text


@pytest.mark.parametrize(
    "behaviour",
    [
        says("<thi", "nk>secret</th", "ink>42"),
        writes(delta(reasoning="secret"), delta(content="42"), STOP),
        writes(delta(reasoning_content="secret", content=""), delta(content="42"), STOP),
    ],
)
def test_reasoning_is_in_no_reply_and_no_later_prompt(chat, model, behaviour):
    model.script(behaviour)
    chat.say("one")
    chat.say("two")
    assert model.said == ["one", "42", "two"]


def test_a_model_may_start_inside_its_reasoning_or_echo_its_prompt(lite, model):
    model.script(says("secret</th", "ink>42"), lambda wire: says(*wire.body["prompt"], "42")(wire))
    assert lite.start(model={"starts_thinking": True}).session().say("hi")["reply"] == "42"
    assert lite.start(model={"template": "tagged", "echo": True}).session().say("hi")["reply"] == "42"


def test_the_stop_setting_replaces_chat_modes_defaults(lite, model):
    model.script(says("a <|user|> b E", "ND c"))
    assert lite.start(model={"stop": ["END"]}).session().say("hi")["reply"] == "a <|user|> b"


@pytest.mark.parametrize(
    "ending",
    [
        [],
        [data({"error": {"message": "boom"}}), DONE],
        [data({"text": "x", "error_code": 50001}), DONE],
        [b"data: {\n\n"],
    ],
)
def test_a_broken_stream_fails_the_turn_with_no_retry_once_text_has_gone_out(chat, model, ending):
    model.script(writes(delta(content="Half"), *ending))
    with chat.stream("hello") as events:
        turn = list(events)[-1].data
    assert (turn["status"], turn["error"]["code"], turn["reply"]) == ("failed", "model_error", "Half")
    assert len(model.requests) == 1
    assert [it["role"] for it in chat.preview("next")["messages"]] == ["system", "user"]


def test_keep_alives_do_not_put_off_the_deadline(lite, model):
    def stall(wire):
        wire.begin()
        while not wire.hung_up(0.05):
            wire.write(b": keep-alive\n\n")

    model.script(stall)
    assert refusal(lite.start(model={"timeout_seconds": 0.4}).session().send("hi"))[:2] == (504, "model_timeout")


def test_an_empty_reply_that_was_cut_off_says_why_and_its_message_stays(chat, model):
    model.script(says("<think>Hmm", finish="length"))
    turn = chat.say("one")
    assert (turn["finish_reason"], turn["reply"], "reasoning_tokens" in turn["notice"]) == ("length", "", True)
    assert chat.say("two")["notice"] is None
    assert model.said == ["one\n\ntwo"]


@pytest.mark.parametrize(
    ("failures", "requests", "status"),
    [
        ([refuses(503), writes(delta(role="assistant"))], 3, 200),
        ([refuses(500)] * 3, 3, 502),
        ([refuses(401)], 1, 502),
        ([refuses(429, {"error": {"code": "insufficient_quota"}})], 1, 502),
        ([refuses(429, Retry_After="3600")], 1, 502),
        ([refuses(429, Retry_After=formatdate(time.time() + 7200, usegmt=True))], 1, 502),
        ([refuses(429, Retry_After="soon")], 2, 200),
    ],
)
def test_only_temporary_failures_are_retried_and_not_for_long(chat, model, failures, requests, status):
    model.script(*failures)
    assert (chat.send("hi").status_code, len(model.requests)) == (status, requests)


@pytest.mark.slow
def test_retry_after_decides_the_wait(chat, model, logged):
    model.script(refuses(429, Retry_After="1"))
    chat.say("hi")
    assert [line["wait_seconds"] for line in logged if line["event"] == "model_retry"] == [1]


def test_a_servers_own_words_reach_neither_the_user_nor_the_log(chat, model, logged):
    model.script(refuses(401, {"error": {"message": "Bad key sk-123 for prompt: private words"}}))
    response = chat.send("private words")
    assert refusal(response)[2] == "The model server answered 401. Check api_key."
    assert "private" not in str(logged)


def test_a_server_that_is_not_there_is_a_model_error(lite):
    chat = lite.start(model={"base_url": f"http://127.0.0.1:{free_port()}/v1"}).session()
    assert refusal(chat.send("hi"))[:2] == (502, "model_error")


def test_refused_parameters_are_dropped_and_that_is_remembered(chat, model):
    def picky(wire):
        if name := next((it for it in ("max_tokens", "temperature") if it in wire.body), None):
            message = f"Unsupported parameter: '{name}'. Use 'max_completion_tokens' instead."
            return wire.answer(400, {"error": {"param": name, "code": "unsupported_parameter", "message": message}})
        return says("ok")(wire)

    model.default = picky
    chat.say("one")
    chat.say("two")
    assert (len(model.requests), model.last["max_completion_tokens"]) == (4, 1024)


def test_one_callers_refused_schema_costs_the_others_nothing(chat, model):
    def picky(wire):
        if "max_tokens" in json.dumps(wire.body.get("response_format")):
            message = "Invalid schema at 'max_tokens' of response_format: 'oneOf' is not permitted."
            return wire.answer(400, {"error": {"message": message}})
        return says("{}")(wire)

    model.default, odd = picky, {"type": "object", "properties": {"max_tokens": {"oneOf": [{"type": "null"}]}}}
    chat.say("one", reply_schema=odd)
    chat.say("two", reply_schema={"type": "object"})
    assert {"response_format", "max_tokens"} <= model.last.keys()
    asked = len(model.requests)
    chat.say("three", reply_schema=odd)
    assert (len(model.requests) - asked, "response_format" in model.last) == (1, False)


def test_one_callers_refused_temperature_costs_the_others_nothing(lite, model):
    api = lite.start(profile={"allow": ["sampling"]})
    model.script(lambda wire: wire.answer(400, {"error": {"message": "A temperature above 1 is not supported."}}))
    complete(api, temperature=1.9)
    api.session().say("hi")
    assert ["temperature" in it for it in model.requests] == [True, False, True]


def test_a_callers_stop_string_holds_inside_code_and_a_quoted_tag_does_not(lite, model):
    model.script(says("Use `<|user|>`.\n```\na E", "ND b\n```"))
    answer = complete(lite.start(profile={"allow": ["sampling"]}), stop=["END"])
    assert answer["choices"][0]["message"]["content"] == "Use `<|user|>`.\n```\na"


@pytest.mark.parametrize(("stop", "kept"), [("END", "```\n<|user|> a"), ("```\nc", "```\n<|user|> a END b")])
def test_a_callers_stop_string_holds_after_a_quoted_tag(lite, model, stop, kept):
    model.script(says("```\n<|user|> a E", "ND b\n```", "\nc"))
    answer = complete(lite.start(profile={"allow": ["sampling"]}), stop=[stop])
    assert answer["choices"][0]["message"]["content"] == kept


def test_the_settings_shape_the_request(lite, model):
    settings = {
        "api_key": "k",
        "reply_cap": "max_completion_tokens",
        "omit": ["temperature"],
        "extra_body": {"seed": 1},
    }
    lite.start(model=settings | {"name": None}).session().say("hi")
    del model.last["messages"]
    assert model.headers["Authorization"] == "Bearer k"
    assert model.last == {
        "model": "scripted",
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_completion_tokens": 1024,
        "seed": 1,
    }


@pytest.mark.parametrize("shape", OVERFLOWS)
def test_a_prompt_refused_as_too_long_is_retried_with_less_history(lite, model, shape, logged):
    chat = lite.start(profile={"summary": False}).session()  # a summary would change the next prompt's system message
    chat.add(*[("question", "answer " * 20)] * 10)
    model.script(refuses(400, OVERFLOWS[shape]))
    chat.say("next")
    refused, accepted = model.requests
    assert "prompt_refused_as_too_long" in [line["event"] for line in logged]
    assert 2 < len(accepted["messages"]) < len(refused["messages"])
    assert chat.prompt(11)["messages"] == accepted["messages"]
    chat.say("again")
    assert model.last["messages"][: len(accepted["messages"])] == accepted["messages"]


def test_retries_for_length_are_bounded(chat, model):
    chat.add(*[("question", "answer " * 20)] * 40)
    model.default = refuses(400, OVERFLOWS["openai"])
    assert "context_tokens" in refusal(chat.send("next"))[2]
    assert len(model.requests) == 4
    assert len(chat.preview("next")["window"]) == 40


def test_a_prompt_that_the_server_cut_is_warned_of_and_counted(chat, model, logged):
    sample, message = 'chatsvc_truncations_total{cause="server"}', "word " * 300
    before = chat.api.metric(sample)
    for share in (0.8, 1 / 3):
        model.script(says("ok", usage={"prompt_tokens": int(chat.preview(message)["tokens"] * share)}))
        chat.say(message)
    assert chat.api.metric(sample) - before == 1
    assert [line["event"] for line in logged].count("prompt_truncated_by_server") == 1


@pytest.mark.parametrize("fold", [False, True])
def test_roles_alternate_after_a_summary_a_trim_and_a_failure(lite, model, fold):
    chat = lite.start(model={"fold_system": fold}, profile={"max_turns": 2}).session()
    for number in range(6):
        if number == 3:
            model.script(refuses(500))
        chat.send(f"message {number}")
        lite.settle()
    assert chat.prompt(6)["summary"]
    for request in model.requests + model.summary_requests:
        roles = [message["role"] for message in request["messages"]]
        assert roles == ["system"] * (not fold) + ["user", "assistant"] * ((len(roles) - 1) // 2) + ["user"]
