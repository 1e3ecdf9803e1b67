"""The back end for OpenAI-compatible servers: messages go to `/chat/completions`, and text to `/completions`."""

import random
from collections.abc import Generator
from contextlib import closing
from typing import Any

from chatsvc.concurrency import Cancellation
from chatsvc.logs import log
from chatsvc.models.backend import CompletionRequest, Finish
from chatsvc.models.remote.errors import ErrorResponse, RetryableModelError
from chatsvc.models.remote.server import MAX_DOCUMENT_BYTES, ModelServer
from chatsvc.models.remote.stream import read_completion
from chatsvc.settings import ModelSettings

FIRST_BACKOFF_SECONDS = 0.2
MAX_WAIT_SECONDS = 30
MAX_STOP_STRINGS = 4  # OpenAI takes no more. chatsvc enforces all of them itself anyway.
_REPLY_CAP_NAMES = ("max_tokens", "max_completion_tokens")
_OPTIONAL_PARAMETERS = (*_REPLY_CAP_NAMES, "temperature", "top_p", "stop", "stream_options", "response_format")


class RemoteBackend:
    """Streams completions from a server. It retries temporary failures, and leaves out parameters that are refused."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._server = ModelServer(settings)
        self._omitted = set(settings.omit)

    def stream(self, request: CompletionRequest, cancellation: Cancellation) -> Generator[str | Finish, None, None]:
        """See `Backend.stream`. A request is retried only while it has produced no text."""
        for attempt in range(self._settings.retries + 1):
            has_text = False
            try:
                with closing(self._attempt(request, cancellation)) as pieces:
                    for piece in pieces:
                        has_text = has_text or bool(piece)
                        yield piece
                return
            except RetryableModelError as error:
                wait = error.wait_seconds or FIRST_BACKOFF_SECONDS * 2**attempt * random.uniform(0.75, 1.25)
                too_long = wait > min(MAX_WAIT_SECONDS, cancellation.remaining_seconds)
                if has_text or attempt == self._settings.retries or too_long:
                    raise
                log.warning("model_retry", cause=error.message, wait_seconds=round(wait, 2))
                cancellation.sleep(wait)

    def close(self) -> None:
        """Close the connections to the server."""
        self._server.close()

    def _attempt(self, request: CompletionRequest, cancellation: Cancellation) -> Generator[str | Finish, None, None]:
        path = self._server.base_path + ("/chat/completions" if request.text is None else "/completions")
        omitted = set(self._omitted)
        while True:
            body = self._body(request, omitted)
            with self._server.request(path, body, cancellation) as response:
                if response.status == 200:
                    self._omitted |= omitted
                    yield from read_completion(response)
                    return
                refusal = ErrorResponse.parse(response.status, response.text(MAX_DOCUMENT_BYTES))
            name = refusal.refused_parameter(it for it in _OPTIONAL_PARAMETERS if it in body and it not in omitted)
            if not name:
                raise refusal.to_error(response.headers.get("retry-after"))
            log.warning("model_refused_parameter", parameter=name)
            omitted.add(name)

    def _body(self, request: CompletionRequest, omitted: set[str]) -> dict[str, Any]:
        cap_names = (self._settings.reply_cap, *_REPLY_CAP_NAMES)
        cap_name = next((name for name in cap_names if name not in omitted), _REPLY_CAP_NAMES[0])
        body: dict[str, Any] = {
            "model": self._settings.name,
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "stop": list(request.stop[:MAX_STOP_STRINGS]) or None,
            cap_name: request.sampling.max_tokens,
        }
        if request.text is not None:
            body["prompt"] = request.text
        else:
            body["messages"] = [{"role": m.role, "content": m.content} for m in request.messages]
            if request.sampling.schema:
                schema = {"name": "reply", "schema": request.sampling.schema}
                body["response_format"] = {"type": "json_schema", "json_schema": schema}
        kept = {name: value for name, value in body.items() if value is not None and name not in omitted}
        return kept | self._settings.extra_body
