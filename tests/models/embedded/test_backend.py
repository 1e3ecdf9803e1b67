"""A real model, in the service's own process."""

import sys

import pytest

from tests.support.api import text_of
from tests.support.hub import CHAT_MODELS, SMALL_MODEL, chat_model

EMBEDDED = {"base_url": None, "name": SMALL_MODEL, "tokenizer": None}
PROFILE = {"system": "You are a helpful assistant.", "temperature": 0, "reply_tokens": 40}


@pytest.mark.long
def test_it_remembers_across_a_kill_and_can_be_stopped(lite):
    node = lite.serve(model=EMBEDDED | {"name": chat_model(CHAT_MODELS[:2])}, profile=PROFILE)
    chat = node.api.session()
    turn = chat.say("My cat is called Biscuit.")
    assert turn["usage"]["prompt_tokens"] == chat.prompt(1)["tokens"]
    node.stop()
    node.start()
    assert "Biscuit" in chat.say("What is my cat called?")["reply"]
    with chat.stream("Tell me a long story.") as events:
        begun = text_of([next(events), next(events)])
        assert node.http.get("/healthz").is_success
        stopped = chat.cancel(3)
    assert (stopped["status"], stopped["reply"][: len(begun)]) == ("cancelled", begun)
    assert chat.say("Hello!")["reply"]


def test_without_the_extra_serve_says_how_to_get_a_model(lite, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    result = lite.run("chat", model=EMBEDDED)
    assert result.exit_code == 1
    assert "--model-url" in result.stderr
    assert "[local]" in result.stderr
