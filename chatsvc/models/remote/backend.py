"""The back end for OpenAI-compatible servers, whichever of OpenAI's APIs they offer."""

import logging
import random
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from typing import Any

from chatsvc.concurrency import Cancellation
from chatsvc.domain.errors import ModelError
from chatsvc.http_client import NetworkError
from chatsvc.logs import log
from chatsvc.models.backend import CompletionRequest, ModelOutput, Reasoning, Refusal
from chatsvc.models.remote import chat_api, responses_api
from chatsvc.models.remote.answers import with_text_joined
from chatsvc.models.remote.errors import ErrorResponse, RetryableModelError, without_words_of
from chatsvc.models.remote.server import MAX_DOCUMENT_BYTES, ModelServer
from chatsvc.settings import ModelSettings
from chatsvc.settings.servers import Adaptation, ServerSettings

FIRST_BACKOFF_SECONDS = 0.2
FIRST_THROTTLED_BACKOFF_SECONDS = 5
MAX_WAIT_SECONDS = 60
_REPLY_CAP_NAMES = ("max_tokens", "max_completion_tokens")
_OPTIONAL_PARAMETERS: tuple[str, ...] = (
    *_REPLY_CAP_NAMES,
    "temperature",
    "top_p",
    "stop",
    "stream_options",
    "response_format",
)
_OPTIONAL_PARAMETERS += ("tool_choice", "include")


class RemoteBackend:
    """Streams completions from a server. It retries temporary failures, and adapts its requests to what is refused."""

    def __init__(self, settings: ModelSettings, known: ServerSettings) -> None:
        self._settings = settings
        self._known = known
        self._server = ModelServer(settings)
        self._is_responses = settings.api == "responses"
        self._adaptations: list[Adaptation] = []

    def stream(self, request: CompletionRequest, cancellation: Cancellation) -> Generator[ModelOutput, None, None]:
        """See `Backend.stream`. A request is retried only while it has produced no text."""
        for attempt in range(self._settings.retries + 1):
            has_text = has_reasoning = False
            try:
                with closing(self._attempt(request, cancellation)) as pieces:
                    for piece in pieces:
                        has_text = has_text or (isinstance(piece, str | Refusal) and bool(piece))
                        has_reasoning = has_reasoning or isinstance(piece, Reasoning)
                        yield piece
                return
            except ModelError as error:
                self._hide_key_and_log(error, request)
                if has_text or attempt == self._settings.retries or not isinstance(error, RetryableModelError):
                    raise
                if (wait := _wait_seconds(error, attempt)) > min(MAX_WAIT_SECONDS, cancellation.remaining_seconds):
                    raise
                log.warning("model_retry", cause=error.message, wait_seconds=round(wait, 2))
                if has_reasoning:
                    yield Reasoning("\n\n")  # the next attempt's reasoning follows this one's
                cancellation.sleep(wait)

    def close(self) -> None:
        """Close the connections to the server."""
        self._server.close()

    def _attempt(self, request: CompletionRequest, cancellation: Cancellation) -> Generator[ModelOutput, None, None]:
        route = "/responses" if self._is_responses else "/chat/completions" if request.text is None else "/completions"
        read_answer = responses_api.read_answer if self._is_responses else chat_api.read_answer
        adaptations = list(self._adaptations)
        while True:
            body = self._body(request, adaptations)
            cancellation.confirm()
            with self._server.request(self._server.base_path + route, body, cancellation) as response:
                if response.status == 200:
                    # An adaptation is remembered only once it has worked.
                    self._adaptations += [it for it in adaptations if it not in self._adaptations]
                    yield from with_text_joined(read_answer(response, self._known))
                    return
                refusal = ErrorResponse.parse(response.status, "")
                with suppress(NetworkError):  # if the body breaks off, the status still says what is wrong
                    refusal = ErrorResponse.parse(response.status, response.text(MAX_DOCUMENT_BYTES))
            if error := refusal.unsupported_parameter(self._known, request):
                raise error
            candidates = refusal.adaptations(self._known, [name for name in _OPTIONAL_PARAMETERS if name in body])
            useful = (
                it for it in candidates if it not in adaptations and self._body(request, [*adaptations, it]) != body
            )
            if not (adaptation := next(useful, None)):
                unsupported = refusal.unsupported_input(self._known, request)
                raise unsupported or refusal.to_error(self._known, response.headers.get("retry-after"))
            log.warning(
                "model_refused_parameter",
                parameter=adaptation.omit or ", ".join(adaptation.set | adaptation.set_on_calls),
            )
            adaptations.append(adaptation)

    def _body(self, request: CompletionRequest, adaptations: Sequence[Adaptation]) -> dict[str, Any]:
        sampling = request.sampling
        body: dict[str, Any] = {
            "model": self._settings.name,
            "stream": True,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tool_choice": self._tool_choice(request) if request.tools else None,
            "parallel_tool_calls": sampling.parallel_tool_calls if request.tools else None,
            **(responses_api.request_body(request) if self._is_responses else chat_api.request_body(request)),
        }
        applying = [it for it in adaptations if not it.when_sent or body.get(it.when_sent) is not None]
        omitted = {*self._settings.omit, *(it.omit for it in applying)}
        cap_names = ["max_output_tokens"] if self._is_responses else [self._settings.reply_cap, *_REPLY_CAP_NAMES]
        for name in [name for name in cap_names if name not in omitted][:1]:
            body[name] = sampling.max_tokens
        body = {name: value for name, value in body.items() if value is not None and name not in omitted}
        for path, value in (entry for it in applying for entry in it.set.items()):
            body = _with_value(body, path.split("."), value)
        for values in (it.set_on_calls for it in applying if it.set_on_calls and "messages" in body):
            body["messages"] = [values | it if "tool_calls" in it else it for it in body["messages"]]
        return body | self._settings.extra_body

    def _tool_choice(self, request: CompletionRequest) -> object:
        if request.must_answer:
            return "none"
        if not isinstance(name := request.sampling.must_call, str):
            return "required" if name else None
        return {"type": "function", **({"name": name} if self._is_responses else {"function": {"name": name}})}

    def _hide_key_and_log(self, error: ModelError, request: CompletionRequest) -> None:
        secrets = [self._settings.api_key, *self._settings.headers.values()]
        keys = [secret.get_secret_value() for secret in secrets if secret]
        for key in keys:
            error.detail = error.detail.replace(key, "*")
        if error.detail and log.is_enabled_for(logging.DEBUG):
            private = [*keys, self._settings.base_url or "", *(message.content for message in request.messages)]
            log.debug("model_server_error", cause=error.message, reason=without_words_of(private, error.detail))


def _wait_seconds(error: RetryableModelError, attempt: int) -> float:
    backoff = FIRST_THROTTLED_BACKOFF_SECONDS * 3**attempt if error.is_throttle else FIRST_BACKOFF_SECONDS * 2**attempt
    return error.wait_seconds or float(backoff * random.uniform(0.75, 1.25))


def _with_value(document: dict[str, Any], path: Sequence[str], value: object) -> dict[str, Any]:
    """A copy of `document` with `value` at `path`. It is unchanged if the objects on the way there do not exist."""
    name, *rest = path
    if not rest:
        return document | {name: value}
    inner = document.get(name)
    return document | {name: _with_value(inner, rest, value)} if isinstance(inner, dict) else document
