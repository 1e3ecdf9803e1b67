"""Turns: one message and the reply to it."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from chatsvc.domain.errors import ChatError, error_class

FinishReason = Literal["stop", "length", "content_filter"]
TurnStatus = Literal["running", "completed", "cancelled", "failed"]
Rating = Literal["up", "down"]

MAX_TURN_NUMBER = 2**31 - 1
NO_REPLY_NOTICE = (
    "The model used up its tokens on reasoning before it began to answer. "
    "Raise the model's reasoning_tokens or the profile's reply_tokens."
)


@dataclass(frozen=True)
class Usage:
    """Tokens that a model read and wrote. `cached_tokens` is the part of the prompt that its server had cached."""

    prompt_tokens: int = 0
    reply_tokens: int = 0
    cached_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.reply_tokens + other.reply_tokens,
            self.cached_tokens + other.cached_tokens,
        )

    @property
    def total(self) -> int:
        """The tokens that count towards a quota."""
        return self.prompt_tokens + self.reply_tokens


@dataclass(frozen=True)
class Failure:
    """The error that a failed turn keeps."""

    code: str
    message: str


@dataclass(frozen=True)
class Feedback:
    """What the user thought of a reply."""

    rating: Rating | None
    comment: str | None


@dataclass(frozen=True)
class Turn:
    """One message and the reply to it. It is the unit of numbering, storage and truncation."""

    session_id: str
    number: int
    user: str
    profile: str
    message: str
    created_at: datetime
    reply: str = ""
    status: TurnStatus = "running"
    finish_reason: FinishReason | None = None
    error: Failure | None = None
    model: str | None = None
    feedback: Feedback | None = None
    imported: bool = False
    opening: bool = False  # the message is the input of the profile's `task`
    replaces: int | None = None  # the turn that this one edits or regenerates
    needs_reply: bool = False  # it regenerates a turn, and so leaves that one in place unless it gets a reply
    superseded_by: int | None = None  # the edit that took this turn out of the conversation
    usage: Usage = field(default_factory=Usage)
    first_token_ms: int | None = None
    finished_at: datetime | None = None
    message_id: str | None = None  # the frontend's own ID for the message
    worker_id: str | None = None  # set only while the turn is running

    @property
    def usable(self) -> bool:
        """Whether later prompts may hold this turn. With no reply, they hold its message alone."""
        counts = bool(self.reply) or not self.needs_reply
        return self.status in ("completed", "cancelled") and counts and self.superseded_by is None

    @property
    def notice(self) -> str | None:
        """Why a completed turn has no reply, if that is known."""
        return NO_REPLY_NOTICE if self.finish_reason == "length" and not self.reply else None

    def failed(self, error: ChatError) -> "Turn":
        """A copy of this turn that has failed with `error`."""
        return replace(self, status="failed", finish_reason=None, error=Failure(error.code, error.message))

    def raise_if_failed(self) -> None:
        """Raise the turn's error, if it has one, with the session's ID and the turn's number."""
        if self.error:
            raise error_class(self.error.code)(self.error.message, session_id=self.session_id, turn=self.number)


@dataclass(frozen=True)
class PastTurn:
    """A turn that took place elsewhere, and is added to a session with no model call."""

    message: str
    reply: str
    created_at: datetime | None = None
    opening: bool = False
