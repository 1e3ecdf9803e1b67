"""The responses of the admin API. `chatsvc archive --json` prints the same."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, Self

from pydantic import Field

from chatsvc.archive.importing import Report
from chatsvc.domain.replay import Change, Result, Verdict
from chatsvc.domain.webhooks import DeliveryStatus, EventType
from chatsvc.replay.comparison import Side
from chatsvc.storage.archive.statistics import Figures, Grouping
from chatsvc.storage.ledger import UsageFigures, UsageGrouping
from chatsvc.storage.replays import ReplayedTurn
from chatsvc.web.native import schemas
from chatsvc.web.native.schema import Schema

SHOWN_PROBLEMS = 100


class ArchivedSession(schemas.ListedSession):
    """Any user's session."""

    deleted_at: datetime | None
    """When its user deleted it, if `keep_deleted` has kept it."""


class ArchivedTurn(schemas.Turn):
    """Any user's turn."""

    user: str


class ArchivedSessionPage(Schema):
    """A page of sessions."""

    items: list[ArchivedSession]
    next_cursor: str | None


class ArchivedTurnPage(Schema):
    """A page of turns."""

    items: list[ArchivedTurn]
    next_cursor: str | None


class Note(Schema):
    """What a member of staff has written for their colleagues."""

    number: int
    author: str
    text: str
    created_at: datetime


class NoteList(Schema):
    """All of a session's notes, oldest first."""

    items: list[Note]


class InboxEntry(Schema):
    """A session that a human has, whose case is open, or in which a call awaits staff."""

    session: ArchivedSession
    since: datetime
    """Since when its user has been waiting; or else when it was handed over, or the turn with that call began."""
    awaits_approval: bool


class Inbox(Schema):
    """The sessions that need staff, the longest waiting first."""

    items: list[InboxEntry]
    has_more: bool
    """There are more than it can hold. The filters of `/sessions` find them all."""


class InboxEvent(Schema):
    """The inbox as it now is."""

    event: Literal["inbox"]
    data: Inbox


class Stats(Schema):
    """Statistics for each day, profile or user, and in total."""

    by: Grouping
    total: Figures
    items: list[Figures]


class UsageReport(Schema):
    """Tokens and cost for each day, user, profile, model or purpose, and in total."""

    by: UsageGrouping
    total: UsageFigures
    items: list[UsageFigures]


class Delivery(Schema):
    """An event that a receiver has not acknowledged."""

    id: str
    """Its `webhook-id`."""
    url: str | None
    """The receiver, without any password or query. It is null if the settings no longer have it."""
    type: EventType
    session_id: str | None
    """It is null for the event of a budget."""
    status: DeliveryStatus
    attempts: int
    last_error: str | None
    created_at: datetime
    next_attempt_at: datetime | None


class DeliveryPage(Schema):
    """A page of deliveries."""

    items: list[Delivery]
    next_cursor: str | None


class Retried(Schema):
    """How many deliveries are now due."""

    deliveries: int


class Holdings(Schema):
    """How many things of each kind are held under a user's name."""

    sessions: int
    turns: int
    files: int
    memories: int
    usage_entries: int
    """The ledger's entries. Erasure keeps their totals, without the name."""


class Erased(Schema):
    """How many things of each kind were erased."""

    sessions: int
    turns: int
    summaries: int
    search_entries: int
    hot_keys: int
    files: int
    memories: int


class Imported(Schema):
    """The totals of an import, and what was wrong with the first conversations that it refused."""

    counts: Report
    problems: list[str] = Field(max_length=SHOWN_PROBLEMS)


class ImportProgress(Imported):
    """How far an import has got."""

    share: float
    """The share of the file that has been read, from 0 to 1."""


class ImportEvent(Schema):
    """An event of an import. One that ends with no `done` was cut short, and can be run again."""

    event: Literal["progress", "done"]
    data: ImportProgress


class ReplayItem(Schema):
    """A turn beside its replay."""

    session_id: str
    turn: int
    message: str
    original: Side
    candidate: Side
    changes: Sequence[Change]
    ended_early: bool
    """The candidate made a call that the original did not, so there was no result to go on with."""
    skipped: str | None
    model_labelled_verdict: Verdict | None
    failures: Sequence[str]
    """Of its case's expectations."""

    @classmethod
    def of(cls, item: ReplayedTurn) -> Self:
        """For a turn that has a result."""
        turn, result = item.turn, item.result or Result()
        return cls(
            session_id=turn.session_id,
            turn=turn.number,
            message=turn.subject,
            original=Side.original(turn, result),
            candidate=Side.candidate(turn, result),
            changes=result.changes,
            ended_early=result.ended_early,
            skipped=result.skipped and f"It {result.skipped}.",
            model_labelled_verdict=result.verdict,
            failures=result.failures,
        )
