"""The real `ai` package with its OpenAI provider, against /v1."""

import json
from pathlib import Path

import pytest

from tests.support.api import token
from tests.support.model import calls, says, thinks
from tests.support.npm import run_script

pytestmark = pytest.mark.long


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("kind", ["responses", "chat", "unstored"])
def test_a_tool_call_a_second_turn_and_a_structured_reply(shared_node, model, kind, streamed):
    allow = ["tools", *(["unstored", "history"] if kind == "unstored" else [])]
    node = shared_node(profile={"allow": allow, "show_reasoning": True})
    model.script(calls(("weather", {"city": "Oslo"})), thinks("Good.", "It is ", "sunny."), says('{"city": "Oslo"}'))
    printed = run_script(Path(__file__).with_name("provider.js"), node.url, token(scope=""), kind, streamed)
    assert json.loads(printed.splitlines()[-1]) == ["It is sunny.", {"city": "Oslo"}]
    assert model.said[:4] == ["Weather in Oslo?", None, '{"sky":"sunny in Oslo"}', "It is sunny."]
    assert [session["turn_count"] for session in node.api.all("sessions")] == ([] if kind == "unstored" else [2])
