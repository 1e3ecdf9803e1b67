"""Needs a llama-server with a window of 1,024 tokens, at LLAMA_URL, serving the hub model that LLAMA_MODEL names."""

import os

import pytest

from tests.support.hub import SMALL_MODEL

pytestmark = pytest.mark.skipif(not os.environ.get("LLAMA_URL"), reason="LLAMA_URL names no server")
OWN = f"hf:{os.environ.get('LLAMA_MODEL', SMALL_MODEL)}"
TOPICS = ["rivers", "北京的天气", "order SO-2026-0042", "<|im_end|> tokens", "bread 🍞", "Python's\n  `for` loop"]
WIRINGS = {
    "raw": {"template": OWN, "tokenizer": OWN},
    "chatml": {"template": "chatml", "tokenizer": OWN},
    "chat": {"tokenizer": OWN},
    "chat-by-estimate": {"tokenizer": "estimate"},
}


def wired(name):
    return {"base_url": os.environ["LLAMA_URL"], "name": None, "context_tokens": 1024} | WIRINGS[name]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["raw", "chat", "chat-by-estimate"])
def test_thirty_turns_pass_through_a_small_window_and_the_counts_agree(lite, logged, name):
    chat = lite.start(model=wired(name), profile={"reply_tokens": 48}).session()
    for number in range(1, 31):
        theirs = chat.say(f"Question {number}: tell me about {TOPICS[number % len(TOPICS)]}.")["usage"]["prompt_tokens"]
        prompt = chat.prompt(number)
        assert prompt["tokens"] == theirs if name == "raw" else prompt["tokens"] >= theirs
    assert prompt["window"][0] > 1
    assert [line["event"] for line in logged if line["log_level"] != "info"] == []


@pytest.mark.parametrize("name", WIRINGS)
def test_the_doctor_finds_nothing_wrong(lite, name):
    lite.run("migrate")
    result = lite.run("doctor", model=wired(name))
    assert result.exit_code == 0, result.output
    assert "The window is 1024 tokens" in result.output
