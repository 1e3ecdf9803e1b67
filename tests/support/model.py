"""A model server on loopback that records what it is sent and does as it is told."""

import json
import select
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"


def data(document):
    return f"data: {json.dumps(document)}\n\n".encode()


class Wire(BaseHTTPRequestHandler):
    """One request. A behaviour is a function that takes it and answers."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith(("completions", "responses", "messages")):
            return self.do_GET()
        if self.server.summaries_apart and self.asks_for_summary:
            self.server.summary_requests.append(self.body)
            return says("Notes.")(self)
        self.server.requests.append(self.body)
        self.server.headers = self.headers
        behaviour = self.server.scripted.popleft() if self.server.scripted else self.server.default
        return behaviour(self)

    def do_GET(self):
        document = self.server.documents.get(self.path)
        answer = document(self.body) if callable(document) else document
        self.answer(*answer if isinstance(answer, tuple) else (200 if document else 404, answer))

    def answer(self, status, document, headers=None):
        content = json.dumps(document).encode()
        self._head(status, {"Content-Type": "application/json", "Content-Length": len(content)} | (headers or {}))
        self.wfile.write(content)

    def begin(self):
        self._head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})

    def write(self, content):
        """Empty content ends the response."""
        self.wfile.write(b"%x\r\n%s\r\n" % (len(content), content))

    def piece(self, text, finish=None):
        choice = {"delta": {"content": text}} if "messages" in self.body else {"text": text}
        self.write(data({"choices": [choice | {"finish_reason": finish}]}))

    def end(self, reason="stop", usage=None):
        self.piece("", reason)
        self.write((data({"choices": [], "usage": usage}) if usage else b"") + DONE)
        self.write(b"")

    def hung_up(self, seconds):
        return select.select([self.connection], [], [], seconds)[0] and not self.connection.recv(1, socket.MSG_PEEK)

    @property
    def last_message(self):
        if "prompt" in self.body:
            return self.body["prompt"]
        content = (self.body.get("messages") or self.body["input"])[-1].get("content") or ""
        return content if isinstance(content, str) else content[-1].get("text", "")

    @property
    def asks_for_summary(self):
        return "Answer with the paragraph alone." in self.last_message

    def handle(self):
        with suppress(ConnectionError, json.JSONDecodeError):  # its client may be killed in mid-request
            super().handle()

    def log_message(self, *_):
        pass

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


def says(*pieces, finish="stop", usage=None, gap=0):
    def behave(wire):
        wire.begin()
        for piece in pieces:
            wire.piece(piece)
            time.sleep(gap)
        wire.end(finish, usage)

    return behave


def deltas(*changes, finish="stop", usage=None):
    """Streams these deltas as they are."""

    def behave(wire):
        wire.begin()
        for delta in changes:
            wire.write(data({"choices": [{"delta": delta}]}))
        wire.end(finish, usage)

    return behave


def call_delta(name=None, arguments=None, **fields):
    function = {key: value for key, value in [("name", name), ("arguments", arguments)] if value is not None}
    return {"tool_calls": [{"function": function, **fields}]}


def calls(*wanted, text=None, **options):
    """Calls tools, each given as its name and its arguments. Arguments that are text are sent as they are."""
    pieces = [
        call_delta(name, arguments if isinstance(arguments, str) else json.dumps(arguments), index=n, id=f"call_{n}")
        for n, (name, arguments) in enumerate(wanted)
    ]
    return deltas(*[{"content": text}] * bool(text), *pieces, **{"finish": "tool_calls"} | options)


def thinks(reasoning, *others, **options):
    """Reasons in a field of its own, and then sends `others`: texts, or deltas as they are."""
    changes = [{"content": it} if isinstance(it, str) else it for it in others]
    return deltas({"reasoning_content": reasoning}, *changes, **options)


def refuses(status, document=None, **headers):
    return lambda wire: wire.answer(status, document or {}, {k.replace("_", "-"): v for k, v in headers.items()})


def writes(*contents):
    """Sends these bytes as they are, and ends the response cleanly."""

    def behave(wire):
        wire.begin()
        for content in (*contents, b""):
            wire.write(content)

    return behave


class Held:
    """Says `before`, waits to be released, then says `after`. With nothing before, not even headers are sent."""

    def __init__(self, before=("Once ", "upon"), after=(" a ", "time.")):
        self.before, self.after = before, after
        self.reached, self.abandoned, self._released = threading.Event(), threading.Event(), threading.Event()

    def __call__(self, wire):
        if self.before:
            wire.begin()
        for piece in self.before:
            wire.piece(piece)
        self.reached.set()
        while not self._released.is_set():
            if wire.hung_up(0.01):
                wire.close_connection = True
                return self.abandoned.set()
        if not self.before:
            wire.begin()
        for piece in self.after:
            wire.piece(piece)
        return wire.end()

    def release(self):
        self._released.set()


class ScriptedModel(ThreadingHTTPServer):
    """Unless told otherwise, it answers `re: ` and the last line that it was sent.

    Summaries are requested in the background, at moments that a test cannot know. With `summaries_apart`, they get a
    fixed answer and go in `summary_requests`, so that they neither use up the script nor become the `last` request.
    """

    request_queue_size = 256

    def __init__(self, summaries_apart=False):
        super().__init__(("127.0.0.1", 0), Wire)
        self.summaries_apart, self.summary_requests = summaries_apart, []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.scripted = [], deque()
        self.documents = {"/v1/models": {"data": [{"id": "scripted"}]}}
        self.default = lambda wire: says("re: ", wire.last_message.rstrip().rpartition("\n")[2][:40])(wire)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def script(self, *behaviours):
        """For the next requests, in order. Returns the first."""
        self.scripted.extend(behaviours)
        return behaviours[0]

    @property
    def last(self):
        return self.requests[-1]

    @property
    def said(self):
        """The texts of the last prompt, after its system message."""
        return [message["content"] for message in self.last["messages"] if message["role"] != "system"]

    def tell_window(self, tokens):
        """As vLLM does."""
        self.documents["/v1/models"] = {"data": [{"id": "scripted", "max_model_len": tokens}]}
