"""Interprets the errors of model servers, with the help of the patterns in the `[servers]` settings."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from chatsvc.domain.errors import ModelError
from chatsvc.domain.text import repair_text
from chatsvc.http_client import retry_after_seconds
from chatsvc.models.backend import CompletionRequest, ImagesRefused, PromptRefused, PromptTooLong, RequestRefused
from chatsvc.settings.servers import Adaptation, ServerSettings

MAX_ERROR_CHARS = 8000
_ADVICE = {401: " Check api_key.", 403: " Check api_key.", 404: " Check base_url and the model's name."}
_REFUSING_STATUSES = (400, 413, 422)
# A server may object only to one caller's value for these, which must not cost all the others theirs.
_CHOSEN_BY_CALLERS = ("temperature", "top_p", "stop", "stop_sequences", "response_format")


class RetryableModelError(ModelError):
    """A failure that may be gone at the next attempt."""

    is_transient = True
    wait_seconds: float | None = None  # how long the server asked us to wait
    is_throttle = False  # it is a limit per minute, so a quick retry would be no use


@dataclass(frozen=True)
class ErrorResponse:
    """An error from a model server. Its status is 200 if it came inside a stream."""

    status: int
    body: str
    codes: tuple[str, ...]
    param: str
    message: str

    @classmethod
    def parse(cls, status: int, body: str) -> "ErrorResponse":
        """Read an error from any body, JSON or not."""
        try:
            document = json.loads(body)
        except (ValueError, RecursionError):
            document = None
        if isinstance(document, list) and document:
            document = document[0]  # Gemini puts its error in a list
        fields: dict[str, Any] = document if isinstance(document, dict) else {}
        if isinstance(fields.get("error"), dict):
            fields = fields["error"]
        codes = (str(fields.get(key) or "") for key in ("code", "type"))
        return cls(
            status,
            # Written again, so that patterns see characters and not their escapes.
            (json.dumps(document, ensure_ascii=False) if fields else body)[:MAX_ERROR_CHARS],
            tuple(code for code in codes if re.fullmatch(r"\w{1,48}", code, re.ASCII) and code != str(status)),
            str(fields.get("param") or ""),
            str(fields.get("message") or fields.get("error") or body)[:2000],
        )

    def adaptations(self, known: ServerSettings, parameters: Iterable[str]) -> Iterator[Adaptation]:
        """Changes that might get the request accepted, likeliest first. `parameters` are those that may be left out."""
        if self.status not in (400, 422) or self._matches(known.overflow):
            return
        yield from (it for it in known.adaptations.values() if it.pattern.search(self.body))
        if self._matches(known.unsupported_parameter):
            text = f"{self.param} {self.message}"
            named = [(found.start(), name) for name in parameters if (found := re.search(rf"\b{name}\b", text))]
            for _, name in sorted(named)[:1]:
                yield Adaptation(pattern=re.compile(""), omit=name, once=name in _CHOSEN_BY_CALLERS)

    def unsupported_parameter(self, known: ServerSettings, request: CompletionRequest) -> ModelError | None:
        """The exception to raise if the server refuses a parameter that the caller gave, which may not be left out."""
        sampling = request.sampling
        given = [*sampling.parameters, *["tool_choice"] * bool(sampling.must_call)]
        given += ["parallel_tool_calls"] * (sampling.parallel_tool_calls is not None)
        given += ["effort"] * ("reasoning_effort" in sampling.parameters)
        text = f"{self.param} {self.message}".replace(".", "_")
        named = next((name for name in given if name in text), None)
        if not named or self.status not in (400, 422) or self._matches(known.overflow):
            return None
        error = RequestRefused(f"{named}: the model's server refuses this parameter, or its value.")
        error.detail = self.message
        return error

    def unsupported_input(self, known: ServerSettings, request: CompletionRequest) -> ModelError | None:
        """The exception to raise if the server says that its model cannot take the request's tools or images."""
        error: ModelError
        if request.tools and self.param == "reasoning_effort":
            error = RequestRefused('This model calls tools only through the Responses API. Set its api = "responses".')
        elif request.tools and self._matches(known.no_tools):
            error = RequestRefused(
                "The model, or its server's set-up, does not support tools. `chatsvc doctor` shows the server's reason."
            )
        elif any(message.images for message in request.messages) and self._matches(known.no_images):
            error = ImagesRefused("The model cannot read images. Set its images = false, or use another model.")
        else:
            return None
        error.detail = self.message
        return error

    def to_error(self, known: ServerSettings, retry_after: str | None = None) -> ModelError:
        """The exception to raise. The server's own words go only in its `detail`."""
        codes = f" ({', '.join(self.codes)})" if self.codes else ""
        what = "reported an error in its stream" if self.status == 200 else f"answered {self.status}"
        message = f"The model server {what}{codes}.{_ADVICE.get(self.status, '')}"
        is_throttle = self.status in (200, 429) and self._matches(known.throttled)
        may_pass = self.status in (200, 408, 429) or self.status >= 500
        error: ModelError
        if self.status != 429 and self._matches(known.overflow):
            error = PromptTooLong("The model server refused the prompt as too long. Lower context_tokens.")
            error.window = self._size(known.real_window)
        elif is_throttle or (may_pass and not self._matches(known.permanent)):
            error = RetryableModelError(message)
            error.is_throttle = is_throttle
            error.wait_seconds = retry_after_seconds(retry_after) or self._delay_in_body(known)
        elif self.status in _REFUSING_STATUSES:
            error = PromptRefused(f'{message} `chatsvc doctor`, or log_level = "debug", shows its reason.')
        else:
            error = ModelError(message)
        error.detail = self.message
        return error

    def max_reply(self, known: ServerSettings) -> int | None:
        """The largest cap on a reply that the server takes, if it has refused ours and says so."""
        return self._size(known.max_reply) if self.status in (400, 422) else None

    def _size(self, patterns: Mapping[str, re.Pattern[str]]) -> int | None:
        sizes = (found[1] or "" for pattern in patterns.values() if (found := pattern.search(self.body)))
        return next((int(size) for size in sizes if re.fullmatch("[0-9]{1,9}", size)), None)

    def _matches(self, patterns: Mapping[str, re.Pattern[str]]) -> bool:
        return any(pattern.search(self.body) for pattern in patterns.values())

    def _delay_in_body(self, known: ServerSettings) -> float | None:
        delays = (pattern.search(self.body) for pattern in known.retry_delay.values())
        return next((retry_after_seconds(found[1]) for found in delays if found), None)


def without_words_of(private: Iterable[str], text: str) -> str:
    """Mask each word of `text` that occurs in the `private` texts or looks like a key, so that it can be logged."""
    secret = " ".join(private).casefold()

    def mask(word: re.Match[str]) -> str:
        is_small_word = len(word[0]) <= 3 and word[0].isascii() and word[0].isalpha()
        return "*" if word[0].casefold() in secret and not is_small_word else word[0]

    text = re.sub(r"\\u[0-9a-fA-F]{4}|\\[a-z]|\b[a-z]{2,4}[-_][\w*.-]{16,}", " ", repair_text(text))
    return re.sub(r"[A-Za-z0-9]+|[^\x00-\x7f]", mask, text)
