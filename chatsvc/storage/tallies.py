"""Sums over turns and summaries, for the statistics."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from chatsvc.storage.database import Database
from chatsvc.storage.filters import Filters
from chatsvc.storage.finder import Finder
from chatsvc.storage.schema import sessions, summaries, turns

Grouping = Literal["day", "profile", "user"]
# Every time zone's midnight falls on a quarter hour, and SQLite knows no zones.
BUCKET_SECONDS = 900


class _Bucket(FunctionElement[int]):
    type = sa.BigInteger()
    inherit_cache = True


@compiles(_Bucket, "postgresql")
def _postgresql_bucket(element: _Bucket, compiler: Any, **_: Any) -> str:
    return f"floor(date_part('epoch', {compiler.process(element.clauses)}) / {BUCKET_SECONDS})::bigint"


@compiles(_Bucket, "sqlite")
def _sqlite_bucket(element: _Bucket, compiler: Any, **_: Any) -> str:
    # Without the fraction, which SQLite would round up.
    return f"strftime('%s', substr({compiler.process(element.clauses)}, 1, 19)) / {BUCKET_SECONDS}"


_TURN_SUMS = {
    "turns": sa.func.count(),
    "imported": sa.func.count().filter(turns.c.imported),
    "failed": sa.func.count().filter(turns.c.status == "failed"),
    "cancelled": sa.func.count().filter(turns.c.status == "cancelled"),
    "cut_off": sa.func.count().filter(turns.c.finish_reason == "length"),
    "rated_up": sa.func.count().filter(turns.c.rating == "up"),
    "rated_down": sa.func.count().filter(turns.c.rating == "down"),
    "timed": sa.func.count(turns.c.first_token_ms),
    **{
        name: sa.func.sum(turns.c[name])
        for name in ("prompt_tokens", "reply_tokens", "cached_tokens", "first_token_ms")
    },
}


def tallies(
    database: Database, finder: Finder, filters: Filters, by: Grouping
) -> Iterator[tuple[Any, Mapping[str, int]]]:
    """Partial sums, each under a profile, a user, or the number of a quarter hour since the epoch."""
    key = _key(by, turns, turns)
    of_turns = sa.select(key, *(total.label(name) for name, total in _TURN_SUMS.items())).join_from(turns, sessions)
    queries = [of_turns.where(*finder.turn_conditions(filters)).group_by(key)]
    if not (filters.q or filters.status or filters.rating or filters.metadata):
        key, spent = _key(by, sessions, summaries), summaries.c.prompt_tokens + summaries.c.reply_tokens
        of_summaries = sa.select(key, sa.func.sum(spent).label("summary_tokens")).join_from(summaries, sessions)
        queries.append(of_summaries.where(*finder.owner_and_date(sessions, filters, summaries)).group_by(key))
    for query in queries:
        with database.read() as connection:
            rows = connection.execute(query).all()
        for row in rows:
            yield row[0], {name: int(value or 0) for name, value in zip(row._fields[1:], row[1:], strict=True)}


def _key(by: Grouping, owned: sa.Table, dated: sa.Table) -> sa.ColumnElement[Any]:
    return _Bucket(dated.c.created_at) if by == "day" else owned.c.user_id if by == "user" else owned.c.profile
