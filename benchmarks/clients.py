"""Imports a small and a large export, and then times a client that resends its history beside each."""

import json
import os
import subprocess
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.rig import Line, milliseconds, rig, table
from benchmarks.text import message, words
from tests.support.node import COMMAND, environment

SIZES, CHATS, TURNS = (1000, 10_000), 20, 10


def write_export(path, size):
    """A file in the layout of Claude's, in which every conversation begins alike."""
    with path.open("w") as file:
        for number in range(size):
            texts = ["hi", "Hello!", *(words(600, f"{number} {n}") for n in range(4))]
            messages = [{"sender": ("human", "assistant")[n % 2], "text": text} for n, text in enumerate(texts)]
            file.write(("," if number else "[") + json.dumps({"uuid": str(number), "chat_messages": messages}))
        file.write("]")


def imported(stack, size):
    """A node whose user has `size` conversations, and the import's figures."""
    url = stack.postgresql.new_database()
    stack.run("migrate", database_url=url)
    with TemporaryDirectory() as folder:
        write_export(path := Path(folder, "conversations.json"), size)
        command, began = [*COMMAND, "archive", "import", path, "--user", "alice"], time.perf_counter()
        process = subprocess.Popen(command, env=environment(stack.settings(database_url=url)))
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        figures = [path.stat().st_size / 1e6, time.perf_counter() - began, usage.ru_maxrss / 1000]
    stack.postgresql.query("VACUUM ANALYZE", url)
    return stack.node(database_url=url, workers=1), figures


def turn_times(node, chat):
    """The time of each turn of one chat, which begins as all the imported ones do."""
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Hello!"}]

    def say(text):
        messages.append({"role": "user", "content": text})
        answer = line.post("/v1/chat/completions", {"model": "default", "messages": messages})
        messages.append(answer["choices"][0]["message"])

    with Line(node.port) as line:
        return [milliseconds(say, message(chat * TURNS + number)) for number in range(TURNS)]


def main():
    with rig() as stack:
        nodes, figures = zip(*(imported(stack, size) for size in SIZES), strict=True)
        chats = [[turn_times(node, chat) for node in nodes] for chat in range(CHATS)]
        for column, times in zip(figures, zip(*chats, strict=True), strict=True):
            column += [median(it[0] for it in times), median(later for it in times for later in it[1:])]
        names = ["file, MB", "import, s", "import's peak memory, MB", "turn after the common start, ms", "later turns"]
        rows = [(name, small, large, large / small) for name, small, large in zip(names, *figures, strict=True)]
        table("Conversations of one user", ["", *SIZES, "ratio"], rows)


if __name__ == "__main__":
    main()
