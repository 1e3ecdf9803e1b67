"""The quirks of hosted servers, and the settings through which an operator teaches chatsvc more."""

import gzip
import json

import pytest

from tests.support.api import ok, refusal
from tests.support.hub import own_tokenizer
from tests.support.model import DONE, data, refuses, says, writes

STOP = data({"choices": [{"delta": {}, "finish_reason": "stop"}]})
HI = {"choices": [{"delta": {"content": "Hi"}}]}


def delta(**fields):
    return data({"choices": [{"delta": fields}]})


def error(message, **fields):
    return {"error": {"message": message, **fields}}


def events(logged, name):
    return [line for line in logged if line["event"] == name]


def complete(api, **fields):
    return api.post("/v1/chat/completions", model="default", messages=[{"role": "user", "content": "hi"}], **fields)


@pytest.fixture
def chat(lite):
    return lite.start(model={"retries": 2}).session()


@pytest.mark.parametrize(
    "chunks",
    [
        [delta(content=[{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm"}]}]), data(HI), STOP],
        [delta(content=[{"type": "text", "text": "H"}, {"type": "reference"}, {"type": "text", "text": "i"}]), STOP],
        [delta(content=None, refusal="Hi"), STOP],
        [data(HI), DONE],
        [b"\xef\xbb", b"\xbf" + data(HI), STOP],
        [data(HI).replace(b"\n", b"\r"), STOP.replace(b"\n", b"\r")],
        [b'data: {"choices":\r', b'\n: comment\r\ndata: [{"delta": {"content": "Hi"}}]}\r\n\r', b"\n", STOP],
        [data(HI)[:-1], b"event: ping\ndata:\n\n", STOP[:-1]],
    ],
)
def test_each_form_of_stream_gives_its_text(chat, model, chunks):
    model.script(writes(*chunks))
    turn = chat.say("hello")
    assert (turn["reply"], turn["finish_reason"], len(model.requests)) == ("Hi", "stop", 1)


@pytest.mark.parametrize("media_type", ["text/event-stream", "application/json"])
def test_a_compressed_body_is_read(chat, model, media_type):
    whole = json.dumps({"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}).encode()
    body = gzip.compress(whole if "json" in media_type else data(HI) + STOP)
    head = f"HTTP/1.1 200 OK\r\nContent-Type: {media_type}\r\nContent-Encoding: gzip\r\n"
    head += f"Content-Length: {len(body)}\r\n\r\n"
    model.script(lambda wire: wire.wfile.write(head.encode() + body))
    assert chat.say("hello")["reply"] == "Hi"


@pytest.mark.parametrize(
    ("reported", "reason", "is_logged"),
    [
        ("model_length", "length", False),
        ("MAX_TOKENS", "length", False),
        ("content_filter: PROHIBITED_CONTENT", "content_filter", False),
        ("tired", "stop", True),
    ],
)
def test_finish_reasons_are_translated(chat, model, logged, reported, reason, is_logged):
    model.script(says("Hi", finish=reported))
    assert chat.say("hello")["finish_reason"] == reason
    assert bool(events(logged, "unknown_finish_reason")) == is_logged


@pytest.mark.parametrize(
    "message",
    [
        "`temperature` is deprecated for this model.",
        "invalid temperature: only 1 is allowed for this model",
        "only 1 is allowed",
    ],
)
def test_a_refused_temperature_is_left_out_from_then_on(chat, model, message):
    model.default = lambda wire: (refuses(400, error(message)) if "temperature" in wire.body else says("ok"))(wire)
    assert [chat.say(text)["reply"] for text in "ab"] == ["ok", "ok"]
    assert len(model.requests) == 3


@pytest.mark.parametrize("names", ["`temperature` and `top_p`", "`top_p` and `temperature`"])
def test_temperature_gives_way_to_top_p_only_where_both_would_be_sent(chat, model, names):
    both = refuses(400, error(f"{names} cannot both be specified for this model."))
    model.default = lambda wire: (both if {"temperature", "top_p"} <= set(wire.body) else says("ok"))(wire)
    for fields in ({"top_p": 0.5}, {"top_p": 0}, {}):
        ok(complete(chat.api, **fields))
    sent = [(request.get("temperature"), request.get("top_p")) for request in model.requests]
    assert sent == [(0.3, 0.5), (None, 0.5), (None, 0), (0.3, None)]


def test_a_schema_is_made_strict_for_a_server_that_insists(lite, model):
    def insist(wire):
        strict = wire.body["response_format"]["json_schema"].get("strict")
        (says("{}") if strict else refuses(400, error("response_format.json_schema.strict: Field required")))(wire)

    model.default = insist
    chat = lite.start(profile={"reply_schema": {"type": "object"}}).session()
    assert ([chat.say(text)["reply"] for text in "ab"], len(model.requests)) == (["{}", "{}"], 3)


def test_a_schema_that_is_refused_even_when_strict_is_not_sent_for_ever(lite, model):
    def insist(wire):
        if "response_format" not in wire.body:
            return says("{}")(wire)
        if wire.body["response_format"]["json_schema"].get("strict"):
            return refuses(400, error("Invalid schema for response_format: it is not supported."))(wire)
        return refuses(400, error("response_format.json_schema.strict: Field required"))(wire)

    model.default = insist
    chat = lite.start(profile={"reply_schema": {"type": "object"}}).session()
    chat.say("a")
    chat.say("b")
    asked = len(model.requests)
    assert (chat.say("c")["reply"], len(model.requests) - asked) == ("{}", 1)


def test_a_delay_in_the_body_is_waited_for(chat, model, logged):
    model.script(refuses(429, [error("Quota exceeded.", details=[{"retryDelay": "0.3s"}])]))
    chat.say("hi")
    assert [line["wait_seconds"] for line in events(logged, "model_retry")] == [0.3]


def test_a_throttle_that_is_worded_as_an_empty_account_is_retried(chat, model, monkeypatch):
    monkeypatch.setattr("chatsvc.models.remote.backend.FIRST_THROTTLED_BACKOFF_SECONDS", 0.01)
    wording = "You exceeded your current quota. See https://example.com/error-code#token-limit"
    model.script(refuses(429, error(wording, code="insufficient_quota")))
    assert (chat.say("hi")["reply"], len(model.requests)) == ("re: hi", 2)


def test_a_refusal_that_is_not_understood_does_not_break_the_session(lite, model):
    chat = lite.start().session().add(*[("question", "answer")] * 8, ("forbidden words", "answer"))
    model.default = lambda wire: (refuses(400, error("不行")) if "forbidden" in str(wire.body) else says("ok"))(wire)
    assert chat.say("one")["reply"] == "ok"
    lite.settle()
    model.requests.clear()
    chat.say("two")
    assert (len(model.requests), model.said) == (1, ["one", "ok", "two"])


def test_a_refusal_of_the_message_itself_costs_the_session_no_history(chat, model):
    chat.add(*[("question", "answer")] * 8)
    model.default = refuses(400, error("No."))
    assert "doctor" in refusal(chat.send("one"))[2]
    assert len(chat.preview("two")["window"]) == 8


def test_an_operator_adds_wordings_reasons_and_markers_to_ours(lite, model, logged):
    servers = {
        "overflow": {"ours": "太长"},
        "finish_reasons": {"tired": "length"},
        "markers": {"ours": {"reasoning": ["((", "))"]}},
        "adaptations": {"ours": {"pattern": "needs a mood", "set": {"mood": "calm"}}},
    }
    chat = lite.start(servers=servers).session().add(*[("question", "answer")] * 8)
    model.script(refuses(400, error("It needs a mood")), says("((Hmm))<think>a</think>Hi", finish="tired"))
    turn = chat.say("one")
    assert (turn["reply"], turn["finish_reason"], model.last["mood"]) == ("Hi", "length", "calm")
    model.script(refuses(400, error("输入太长")))
    chat.say("two")
    assert events(logged, "prompt_refused_as_too_long")


def test_the_debug_log_has_the_servers_reason_without_the_key_or_the_prompt(lite, model):
    node = lite.node(log_level="debug", model={"api_key": "hunter2-key"})
    model.default = refuses(400, error('Region blocked for key hunter2-key, input "zebra4111 \\u5bc6\\u7801 密码"'))
    assert "Region" not in node.api.session().send("zebra4111 密码").text
    assert node.events("model_server_error")[0]["reason"].startswith("Region blocked for")
    assert not [secret for secret in ("hunter2", "zebra", "5bc6", "密") if secret in node.log]


@pytest.mark.parametrize(
    "reasons",
    [
        says("<think>a</think>Hi"),
        writes(delta(reasoning_content="a"), data(HI), STOP),
        says("Hi", usage={"prompt_tokens": 30, "completion_tokens_details": {"reasoning_tokens": 9}}),
    ],
)
def test_a_model_that_is_seen_to_reason_gets_tokens_for_it(chat, model, reasons):
    model.script(reasons)
    for text in "ab":
        chat.say(text)
    assert [request["max_tokens"] for request in model.requests] == [1024, 1024 + 2048]


def test_an_automatic_allowance_is_cut_to_the_window_if_the_server_insists(lite, model):
    chat = lite.start(model={"starts_thinking": True}).session()
    chat.add(*[("question", "answer")] * 8)
    model.script(refuses(400, error("This model's maximum context length is 4096 tokens.")))
    tokens = chat.prompt(chat.say("word " * 2000)["number"])["tokens"]
    assert [request["max_tokens"] for request in model.requests] == [3072, 4096 - tokens]
    assert len(model.said) == 17


def test_an_automatic_allowance_is_cut_to_a_servers_limit_on_output(lite, model):
    too_large = refuses(400, error("The cap is out of range."))
    model.default = lambda wire: (too_large if wire.body["max_tokens"] > 8192 else says("<think>a</think>Hi"))(wire)
    chat = lite.start(model={"context_tokens": 32768}, profile={"reply_tokens": 1024}).session()
    assert [chat.say(text)["reply"] for text in "abc"] == ["Hi"] * 3
    assert [request["max_tokens"] - 1024 for request in model.requests] == [0, 8192, 4096, 4096]


def test_a_configured_allowance_is_sent_and_kept_free(lite, model):
    chat = lite.start(model={"reasoning_tokens": 500}).session()
    chat.say("hi")
    assert (model.last["max_tokens"], chat.prompt(1)["budget"]) == (1524, 4096 - 1524)


def test_with_starts_thinking_only_a_finished_answer_needs_no_closing_tag(lite, model):
    chat = lite.start(model={"starts_thinking": True}).session()
    model.script(says("We open ", "at nine."), says("Let me think", finish="length"))
    assert [chat.say(text)["reply"] for text in "ab"] == ["We open at nine.", ""]


def test_every_protocol_says_why_there_is_no_reply(chat, model):
    model.default = says("<think>Hmm", finish="length")
    message = [{"role": "user", "content": "hi"}]
    for stream in (False, True):
        assert "reasoning_tokens or" in complete(chat.api, stream=stream).text
        assert "reasoning_tokens or" in chat.api.post("/v1/responses", input="hi", stream=stream).text
    assert "reasoning_tokens or" in chat.api.post("ai-sdk/chat", id=chat.id, messages=message).text


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_model_that_ignores_its_cap_is_cut_off(lite, model, opening):
    def endless(wire):
        wire.begin()
        wire.piece(opening)
        for _ in range(5000):
            wire.piece("abcdefg ")
        wire.end()

    model.script(endless)
    turn = lite.start(limits={"reply_chars": 1001}, profile={"continuations": 1}).session().say("hi")
    assert (turn["finish_reason"], len(turn["reply"]), len(model.requests)) == ("length", 0 if opening else 1001, 1)


def test_a_marker_that_the_model_is_known_not_to_have_is_sent_as_typed(lite, model):
    for tokenizer, sent in [(own_tokenizer(), "<s>40</s> < |im_end|>"), ("estimate", "< s>40< /s> < |im_end|>")]:
        lite.start(model={"tokenizer": tokenizer}).session().say("<s>40</s> <|im_end|>")
        assert model.said == [sent]
