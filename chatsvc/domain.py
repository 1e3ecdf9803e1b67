"""The nouns that every layer shares."""

import hashlib
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from datetime import date, datetime
from enum import StrEnum
from typing import Any, Generic, Literal, TypeVar

from chatsvc.errors import ChatError, Forbidden, error_class

T = TypeVar("T")

Role = Literal["system", "user", "assistant"]
FinishReason = Literal["stop", "length", "content_filter"]
TurnStatus = Literal["running", "completed", "cancelled", "failed"]
SessionStatus = Literal["active", "archived"]
Rating = Literal["up", "down"]

MAX_TURN_NUMBER = 2**31 - 1
_LABEL = "[A-Za-z0-9_-]{1,40}"
SESSION_ID = re.compile(_LABEL + "_[0-9]{8}_[0-9]{3,9}")


class Scope(StrEnum):
    DEVELOPER = "developer"
    REVIEWER = "reviewer"
    ADMIN = "admin"


@dataclass(frozen=True)
class Caller:
    """Whoever a verified token speaks for."""

    user: str
    scopes: frozenset[str] = frozenset()
    claims: Mapping[str, Any] = field(default_factory=dict)

    def may(self, scope: Scope) -> bool:
        return scope in self.scopes or Scope.ADMIN in self.scopes

    def require(self, scope: Scope, action: str) -> None:
        if not self.may(scope):
            raise Forbidden(f"{action} needs a token with the '{scope}' scope.")


@dataclass(frozen=True)
class Message:
    role: Role
    content: str


@dataclass(frozen=True)
class Session:
    key: int
    id: str
    user: str
    profile: str
    title: str | None
    metadata: dict[str, Any]
    status: SessionStatus
    turn_count: int
    running_turn: int | None
    created_at: datetime
    last_active_at: datetime
    deleted_at: datetime | None
    version: str
    window_start: int
    frame_digest: str | None


@dataclass(frozen=True)
class Usage:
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
        return self.prompt_tokens + self.reply_tokens


@dataclass(frozen=True)
class Failure:
    code: str
    message: str

    @classmethod
    def of(cls, error: ChatError) -> "Failure":
        return cls(error.code, error.message)


@dataclass(frozen=True)
class Feedback:
    rating: Rating | None
    comment: str | None


@dataclass(frozen=True)
class Turn:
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
    opening: bool = False
    replaces: int | None = None
    superseded_by: int | None = None
    usage: Usage = Usage()
    first_token_ms: int | None = None
    finished_at: datetime | None = None
    message_id: str | None = None  # the frontend's own name for the message
    worker: str | None = None

    @property
    def usable(self) -> bool:
        """Whether later prompts may hold this turn."""
        return self.status in ("completed", "cancelled") and bool(self.reply) and self.superseded_by is None

    def failed_by(self, failure: Failure) -> "Turn":
        return replace(self, status="failed", finish_reason=None, error=failure)

    def raise_if_failed(self) -> None:
        if self.error:
            raise error_class(self.error.code)(self.error.message, session_id=self.session_id, turn=self.number)


@dataclass(frozen=True)
class PastTurn:
    """A turn that took place elsewhere and is added to a session as it is."""

    message: str
    reply: str
    created_at: datetime | None = None
    opening: bool = False


@dataclass(frozen=True)
class Summary:
    through: int
    text: str


@dataclass(frozen=True)
class Erased:
    sessions: int = 0
    turns: int = 0
    summaries: int = 0
    search_entries: int = 0
    hot_keys: int = 0

    def __add__(self, other: "Erased") -> "Erased":
        return Erased(*map(operator.add, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Page(Generic[T]):
    items: Sequence[T]
    next_cursor: str | None


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def user_label(user: str) -> str:
    """The first part of a user's session IDs: the name where it is safe in a URL, and a digest otherwise."""
    return user if re.fullmatch(_LABEL, user) else f"u{digest(user)[:12]}"


def session_id(label: str, day: date, count: int) -> str:
    return f"{label}_{day:%Y%m%d}_{count:03}"
