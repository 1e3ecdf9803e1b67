"""Statistics over turns and summaries, by day, profile, user, model or version of a profile."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from chatsvc.concurrency import cooperatively
from chatsvc.domain.turns import Usage
from chatsvc.storage.archive.queries import ArchiveQueries, Filters
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import sessions, summaries, turns

Grouping = Literal["day", "profile", "user", "model", "profile_version"]
# SQLite knows no time zones. So SQL sums by quarter hour, on which every zone's midnight falls, and Python by day.
BUCKET_SECONDS = 900


@dataclass(frozen=True)
class Figures:
    """The statistics of one group, which `key` names.

    It is null for the total, and empty for turns with no model or version.
    """

    key: str | None
    turns: int
    imported: int
    failed: int
    cancelled: int
    cut_off: int
    used_tools: int
    prompt_tokens: int
    reply_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    summary_tokens: int
    rated_up: int
    rated_down: int
    cached_share: float | None
    mean_first_token_ms: int | None


@dataclass(frozen=True)
class Statistics:
    """The figures for each group, and for all of them together."""

    by: Grouping
    total: Figures
    items: list[Figures]


def compute_statistics(database: Database, queries: ArchiveQueries, filters: Filters, by: Grouping) -> Statistics:
    """Sum up the turns that `filters` select. Days come in order; other groups come busiest first."""
    groups, total = defaultdict[str, Counter[str]](Counter), Counter[str]()
    for key, sums in cooperatively(_partial_sums(database, queries, filters, by)):
        group = str(datetime.fromtimestamp(key * BUCKET_SECONDS, queries.timezone).date()) if by == "day" else key
        groups[group].update(sums)
        total.update(sums)
    order = sorted(groups, key=lambda key: (0 if by == "day" else -groups[key]["turns"], key))
    return Statistics(by, _figures(None, total), [_figures(key, groups[key]) for key in order])


def sessions_by_profile(database: Database) -> dict[str, int]:
    """How many sessions that are not deleted each profile has."""
    query = sa.select(sessions.c.profile, sa.func.count()).filter_by(deleted_at=None).group_by(sessions.c.profile)
    with database.snapshot() as connection:
        return {row[0]: row[1] for row in connection.execute(query)}


def _figures(key: str | None, sums: Counter[str]) -> Figures:
    return Figures(
        key,
        **{field.name: sums[field.name] for field in fields(Figures) if field.type is int},
        cached_share=round(sums["cached_tokens"] / sums["prompt_tokens"], 4) if sums["prompt_tokens"] else None,
        mean_first_token_ms=round(sums["first_token_ms"] / sums["timed"]) if sums["timed"] else None,
    )


# Some clients get a structured answer as a call, which they never answer. Their next message closes that turn.
_ENDED_WITH_CALLERS_CALL = turns.c.first_call_id.is_not(None) & ~turns.c.cancel_requested
_TURN_SUMS = {
    "turns": sa.func.count(),
    "imported": sa.func.count().filter(turns.c.imported),
    "failed": sa.func.count().filter(turns.c.status == "failed"),
    "cancelled": sa.func.count().filter((turns.c.status == "cancelled") & ~_ENDED_WITH_CALLERS_CALL),
    "cut_off": sa.func.count().filter(turns.c.finish_reason == "length"),
    "used_tools": sa.func.count().filter(turns.c.used_tools),
    "rated_up": sa.func.count().filter(turns.c.rating == "up"),
    "rated_down": sa.func.count().filter(turns.c.rating == "down"),
    "timed": sa.func.count(turns.c.first_token_ms),
    "first_token_ms": sa.func.sum(turns.c.first_token_ms),
    **{field.name: sa.func.sum(turns.c[field.name]) for field in fields(Usage)},
}


def _partial_sums(
    database: Database, queries: ArchiveQueries, filters: Filters, by: Grouping
) -> Iterator[tuple[Any, Mapping[str, int]]]:
    """Yield sums, each under a profile, a user, or the number of a quarter hour since the epoch."""
    key = _group_key(by, turns, turns)
    of_turns = sa.select(key, *(total.label(name) for name, total in _TURN_SUMS.items())).join_from(turns, sessions)
    selects = [of_turns.where(*queries.turn_conditions(filters)).group_by(key)]
    by_owner_and_date = filters.given <= {"user", "profile", "since", "until", "active_since", "active_until"}
    if by_owner_and_date and by != "profile_version":
        key, spent = _group_key(by, sessions, summaries), summaries.c.prompt_tokens + summaries.c.reply_tokens
        of_summaries = sa.select(key, sa.func.sum(spent).label("summary_tokens")).join_from(summaries, sessions)
        of_summaries = of_summaries.where(*queries.owner_and_date_conditions(sessions, filters, summaries))
        selects.append(of_summaries.where(*queries.activity_conditions(summaries, filters)).group_by(key))
    for select in selects:
        with database.snapshot() as connection:
            rows = connection.execute(select).all()
        for row in rows:
            yield row[0], {name: int(value or 0) for name, value in zip(row._fields[1:], row[1:], strict=True)}


def _group_key(by: Grouping, owned: sa.Table, dated: sa.Table) -> sa.ColumnElement[Any]:
    if by in ("model", "profile_version"):
        return sa.func.coalesce(dated.c[by], sa.literal_column("''"))
    return _TimeBucket(dated.c.created_at) if by == "day" else owned.c.user_id if by == "user" else owned.c.profile


class _TimeBucket(FunctionElement[int]):
    type = sa.BigInteger()
    inherit_cache = True


@compiles(_TimeBucket, "postgresql")
def _postgresql_bucket(element: _TimeBucket, compiler: Any, **_: Any) -> str:
    return f"floor(date_part('epoch', {compiler.process(element.clauses)}) / {BUCKET_SECONDS})::bigint"


@compiles(_TimeBucket, "sqlite")
def _sqlite_bucket(element: _TimeBucket, compiler: Any, **_: Any) -> str:
    # The fraction of a second is cut off first, because SQLite would round it up.
    return f"strftime('%s', substr({compiler.process(element.clauses)}, 1, 19)) / {BUCKET_SECONDS}"
