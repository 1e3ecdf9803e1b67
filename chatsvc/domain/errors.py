"""Every error that a caller or an operator is told about. Messages name the cause and never quote a conversation."""

from typing import ClassVar, Literal

FileFault = Literal["empty", "type", "old_format", "password", "damaged", "too_large", "encoding", "scanned"]


class ChatError(Exception):
    """The base of all expected errors. Each has a stable `code`, an HTTP `status` and a `message`."""

    code: ClassVar[str] = "internal_error"
    status: ClassVar[int] = 500
    retry_after: int | None = None
    cause: str | None = None  # tells kinds of one error apart, for a frontend that has its own words
    # What a database or model server said. It can quote a prompt, a key or an address, so only commands show it.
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
    def is_transient(self) -> bool:
        """Whether the same request may well succeed later, since nothing in it was at fault."""
        return self.status >= 500

    @property
    def for_operator(self) -> str:
        """The message with its `detail`, on one line, for a terminal."""
        return " ".join(f"{self.message} {self.detail[:300]}".split())


class SetupError(ChatError):
    """The settings or the environment are wrong, and only the operator can fix them."""


class InvalidRequest(ChatError):
    """A field of the request is missing or wrong."""

    code, status = "invalid_request", 422

    @classmethod
    def not_replaceable(cls, number: int) -> "InvalidRequest":
        """The error for an edit of a turn that is not in the conversation."""
        return cls(f"replaces: this session has no turn {number}, or it was replaced already.")


class MalformedRequest(InvalidRequest):
    """The request's body cannot be parsed."""

    status = 400


class Unauthorized(ChatError):
    """The token is missing or not valid."""

    code, status = "unauthorized", 401


class Forbidden(ChatError):
    """The token is valid, but lacks the scope for this request."""

    code, status = "forbidden", 403


class NotFound(ChatError):
    """It does not exist, or belongs to another user."""

    code, status = "not_found", 404


class SessionBusy(ChatError):
    """The session already has a running or queued turn."""

    code, status = "session_busy", 409

    @classmethod
    def with_turn(cls, session_id: str, number: int | None) -> "SessionBusy":
        """The error that names the running turn. `number` is None if that turn has ended in the meantime."""
        which = f"Turn {number}" if number else "A turn"
        return cls(f"{which} of this session is still running.", session_id=session_id, turn=number)


class StaleRequest(ChatError):
    """The session does not end with the turn that the client took to be its last."""

    code, status = "stale_request", 409


class NotWaiting(ChatError):
    """The turn cannot be resumed: it has ended, or another request has resumed it."""

    code, status = "not_waiting", 409


class AlreadySettled(ChatError):
    """An edit or a change of version would remove the outcome of a request for approval, and keep the request."""

    code, status = "already_settled", 409


class HandedOver(ChatError):
    """A human has the session, and the request needs the model."""

    code, status = "handed_over", 409

    @classmethod
    def no_edits(cls, session_id: str) -> "HandedOver":
        """The error for a request that would take turns out of the conversation."""
        return cls("A person has this session, so its turns cannot be replaced now.", session_id=session_id)


class AlreadyAssigned(ChatError):
    """A member of staff has taken the session."""

    code, status = "already_assigned", 409


class Blocked(ChatError):
    """The `before_turn` hook has refused the message. The error's message is the hook's, and is meant for the user."""

    code, status = "blocked", 422


class HookFailed(ChatError):
    """A hook gave no usable answer in time."""

    code, status = "hook_failed", 502


class FileInUse(ChatError):
    """A session holds the file, and the file goes only when that does."""

    code, status = "file_in_use", 409


class InvalidFile(ChatError):
    """An upload is not an image or a document that a model could be given."""

    code, status = "invalid_file", 422

    def __init__(self, message: str, cause: FileFault = "damaged") -> None:
        super().__init__(message)
        self.cause = cause


class QueueFull(ChatError):
    """The session has as many queued messages as it may."""

    code, status, retry_after = "queue_full", 429, 2


class MessageTooLong(ChatError):
    """A message passes the limit on characters, or does not fit the prompt's budget."""

    code, status = "message_too_long", 413


class RequestTooLarge(ChatError):
    """The request's body is too large."""

    code, status = "request_too_large", 413


class RequestTimeout(ChatError):
    """The request's body arrived too slowly."""

    code, status = "request_timeout", 408


class RateLimited(ChatError):
    """The caller has made too many requests of this kind."""

    code, status = "rate_limited", 429


class QuotaExceeded(ChatError):
    """The user's tokens for the day, or their room for files, are used up."""

    code, status = "quota_exceeded", 429


class BudgetExceeded(ChatError):
    """One of the day's budgets is spent. The message is meant for the user."""

    code, status = "budget_exceeded", 429


class ModelError(ChatError):
    """The model or its server failed."""

    code, status = "model_error", 502
    is_transient = False  # the server may have objected to the message itself


class ModelTimeout(ChatError):
    """The model did not finish its reply in time."""

    code, status = "model_timeout", 504


class StorageUnavailable(ChatError):
    """The database does not answer."""

    code, status, retry_after = "storage_unavailable", 503, 2


class Overloaded(ChatError):
    """The service cannot take the request now, but may soon."""

    code, status, retry_after = "overloaded", 503, 1


class Interrupted(ChatError):
    """The turn's worker stopped before the reply was finished."""

    code, status, retry_after = "interrupted", 503, 1


def error_class(code: str) -> type[ChatError]:
    """The error class that has this code."""
    return next(
        (kind for kind in ChatError.__subclasses__() if kind.code == code and kind is not SetupError), ChatError
    )
