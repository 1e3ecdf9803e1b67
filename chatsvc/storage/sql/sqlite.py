"""What is particular to SQLite.

SQLite runs inside the process, so any waiting that it did itself would block every stream of a gevent worker. Here the
waiting is done in Python instead.
"""

import sqlite3
import time
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

LOCK_WAIT_SECONDS = 5


def configure(engine: sa.Engine) -> None:
    """Have each new connection of `engine` set up for durability and for sharing the worker."""
    sa.event.listen(engine, "connect", _on_connect)


def begin_write(connection: sa.Connection) -> None:
    """Begin a transaction that holds the write lock from the start, waiting for it if another process has it."""
    _retry_while_locked(lambda: connection.exec_driver_sql("BEGIN IMMEDIATE"))


def _on_connect(connection: sqlite3.Connection, _record: Any) -> None:
    connection.execute("PRAGMA busy_timeout = 5")
    _retry_while_locked(lambda: connection.execute("PRAGMA journal_mode = WAL"))
    for pragma in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {pragma}")
    # A long query pauses now and then, so that other requests can run.
    connection.set_progress_handler(lambda: time.sleep(0.001), 500_000)


def _retry_while_locked(execute: Callable[[], object]) -> None:
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            execute()
            return
        except (sa.exc.OperationalError, sqlite3.OperationalError) as error:
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.003)
