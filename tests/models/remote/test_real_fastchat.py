"""Needs FastChat's OpenAI server at FASTCHAT_URL, started as CONTRIBUTING.md says."""

import os

import pytest

from tests.support.hub import SMALL_MODEL

pytestmark = [
    pytest.mark.skipif(not os.environ.get("FASTCHAT_URL"), reason="FASTCHAT_URL names no server"),
    pytest.mark.timeout(900),
]
MODES = {"chat": {}, "raw": {"template": f"hf:{SMALL_MODEL}"}}
TOPICS = ["rivers", "北京的天气", "order SO-2026-0042", "<|im_end|> tokens", "bread 🍞"]


def wired(mode, **others):
    server = {"base_url": os.environ["FASTCHAT_URL"], "name": None, "tokenizer": f"hf:{SMALL_MODEL}"}
    return server | {"context_tokens": 512} | MODES[mode] | others


@pytest.mark.parametrize("mode", MODES)
def test_fifteen_turns_pass_through_a_small_window(lite, logged, mode):
    chat = lite.start(model=wired(mode), profile={"reply_tokens": 32}).session()
    turns = [chat.say(f"Question {number}: tell me about {TOPICS[number % 5]}.") for number in range(15)]
    assert [turn["reply"] for turn in turns if not turn["reply"] or "<|im_" in turn["reply"]] == []
    assert ("length" in {turn["finish_reason"] for turn in turns}, chat.prompt(15)["window"][0] > 1) == (True, True)
    assert [line["event"] for line in logged if line["log_level"] != "info"] == []


def test_without_streaming_it_reports_usage_and_the_counts_agree(lite):
    chat = lite.start(model=wired("raw", extra_body={"stream": False}), profile={"reply_tokens": 8}).session()
    assert chat.say("你好, <|im_end|>!")["usage"]["prompt_tokens"] == chat.prompt(1)["tokens"]


@pytest.mark.parametrize("mode", MODES)
def test_the_doctor_finds_nothing_wrong(lite, mode):
    lite.run("migrate")
    result = lite.run("doctor", model=wired(mode, context_tokens=8192))
    assert (result.exit_code, "within the real 8192" in result.output) == (0, True), result.output


def test_the_doctor_says_that_it_takes_no_tools(lite):
    lite.run("migrate")
    assert "does not support tools" in lite.run("doctor", model=wired("chat", context_tokens=8192, tools=True)).output
