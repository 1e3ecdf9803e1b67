"""A scripted model for your own tests. Its docstrings become part of docs/reference/python.md."""

import json
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from chatsvc.extension.core import ChatSvc
from chatsvc.prompts.summary import SUMMARY_INSTRUCTIONS, TITLE_INSTRUCTIONS

__all__ = ["Call", "Failure", "ScriptedModel", "scripted"]

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Call:
    """An answer that calls a tool, after saying `text`."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    text: str = ""


@dataclass(frozen=True)
class Failure:
    """An answer that is an HTTP error."""

    status: int = 500


Answer = str | Call | Failure


class ScriptedModel:
    """An OpenAI-compatible server on this machine's loopback address, for the length of a `with` block.

    It gives the scripted answers in order. After those, `respond` makes one from the prompt's messages, or else the
    request fails. `requests` has the body of each. Summaries and titles get fixed answers, and are not among them.
    """

    def __init__(self, respond: Callable[[Messages], Answer] | None = None) -> None:
        self.requests: list[dict[str, Any]] = []
        self._script = deque[Answer]()
        self._respond = respond or (lambda _: Failure(501))
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _handler(self._answer))

    @property
    def settings(self) -> dict[str, Any]:
        """A `[models.NAME]` table for this model, which also undoes what another source has set for a real one."""
        url = f"http://127.0.0.1:{self._server.server_port}/v1"
        own = {"base_url": url, "name": "scripted", "tokenizer": "estimate", "api": "chat", "retries": 0}
        return own | dict.fromkeys(("api_key", "template", "proxy"))

    def script(self, *answers: Answer) -> None:
        """Add answers for the next requests: each a text, a `Call` or a `Failure`."""
        self._script.extend(answers)

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request: dict[str, Any]) -> Answer:
        opening = str(request["messages"][0]["content"])
        if opening.startswith((SUMMARY_INSTRUCTIONS, TITLE_INSTRUCTIONS)):
            return "A scripted conversation"
        self.requests.append(request)
        return self._script.popleft() if self._script else self._respond(request["messages"])


@contextmanager
def scripted(chat: ChatSvc, respond: Callable[[Messages], Answer] | None = None) -> Iterator[ScriptedModel]:
    """Within the block, `chat` has an empty database, a `ScriptedModel` for every model, and no webhooks or embeddings.

    Its tools and hooks are the real ones, those at URLs too.
    """
    before = chat.overrides
    with ScriptedModel(respond) as model, tempfile.TemporaryDirectory() as folder:
        try:
            chat.configure({"models": {"default": model.settings}})
            settings = chat.load_settings()
            chat.configure(
                {
                    "data_dir": folder,
                    "database_url": None,
                    "redis_url": None,
                    "webhooks": [],
                    "models": dict.fromkeys(settings.models, model.settings),
                    "profiles": {name: {"embedding_model": None} for name in settings.own_profiles},
                }
            )
            yield model
        finally:
            chat.close()
            chat.overrides = before


def _handler(answer_to: Callable[[dict[str, Any]], Answer]) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if "messages" not in body:  # the service is asking for the model's window
                self.send_error(404)
                return
            answer = answer_to(body)
            with suppress(ConnectionError):  # the turn may have been cancelled
                self.send_response(answer.status if isinstance(answer, Failure) else 200)
                self.send_header("Content-Type", "text/event-stream")
                self.end_headers()
                for choice in () if isinstance(answer, Failure) else _choices(answer):
                    self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    return Handler


def _choices(answer: str | Call) -> Sequence[dict[str, Any]]:
    """The answer as the chunks of a chat completion, word by word."""
    first, *rest = (answer if isinstance(answer, str) else answer.text).split(" ")
    deltas: list[dict[str, Any]] = [{"content": text} for text in (first, *(f" {word}" for word in rest))]
    if isinstance(answer, Call):
        function = {"name": answer.name, "arguments": json.dumps(dict(answer.arguments))}
        deltas.append({"tool_calls": [{"index": 0, "id": "call_0", "type": "function", "function": function}]})
    ending: dict[str, Any] = {"delta": {}, "finish_reason": "tool_calls" if isinstance(answer, Call) else "stop"}
    return [*({"delta": delta} for delta in deltas), ending]
