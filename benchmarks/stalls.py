"""Sends each route its worst input while a reply streams on the same worker, and reports the stream's longest stall."""

import io
import json
import random
import resource
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import httpx
from PIL import Image

from benchmarks.rig import Line, rig, table
from benchmarks.text import WORDS, words
from tests.support.api import of_type
from tests.support.model import ScriptedModel, calls, data, says
from tests.support.uploads import image, pdf

MEMORY_CAP, SECONDS_CAP = 4 * 2**30, 120
GAP_SECONDS = 0.02
MEBIBYTE = 2**20
DICE = random.Random(1)
# 100,000 characters each, the longest that a message may be.
HARD_TEXTS = {
    "combining marks": "\u0f73" * 100_000,
    "ligatures": "\ufdfa" * 100_000,
    "Chinese": "".join(chr(DICE.randrange(0x4E00, 0x9FA5)) for _ in range(100_000)),
    "one identifier": "-".join(DICE.randbytes(2).hex() for _ in range(20_000)),
    "distinct words": " ".join(DICE.randbytes(2).hex() for _ in range(20_000)),
    "one letter": "a" * 100_000,
    "markers": "<|a|>" * 20_000,
}


def repeated(prefix, item, suffix, size=15 * MEBIBYTE):
    return (prefix + ",".join([item] * (size // (len(item) + 1))) + suffix).encode()


def long_turns(count):
    return [(words(4000, number)[:25_000], words(4000, -number)[:25_000]) for number in range(count)]


def file_cases(api):
    noise = Image.frombytes("RGB", (1800, 1800), DICE.randbytes(3 * 1800**2))
    noise.save(png := io.BytesIO(), "PNG")
    uploads = {
        "10 MB of noise": png.getvalue(),
        "49 megapixels": image("PNG", (7000, 7000)),
        "a PDF of 3,000 pages": pdf(*[words(50, page) for page in range(3000)]),
        "a million characters of words": words(250_000, 0)[:1_000_000].encode(),
        "a million Chinese characters": (HARD_TEXTS["Chinese"] * 10).encode(),
        "a million ligatures": (HARD_TEXTS["ligatures"] * 10).encode(),
    }
    ids = []

    def upload(content):
        answer = api.try_upload("file", content)
        ids.append(answer.json().get("id"))
        return [answer]

    for name, content in uploads.items():
        yield f"parts: upload {name}", partial(upload, content)
    chat = api.session()
    for name, attached in [("every file", [*filter(None, ids)]), ("the turn after", [])]:
        yield f"parts: {name}", lambda attached=attached: [chat.send(words(40, 1), attachments=attached)]
    yield "parts: that turn's prompt", lambda: [api.get(f"{chat.path}/turns/2/prompt")]
    yield "parts: export with files", lambda: [api.get("admin/export")]
    yield "parts: delete with files", lambda: [api.delete(chat.path)]


def tool_cases(api, model):
    fields = [{f"f{tool}_{n}": {} for n in range(297)} for tool in range(10)]
    tools = [{"name": f"t{n}", "parameters": {"properties": it}} for n, it in enumerate(fields)]
    chat = api.session(profile="tools")
    model.script(calls(*[("t0", {})] * 32), says("Done."))
    yield "parts: ten large schemas", lambda: [chat.send("Go", tools=tools)]

    def answer():
        waiting = of_type(chat.turn(1), "tool_call")
        return [chat.resume(1, results=[{"id": it["id"], "output": HARD_TEXTS["Chinese"][:80_000]} for it in waiting])]

    yield "parts: 32 long results", answer
    model.script(says("Done."))
    yield "parts: the turn after those", lambda: [chat.send("Go on")]
    model.scripted.clear()
    long = api.session().add(*[("q", "a")] * 20_000)
    long.say("An edit", replaces=1)
    yield "parts: select 20,000 turns", lambda: [long.select(1)]


def client_cases(api):
    def complete(turns):
        roles = ("user", "assistant")
        said = [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]
        messages = [*said, {"role": "user", "content": "Go on"}]
        return lambda: [api.post("/v1/chat/completions", model="default", messages=messages)]

    for name, turns in [("1,000 short", [(f"q{n}", "a") for n in range(1000)]), ("200 long", long_turns(200))]:
        yield f"clients: a new history of {name} turns", complete(turns)
        yield f"clients: the same {name} turns again", complete(turns)
    conversation = f"/v1/conversations/{api.session().add(*long_turns(300)).id}/items"
    first = api.get(conversation, order="asc", limit=1).json()["data"][0]["id"]
    yield "clients: delete the first of 600 items", lambda: [api.delete(f"{conversation}/{first}")]
    chats = [{"uuid": str(n), "chat_messages": [{"sender": "human", "text": words(4000, n)}]} for n in range(500)]
    yield "clients: import an array", lambda: [api.request("POST", "admin/import?user=a", json.dumps(chats).encode())]


def cases(api, flooding):
    """Yields each case's name and a function that returns its answers. What is done between the yields is set-up."""
    chat = api.session()

    def post(path, body):
        content = body if isinstance(body, bytes) else json.dumps(body, ensure_ascii=False).encode()
        return lambda: [api.request("POST", path, content)]

    def get(path, **query):
        return lambda: [api.get(path, **query)]

    def download(path, **query):
        def run():
            answer = api.request("GET", path, stream=True, **query)
            deque(answer.iter_raw(), maxlen=0)
            return [answer]

        return run

    lists = {
        "/v1/chat/completions": '{"model":"default","messages":[',
        "/v1/responses": '{"input":[',
        "/v1/conversations": '{"items":[',
        f"/v1/conversations/{chat.id}/items": '{"items":[',
        "ai-sdk/chat": f'{{"id":"{chat.id}","messages":[',
        f"{chat.path}/import": '{"turns":[',
        "markdown": '{"texts":[',
        "admin/import?user=a": '{"messages":[',
    }
    for path, prefix in lists.items():
        name = path.replace(chat.id, "ID")
        for item in ("1", "{}", '"\\""'):
            yield f"{name}: 15 MiB of {item}", post(path, repeated(prefix, item, "]}"))
        for item in ("1", '{"role":"user","content":"a"}'):
            yield f"{name}: 30,000 of {item[:7]}", post(path, repeated(prefix, item, "]}", 30_000 * (len(item) + 1)))
    for path in ("sessions", f"{chat.path}/turns", "/v1/chat/completions"):
        yield f"{path.replace(chat.id, 'ID')}: 99,000 unknown keys", post(path, {f"k{n}": 1 for n in range(99_000)})
    yield "sessions: metadata of 99,000 values", post("sessions", {"metadata": {"a": [1] * 99_000}})
    yield "turn: a message of 15 MiB", post(f"{chat.path}/turns", {"message": "中" * 5 * MEBIBYTE})
    for name, text in HARD_TEXTS.items():
        session = api.session().add((text, text), *[("q", "a")] * 10)
        yield f"turn and recall: {name}", post(f"{session.path}/turns", {"message": text})
        yield (
            f"import: 20 texts of {name}",
            post(f"{api.session().path}/import", {"turns": [{"message": text, "reply": text}] * 10}),
        )
    for unit in ("[", "*a **a ", "[a](", "|a", "- a\n", "`a``"):
        text = unit * (99_000 // len(unit))
        yield f"markdown: {unit!r}", post("markdown", {"texts": [f"{text}\n{text.replace('a', '-')}"]})
    for name, text in {
        "formula": "$$" + r"\sideset{_a}{_b}{" * 99 + "}" * 99 + "$$",
        "code": "```c\nint a" + "\n" * 19_000 + "!",
    }.items():
        yield f"markdown: a costly {name}", post("markdown", {"texts": [text]})
    yield "turn: the model sends 20 MB", post(f"{api.session(profile=flooding).path}/turns", {"message": "hi"})

    big = api.session().add(*long_turns(200))
    turns = [{"message": message, "reply": reply} for message, reply in long_turns(300)]
    yield "import: 300 turns, 13 MB", post(f"{big.path}/import", {"turns": turns})
    yield "list: 200 long turns", get(f"{big.path}/turns", limit=200)
    yield "list: 100 long items", get(f"/v1/conversations/{big.id}/items", limit=100)
    yield "list: 200 long turns for the AI SDK", get(f"ai-sdk/chat/{big.id}/messages", limit=200)
    yield "turn: after 500 long turns", post(f"{big.path}/turns", {"message": words(40, 0)})
    yield "fork: 500 long turns", post(f"{big.path}/fork", {})
    yield (
        "fork: ten at once",
        lambda: [
            it
            for answers in ThreadPoolExecutor(10).map(lambda _: post(f"{big.path}/fork", {})(), range(10))
            for it in answers
        ],
    )
    yield "export: CSV", download("admin/export", format="csv")
    yield "export: JSONL", download("admin/export")
    yield "delete: 500 long turns", lambda: [api.delete(big.path)]
    yield "erase: the user", lambda: [api.delete("admin/users/heavy")]

    messages = [
        [{"role": role, "content": words(150, f"{role}{n}")} for role in ("user", "assistant")] for n in range(5000)
    ]
    lines = "\n".join(json.dumps({"messages": it}) for it in messages).encode()
    yield "admin import: 5,000 sessions", post("admin/import?user=heavy", lines)
    yield "admin import: 15 MiB of blank lines", post("admin/import", b"\n" * 15 * MEBIBYTE)
    for name, query in [("28 common words", " ".join(WORDS[:28])), ("one common word", WORDS[0])]:
        yield f"own search: {name}", get("sessions", q=query)
        yield f"admin search: {name}", get("admin/turns", q=query)
    yield "statistics", get("admin/stats", by="user")
    yield "erase: 5,000 sessions", lambda: [api.delete("admin/users/heavy")]


class Bystander:
    """Another user's reply, which gets a piece every 20 ms for as long as a case runs."""

    def __init__(self, node, model):
        self._over, self.times, self._line = threading.Event(), [], Line(node.port, "bystander")
        session = self._line.post("/api/v1/sessions", {"profile": "bystander"})["id"]
        model.script(self._trickle)
        self._line.send(f"/api/v1/sessions/{session}/turns", {"message": "hi", "stream": True})
        self._line.read_until(b"event: delta", [])
        self._reader = ThreadPoolExecutor(1).submit(self._line.read_until, b"\r\n0\r\n", self.times)

    def _trickle(self, wire):
        wire.begin()
        while not self._over.wait(GAP_SECONDS):
            wire.piece("a")
        wire.end()

    def finish(self):
        """Returns the longest stall in milliseconds, and whether the reply was completed."""
        time.sleep(3 * GAP_SECONDS)
        self._over.set()
        with self._line:
            is_completed = b'"status":"completed"' in self._reader.result()
        return round(
            1000 * (max(later - earlier for earlier, later in pairwise(self.times)) - GAP_SECONDS)
        ), is_completed


def flood(wire):
    wire.begin()
    for _ in range(200):
        wire.write(data({"choices": [{"delta": {"content": "word " * 20}}]}) * 1000)
    wire.end()


def measure(stack, only):
    trickling, flooding = (stack.cleanup.enter_context(ScriptedModel()) for _ in range(2))
    flooding.default = flood
    wired = stack.base["models"]["default"]
    node = stack.node(
        model={"context_tokens": 1_000_000},  # as large as real windows get, so that the longest messages fit
        models={
            "bystander": wired | {"base_url": trickling.url},
            "flood": wired | {"base_url": flooding.url},
            "tools": wired | {"base_url": flooding.url, "context_tokens": 1_000_000},
        },
        profiles={"tools": {"model": "tools"}, "bystander": {"model": "bystander"}, "flood": {"model": "flood"}},
    )
    [worker] = node.workers()
    resource.prlimit(worker, resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    node.http.timeout = httpx.Timeout(SECONDS_CAP)
    api = node.api.signed_in("heavy", "admin")
    for name, run in chain(file_cases(api), tool_cases(api, flooding), client_cases(api), cases(api, "flood")):
        if any(part in name for part in only.split("|")):
            bystander, began = Bystander(node, trickling), time.perf_counter()
            statuses = " ".join(sorted({str(answer.status_code) for answer in run()}))
            yield name, statuses, time.perf_counter() - began, *bystander.finish(), peak_megabytes(worker)
    assert node.workers() == [worker], "the worker died"


def peak_megabytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) // 1000


def main(only=""):
    """With an argument, it runs only the cases whose names contain that. `a|b` stands for either."""
    for database in ("SQLite", "PostgreSQL"):
        with rig(postgresql=database == "PostgreSQL") as stack:
            table(
                database,
                ["request", "status", "seconds", "longest stall, ms", "stream completed", "peak so far, MB"],
                measure(stack, only),
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
