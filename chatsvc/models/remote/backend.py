"""The back end for model servers, whether they offer one of OpenAI's APIs or Anthropic's."""

import logging
import random
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from typing import Any

from chatsvc.concurrency import Cancellation
from chatsvc.domain.errors import ModelError
from chatsvc.http_client import NetworkError
from chatsvc.logs import log
from chatsvc.models.backend import Commentary, CompletionRequest, Finish, ModelOutput, Reasoning, Refusal
from chatsvc.models.limits import ModelLimits
from chatsvc.models.remote import chat_api, messages_api, responses_api
from chatsvc.models.remote.adapting import adapted
from chatsvc.models.remote.answers import with_text_joined
from chatsvc.models.remote.caching import CacheHints, CacheStyle
from chatsvc.models.remote.errors import ErrorResponse, RetryableModelError, without_words_of
from chatsvc.models.remote.server import MAX_DOCUMENT_BYTES, ModelServer
from chatsvc.settings import ModelSettings
from chatsvc.settings.servers import Adaptation, ServerSettings

FIRST_BACKOFF_SECONDS = 0.2
FIRST_THROTTLED_BACKOFF_SECONDS = 5
MAX_WAIT_SECONDS = 60
MAX_REFUSED_VALUES = 32
_REPLY_CAP_NAMES = ("max_tokens", "max_completion_tokens")
_OPTIONAL_PARAMETERS = (
    *_REPLY_CAP_NAMES,
    "temperature",
    "top_p",
    "stop",
    "stop_sequences",
    "stream_options",
    "response_format",
    "tool_choice",
    "include",
)
_ROUTES = {"chat": "/chat/completions", "responses": "/responses", "anthropic": "/messages"}
_READERS = {"chat": chat_api.read_answer, "responses": responses_api.read_answer, "anthropic": messages_api.read_answer}


class RemoteBackend:
    """Streams completions from a server. It retries temporary failures, and adapts its requests to what is refused."""

    def __init__(self, settings: ModelSettings, known: ServerSettings, limits: ModelLimits, cache: CacheStyle) -> None:
        self._settings = settings
        self._known = known
        self._server = ModelServer(settings)
        self._limits = limits
        self._cache = cache
        self._uses_phases = False
        self._adaptations: list[Adaptation] = []
        self._refused_values: list[tuple[str, object]] = []  # each with its parameter, the newest last

    def stream(self, request: CompletionRequest, cancellation: Cancellation) -> Generator[ModelOutput, None, None]:
        """See `Backend.stream`. A request is retried only while it has produced no text."""
        for attempt in range(self._settings.retries + 1):
            has_text = has_reasoning = False
            try:
                with closing(self._attempt(request, cancellation)) as pieces:
                    for piece in pieces:
                        has_text = has_text or (isinstance(piece, str | Refusal | Commentary) and bool(piece))
                        has_reasoning = has_reasoning or isinstance(piece, Reasoning)
                        self._uses_phases = self._uses_phases or (isinstance(piece, Finish) and piece.has_phases)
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
        route = _ROUTES[self._settings.api] if request.text is None else "/completions"
        adaptations = list(self._adaptations)
        refused_values: list[tuple[str, object]] = []
        while True:
            body = self._body(request, adaptations)
            cancellation.confirm()
            with self._server.request(self._server.base_path + route, body, cancellation) as response:
                if response.status == 200:
                    self._remember(adaptations, refused_values)
                    yield from with_text_joined(_READERS[self._settings.api](response, self._known))
                    return
                refusal = ErrorResponse.parse(response.status, "")
                with suppress(NetworkError):  # if the body breaks off, the status still says what is wrong
                    refusal = ErrorResponse.parse(response.status, response.text(MAX_DOCUMENT_BYTES))
            if (most := refusal.max_reply(self._known)) and most < self._cap(request):
                self._limits.note_max_reply(most)
                continue
            if error := refusal.unsupported_parameter(self._known, request):
                raise error
            candidates = refusal.adaptations(self._known, [name for name in _OPTIONAL_PARAMETERS if name in body])
            useful = (
                it for it in candidates if it not in adaptations and self._body(request, [*adaptations, it]) != body
            )
            if not (adaptation := next(useful, None)):
                unsupported = refusal.unsupported_input(self._known, request)
                raise unsupported or refusal.to_error(self._known, response.headers.get("retry-after"))
            added = adaptation.set | adaptation.set_on_calls | adaptation.set_on_replies | adaptation.set_on_each_call
            log.warning("model_refused_parameter", parameter=adaptation.omit or ", ".join(added))
            adaptations.append(adaptation)
            if adaptation.once and adaptation.omit in body:
                refused_values.append((adaptation.omit, body[adaptation.omit]))

    def _remember(self, adaptations: Sequence[Adaptation], refused_values: Sequence[tuple[str, object]]) -> None:
        """Keep what has got a request accepted.

        An error may quote a caller's text, and so match any pattern. Then it teaches nothing about other requests.
        """
        self._refused_values = [*self._refused_values, *refused_values][-MAX_REFUSED_VALUES:]
        if all(isinstance(value, int | float) for _, value in refused_values):
            self._adaptations += [it for it in adaptations if not (it.once or it in self._adaptations)]

    def _body(self, request: CompletionRequest, adaptations: Sequence[Adaptation]) -> dict[str, Any]:
        settings = self._settings
        is_uncached = "cache_hints" in (*settings.omit, *(it.omit for it in adaptations))
        cache = CacheHints.of(request, "none" if is_uncached else self._cache)
        match settings.api:
            case "chat":
                own, cap_names = chat_api.request_body(request, cache), [settings.reply_cap, *_REPLY_CAP_NAMES]
            case "responses":
                own = responses_api.request_body(request, cache, with_phases=self._uses_phases)
                cap_names = ["max_output_tokens"]
            case "anthropic":
                own, cap_names = messages_api.request_body(request, cache), ["max_tokens"]
        body = {"model": settings.name, "stream": True, **own}
        applying = [it for it in adaptations if not it.when_sent or body.get(it.when_sent) is not None]
        omitted = {*settings.omit, *(it.omit for it in applying)}
        for name in [name for name in cap_names if name not in omitted][:1]:
            body[name] = self._cap(request)
        body = {name: value for name, value in body.items() if value is not None and name not in omitted}
        accepted = (field for field in adapted(body, applying).items() if field not in self._refused_values)
        return dict(accepted) | settings.extra_body

    def _cap(self, request: CompletionRequest) -> int:
        return min(request.sampling.max_tokens, self._limits.max_reply or request.sampling.max_tokens)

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
