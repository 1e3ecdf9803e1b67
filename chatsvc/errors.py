"""Every failure that a caller or an operator is told about. Messages name the cause and never quote a conversation."""

from typing import ClassVar


class ChatError(Exception):
    code: ClassVar[str] = "internal_error"
    status: ClassVar[int] = 500
    retry_after: int | None = None
    # A server's own words can repeat a prompt, a key or an address, so only commands show them.
    detail = ""

    def __init__(
        self, message: str, *, session_id: str | None = None, turn: int | None = None, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.session_id = session_id
        self.turn = turn
        self.retry_after = retry_after or self.retry_after

    @property
    def for_operator(self) -> str:
        return " ".join(f"{self.message} {self.detail[:300]}".split())


class SetupError(ChatError):
    """The settings or the surroundings are wrong, and only the operator can mend them."""


class InvalidRequest(ChatError):
    code, status = "invalid_request", 422


class MalformedRequest(InvalidRequest):
    status = 400


class Unauthorized(ChatError):
    code, status = "unauthorized", 401


class Forbidden(ChatError):
    code, status = "forbidden", 403


class NotFound(ChatError):
    code, status = "not_found", 404


class SessionBusy(ChatError):
    code, status = "session_busy", 409

    @classmethod
    def with_turn(cls, session_id: str, number: int | None) -> "SessionBusy":
        """`number` is None if the turn ended before it could be named."""
        which = f"Turn {number}" if number else "A turn"
        return cls(f"{which} of this session is still running.", session_id=session_id, turn=number)


class MessageTooLong(ChatError):
    code, status = "message_too_long", 413


class RequestTooLarge(ChatError):
    code, status = "request_too_large", 413


class RateLimited(ChatError):
    code, status = "rate_limited", 429


class QuotaExceeded(ChatError):
    code, status = "quota_exceeded", 429


class ModelError(ChatError):
    code, status = "model_error", 502


class ModelTimeout(ChatError):
    code, status = "model_timeout", 504


class StorageUnavailable(ChatError):
    code, status, retry_after = "storage_unavailable", 503, 2


class Overloaded(ChatError):
    code, status, retry_after = "overloaded", 503, 1


class Interrupted(ChatError):
    code, status, retry_after = "interrupted", 503, 1


def error_class(code: str) -> type[ChatError]:
    """The class of an error that a turn keeps by its code."""
    return next(
        (kind for kind in ChatError.__subclasses__() if kind.code == code and kind is not SetupError), ChatError
    )
