"""Removes erased words from SQLite's files. FTS5 only marks them as deleted until its segments are merged.

Whether a merge is due or under way is kept in the file's `user_version`, which is committed together with the erasure
and so survives a crash.
"""

import time
from itertools import count

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively
from chatsvc.storage.sql.database import Database

_DUE, _MERGING = 1, 2
PAGES_AT_A_TIME = 100


def mark_scrub_due(connection: sa.Connection) -> None:
    """Record, within the transaction of an erasure, that the index needs scrubbing."""
    if connection.dialect.name == "sqlite":
        _set_state(connection, _state(connection) | _DUE)


def scrub(database: Database, deadline: float) -> None:
    """Merge the index in short transactions, if that is due. If the deadline comes first, the next call carries on."""
    if database.is_postgresql:
        return
    for step in cooperatively(count()):
        with database.write() as connection:
            if not (state := _state(connection)):
                break
            if not state & _MERGING:
                _merge(connection, -PAGES_AT_A_TIME)  # a negative size starts a merge of everything
                _set_state(connection, _MERGING)
            elif not _merge(connection, PAGES_AT_A_TIME):
                _set_state(connection, state & _DUE)
        if step and time.monotonic() > deadline:
            return
    if step:
        with database.read() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def _merge(connection: sa.Connection, pages: int) -> bool:
    """Merge some pages, and return whether there was anything to do."""
    changes = sa.select(sa.func.total_changes())
    before = connection.execute(changes).scalar_one()
    connection.exec_driver_sql("INSERT INTO search_index (search_index, rank) VALUES ('merge', ?)", (pages,))
    return bool(connection.execute(changes).scalar_one() > before + 1)


def _state(connection: sa.Connection) -> int:
    return int(connection.exec_driver_sql("PRAGMA user_version").scalar_one())


def _set_state(connection: sa.Connection, state: int) -> None:
    connection.exec_driver_sql(f"PRAGMA user_version = {state}")
