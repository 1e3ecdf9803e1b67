"""Helpers for writing many rows without holding up other requests.

SQLite has one writer, and a worker does one thing at a time. So bulk work is cut into batches that each take a few
milliseconds, and whatever is slow, such as finding a text's terms, is done between the transactions.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively
from chatsvc.storage.search.index import Analysis
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import turns
from chatsvc.storage.turns.rows import LARGE_PARTS, analyse_row

T = TypeVar("T")

BATCH_ROWS = 200
BATCH_CHARS = 100_000

Row = Mapping[str, Any]
# Writes one batch for the session with this key, within the caller's transaction.
Write = Callable[[sa.Connection, int], None]


def batches_of(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Group items into batches of limited count and total size. An item that is larger is a batch by itself."""
    batch, size = list[T](), 0
    for item in cooperatively(items):
        if batch and (len(batch) == BATCH_ROWS or size + size_of(item) > BATCH_CHARS):
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += size_of(item)
    if batch:
        yield batch


def turn_batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Group rows of `turns` into batches."""
    return batches_of(rows, lambda row: len(row["message"]) + len(row["reply"]) + len(row["parts"] or ""))


def iter_turn_rows(database: Database, key: int, condition: sa.ColumnElement[bool], first: int) -> Iterator[Any]:
    """Yield a session's rows of `turns` from a number on. No connection is held between batches."""
    query = sa.select(turns, LARGE_PARTS).filter_by(session_key=key).where(condition).order_by(turns.c.number).limit(32)
    while True:
        with database.read() as connection:
            rows = connection.execute(query.where(turns.c.number >= first)).all()
        if not rows:
            return
        yield from rows
        first = rows[-1].number + 1


def analyse_turns(rows: Iterable[Row]) -> dict[int, Analysis]:
    """The analysis of each of these rows of `turns`, by its number."""
    return {row["number"]: analyse_row(row) for row in cooperatively(rows)}


def insert_rows(table: sa.Table, rows: Iterable[Row], connection: sa.Connection, session_key: int) -> None:
    """Insert rows that belong to a session."""
    connection.execute(sa.insert(table), [{**row, "session_key": session_key} for row in rows])
