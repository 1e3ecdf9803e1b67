"""Replays recorded support conversations: `python -m benchmarks.replay CHATS.json.xz`.

A scripted model gives the recorded answers. It checks that unchanged settings show no difference and that planted
changes are found, and measures the command's peak memory at two sizes.
"""

import json
import lzma
import os
import random
import subprocess
import sys
import tempfile
from collections import deque
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import click

from chatsvc import logs
from tests.support.api import SECRET
from tests.support.model import ScriptedModel, calls, says
from tests.support.node import variables
from tests.support.stack import Stack

Message = dict[str, Any]
PLANTED = ("reply", "arguments", "tools", "hand_over", "cut_off")


class Recording:
    """Answers as the conversation that the prompt's claim names did, or with a change that is planted in a turn."""

    def __init__(self, chats: list[list[Message]]) -> None:
        self.turns: dict[tuple[int, int], list[Message]] = {}
        self.planted: dict[tuple[int, int], str] = {}
        for index, messages in enumerate(chats):
            number = 0
            for message in messages[1:]:
                number += message["role"] == "user"
                self.turns.setdefault((index, number), []).append(message)
        self.turns = {key: it for key, it in self.turns.items() if len(it) > 1 and it[-1]["role"] == "assistant"}

    def __call__(self, wire: Any) -> None:
        messages = wire.body["messages"]
        asked = max(index for index, it in enumerate(messages) if it["role"] == "user")
        chat, number = map(int, messages[0]["content"].rpartition("#")[2].split())
        step = sum(it["role"] == "assistant" for it in messages[asked:])
        said = [it for it in self.turns[chat, number] if it["role"] == "assistant"][step]
        wanted = [(it["function"]["name"], it["function"]["arguments"]) for it in said.get("tool_calls") or ()]
        match self.planted.get((chat, number)):
            case "arguments" if wanted:
                calls((wanted[0][0], {"other": 1}))(wire)
            case "tools" | "hand_over" as kind:
                calls(("hand_over" if kind == "hand_over" else "unused", {}))(wire)
            case "reply" | "cut_off" as kind if not wanted:
                (says("Something else.") if kind == "reply" else says(said["content"], finish="length"))(wire)
            case _:
                (calls(*wanted, text=said["content"]) if wanted else says(said["content"]))(wire)


def record(stack: Stack, recording: Recording, settings: dict[str, Any]) -> dict[str, int]:
    """Takes each turn through the service, as a client that runs the tools. Returns each session's conversation."""
    names = {
        call["function"]["name"] for it in recording.turns.values() for m in it for call in m.get("tool_calls") or ()
    }
    tools, api, sessions = [{"name": it} for it in sorted({*names, "unused"})], stack.start(**settings), {}
    for (index, number), (asked, *rest) in recording.turns.items():
        user = api.signed_in(f"customer{index}", "developer", place=f"{index} {number}")
        chat = sessions.setdefault(index, user.session() if number == 1 else None).through(user)
        turn, results = chat.say(asked["content"], tools=tools), (it["content"] for it in rest if it["role"] == "tool")
        while waiting := [it for it in turn["parts"] if it.get("state") == "awaiting_result"]:
            turn = chat.resume(
                turn["number"], results=[{"id": it["id"], "output": next(results)} for it in waiting]
            ).json()
    return {chat.id: index for index, chat in sessions.items()}


def replay(stack: Stack, settings: dict[str, Any], *arguments: str) -> tuple[dict[str, Any], float]:
    """The command's output, and its peak memory in MB."""
    environment = os.environ | dict(variables(stack.settings(**settings)))
    command = [sys.executable, "-m", "chatsvc", "replay", "--format", "json", "--yes", *arguments]
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as notes:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=notes)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0), notes.seek(0)
        assert not status, notes.read().decode()[-3000:]
        return json.load(output), usage.ru_maxrss / 1024


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option("--sizes", default="1000,10000", show_default=True, help="Numbers of turns at which to measure memory.")
def main(path: Path, sizes: str) -> None:
    """Exits with 1 if a difference is missed or invented."""
    chats = [it["messages"] for it in json.loads(lzma.decompress(path.read_bytes()))]
    recording = Recording(chats)
    profile = {"system": chats[0][0]["content"] + "#{{ claims.place }}", "claims": ["place"], "tools": ["hand_over"]}
    settings = {"profile": profile | {"max_steps": 30}, "limits": {"turns_per_minute": 0, "tokens_per_day": 0}}
    with ExitStack() as cleanup:
        model, folder = cleanup.enter_context(ScriptedModel()), cleanup.enter_context(tempfile.TemporaryDirectory())
        scripted = {"base_url": model.url, "name": "scripted", "tokenizer": "estimate", "context_tokens": 128_000}
        stack = Stack(
            {"data_dir": folder, "secret": SECRET, "log_level": "error", "models": {"default": scripted}}, cleanup
        )
        logs.configure("error")
        model.default = recording
        sessions = record(stack, recording, settings)
        same = replay(stack, settings)[0]["summary"]
        print(f"Unchanged: {same['changed']} of {same['replayed']} turns differ, in {len(sessions)} conversations.")

        chance = random.Random(1)
        for place in chance.sample(sorted(recording.turns), 100):
            has_calls = len(recording.turns[place]) > 2
            recording.planted[place] = chance.choice([it for it in PLANTED if has_calls or it != "arguments"])
        found = {(sessions[it["session_id"]], it["turn"]): it["changes"] for it in replay(stack, settings)[0]["items"]}
        hits = sum(kind in found[place] for place, kind in recording.planted.items())
        invented = sum(bool(changes) for place, changes in found.items() if place not in recording.planted)
        print(f"Planted: {hits} of {len(recording.planted)} found, and {invented} other turns differ.")

        model.default, model.requests, stored = says("Fine."), deque(maxlen=1), 0
        user, exchanges = stack.start(**settings).signed_in("bulk", "developer"), cycle(recording.turns.values())
        for size in map(int, filter(None, sizes.split(","))):
            for _ in range((size - stored) // 10):
                user.session().add(*((it[0]["content"], it[-1]["content"]) for it in islice(exchanges, 10)))
            output, peak = replay(stack, settings, "--user", "bulk")
            stored = size
            print(f"{output['summary']['replayed']} turns: {peak:.0f} MB at the peak.")
    sys.exit(bool(same["changed"] or invented or hits < len(recording.planted)))


if __name__ == "__main__":
    main()
