"""The responses of the admin API. `chatsvc archive --json` prints the same."""

from datetime import datetime

from pydantic import Field

from chatsvc.archive.importing import Report
from chatsvc.storage.archive.statistics import Figures, Grouping
from chatsvc.web.native import schemas
from chatsvc.web.native.schema import Schema

SHOWN_PROBLEMS = 100


class ArchivedSession(schemas.Session):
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


class Stats(Schema):
    """Statistics for each day, profile or user, and in total."""

    by: Grouping
    total: Figures
    items: list[Figures]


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
