"""Sessions, their IDs and their summaries."""

import operator
import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from datetime import date, datetime
from typing import Any, Literal

from chatsvc.domain.text import digest

SessionStatus = Literal["active", "archived"]
Handler = Literal["bot", "human"]
# An open case: the user has `asked` for a person, or found nobody and was `promised` that staff would get back to them.
# One that staff have `kept` open stays so until they close it.
FollowUp = Literal["asked", "promised", "kept"]
HAND_OVER = "hand_over"  # the name of the built-in tool
HANDED_OVER = "The conversation was handed to a person."  # its result, within office hours
# With `keep_deleted`, a turn is copied to a hidden session before an item of it is erased. This entry of the copy's
# metadata names the session that it came from.
DELETED_FROM = "deleted_from"
# How OpenAI's protocols made a session: for a request that named none, or as a conversation.
Origin = Literal["messages", "conversation"]

_LABEL = "[A-Za-z0-9_-]{1,40}"
SESSION_ID = re.compile(_LABEL + "_[0-9]{8}_[0-9]{3,9}")


@dataclass(frozen=True)
class Match:
    """Where a search has found its words."""

    turn: int
    excerpt: str


@dataclass(frozen=True)
class Session:
    """One conversation, owned by one user."""

    key: int  # the primary key in SQL; callers see only `id`
    id: str
    user: str
    profile: str
    title: str | None
    metadata: dict[str, Any]
    status: SessionStatus
    turn_count: int
    running_turn: int | None
    queued_turns: int
    has_documents: bool  # some turn has attached one, so prompts look for passages to quote
    created_at: datetime
    last_active_at: datetime
    deleted_at: datetime | None
    cache_token: str  # changes with every write that affects prompts, which makes older hot copies stale
    window_start: int  # the number of the first turn in the next prompt's window
    format_digest: str | None  # identifies the PromptFormat of the latest prompt
    is_hidden: bool  # it is being erased, or is not written in full yet
    origin: Origin | None = None
    rewrites: int = 0  # how often one of its ended turns has been changed, or a turn has been forgotten
    changes: int = 0  # counts the writes that its listeners are told of
    handler: Handler = "bot"
    assignee: str | None = None  # the member of staff who has taken it
    handover_reason: str | None = None
    handed_over_at: datetime | None = None
    backend_metadata: Mapping[str, Any] = field(default_factory=dict)
    title_by_model: bool = False
    has_open_turn: bool = False  # one is running or waiting
    follow_up: FollowUp | None = None
    waiting_since: datetime | None = None  # since when the user has been waiting for a word from staff
    contact: str | None = None  # how staff can reach the user
    language: str | None = None  # the tag of the language that the user's frontend shows
    match: Match | None = None  # it is not stored
    as_of: datetime | None = None  # in a replay, its prompts hold nothing that was said or saved after this

    @property
    def needs_follow_up(self) -> bool:
        """Whether its case is open."""
        return bool(self.follow_up)


@dataclass(frozen=True)
class Note:
    """What a member of staff has written about a session, for their colleagues alone."""

    number: int
    author: str
    text: str
    created_at: datetime


@dataclass(frozen=True)
class SessionDraft:
    """A session that is yet to be stored."""

    user: str
    profile: str
    title: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin | None = None
    client_id: str | None = None  # the client's own name for it
    created_at: datetime | None = None  # these two are for a conversation that took place elsewhere
    last_active_at: datetime | None = None
    backend_metadata: Mapping[str, Any] = field(default_factory=dict)
    title_by_model: bool = False
    deleted_at: datetime | None = None  # set if it is for admins alone
    language: str | None = None


@dataclass(frozen=True)
class Summary:
    """A model's notes on a session's turns, from the first up to turn number `through`."""

    through: int
    text: str


@dataclass(frozen=True)
class Erased:
    """How many things of each kind an erasure removed."""

    sessions: int = 0
    turns: int = 0
    summaries: int = 0
    search_entries: int = 0
    hot_keys: int = 0
    files: int = 0
    memories: int = 0

    def __add__(self, other: "Erased") -> "Erased":
        return Erased(*map(operator.add, astuple(self), astuple(other)))


def user_label(user: str) -> str:
    """The first part of a user's session IDs: the name if it is safe in a URL, and a digest of it otherwise."""
    return user if re.fullmatch(_LABEL, user) else f"u{digest(user)[:12]}"


def session_id_prefix(user: str, day: date) -> str:
    """What all of a user's session IDs of one day start with, such as `alice_20261225`."""
    return f"{user_label(user)}_{day:%Y%m%d}"
