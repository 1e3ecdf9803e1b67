"""The real `ai` package from npm."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.model import Held, refuses, says
from tests.support.servers import Missing, program

HERE = Path(__file__).parent


@pytest.fixture
def drive(lite):
    runtime = program("node")
    if not (HERE / "node_modules" / "ai").exists():
        raise Missing("the AI SDK is not installed; `make test` installs it where there is npm")
    node = lite.node(limits={"message_chars": 20})
    chat = node.api.session()

    def drive(*steps):
        command = [runtime, HERE / "drive.js", node.url, node.api.token, chat.id, json.dumps(steps)]
        run = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert run.returncode == 0, run.stderr
        states = [json.loads(line) for line in run.stdout.splitlines()]
        return states, [text for turn in chat.turns() for text in (turn["message"], turn["reply"])]

    return drive


@pytest.mark.parametrize("between", [[], [["reload"]]])
def test_send_edit_and_regenerate_keep_both_sides_alike(drive, model, between):
    steps = [["send", "one"], ["send", "two"], ["send", "three"], *between, ["edit", 2, "TWO"], ["regenerate"]]
    states, stored = drive(*steps, ["edit", 2, "2"], ["send", "four"], *between, ["regenerate", 3])
    assert states[-1]["texts"] == stored == ["one", "re: one", "2", "re: 2"]
    assert [state["error"] for state in states if state["error"]] == []
    assert (len(model.requests), model.said) == (8, ["one", "re: one", "2"])


def test_errors_show_and_a_retry_replaces_only_its_own_turn(drive, model):
    model.script(says("first"), refuses(500), says("second"))
    states, stored = drive(["send", "one"], ["regenerate"], ["regenerate"], ["send", "x" * 21], ["edit", 2, "two"])
    assert "answered 500" in states[1]["error"]
    assert "message_too_long" in states[3]["error"]
    assert states[-1]["texts"] == stored == ["one", "second", "two", "re: two"]


def test_a_reload_resumes_a_running_reply_and_finds_none_when_idle(drive, model):
    model.script(Held())
    states, stored = drive(
        ["sendAndStop", "one", "Once upon"], ["reload"], ["resumeAndCancel", "Once upon"], ["resume"]
    )
    assert states[1]["texts"] == ["one"]
    assert states[2] == states[3] == {"texts": stored, "error": None}


def test_a_message_after_stop_interrupts_the_reply(drive, model):
    model.script(Held())
    states, stored = drive(["sendAndStop", "one", "Once upon"], ["send", "two"])
    assert states[-1]["texts"] == stored == ["one", "Once upon", "two", "re: two"]
