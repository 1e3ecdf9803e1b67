"""Interprets the errors of model servers, which come in many formats."""

import json
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from chatsvc.domain.errors import ModelError
from chatsvc.models.backend import PromptTooLong

_OVERFLOW_CODES = {"context_length_exceeded", "exceed_context_size_error", "40303"}
_OVERFLOW = re.compile(
    r"maximum context length|maximum model length|(prompt|input) is too long"
    r"|exceeds? .{0,40}context (size|length|window)",
    re.IGNORECASE,
)
_UNSUPPORTED = re.compile(
    r"unsupported|(not|n't) (support|permitted|allowed)|unknown|unrecogni[sz]ed|unexpected|unavailable", re.IGNORECASE
)
_ADVICE = {401: " Check api_key.", 403: " Check api_key.", 404: " Check base_url and the model's name."}


class RetryableModelError(ModelError):
    """A failure that may be gone at the next attempt. `wait_seconds` is how long the server asked us to wait."""

    wait_seconds: float | None = None


@dataclass(frozen=True)
class ErrorResponse:
    """An error from a model server. Its status is 200 if it came inside a stream."""

    status: int
    codes: tuple[str, ...]
    param: str
    message: str

    @classmethod
    def parse(cls, status: int, body: str) -> "ErrorResponse":
        """Read an error from any body, JSON or not."""
        try:
            document = json.loads(body)
        except ValueError:
            document = None
        fields: dict[str, Any] = document if isinstance(document, dict) else {}
        if isinstance(fields.get("error"), dict):
            fields = fields["error"]
        codes = (str(fields.get(key) or "") for key in ("code", "type"))
        message = fields.get("message") or fields.get("error") or body
        return cls(
            status,
            tuple(code for code in codes if re.fullmatch(r"\w{1,48}", code, re.ASCII) and code != str(status)),
            str(fields.get("param") or ""),
            str(message)[:2000],
        )

    @property
    def is_overflow(self) -> bool:
        """Whether it says that the prompt does not fit the model's window."""
        return bool(_OVERFLOW_CODES.intersection(self.codes) or _OVERFLOW.search(self.message))

    def refused_parameter(self, optional: Iterable[str]) -> str | None:
        """Which of the `optional` parameters the server does not accept at all, if it says so."""
        if self.status not in (400, 422) or self.is_overflow or not _UNSUPPORTED.search(f"{self.codes} {self.message}"):
            return None
        text = f"{self.param} {self.message}"
        found = [(match.start(), name) for name in optional if (match := re.search(rf"\b{name}\b", text))]
        return min(found)[1] if found else None

    def to_error(self, retry_after: str | None = None) -> ModelError:
        """The exception to raise. The server's own words go only in its `detail`."""
        codes = f" ({', '.join(self.codes)})" if self.codes else ""
        what = "reported an error in its stream" if self.status == 200 else f"answered {self.status}"
        message = f"The model server {what}{codes}.{_ADVICE.get(self.status, '')}"
        error: ModelError
        if self.is_overflow:
            error = PromptTooLong("The model server refused the prompt as too long. Lower context_tokens.")
        elif (self.status in (200, 408, 429) or self.status >= 500) and "insufficient_quota" not in self.codes:
            error = RetryableModelError(message)
            error.wait_seconds = _parse_retry_after((retry_after or "").strip())
        else:
            error = ModelError(message)
        error.detail = self.message
        return error


def _parse_retry_after(retry_after: str) -> float | None:
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", retry_after):
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return max(0, mktime_tz(date) - time.time()) if date and date[0] < 9999 else None
