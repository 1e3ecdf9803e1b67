"""What is particular to SQLite.

SQLite runs inside the process, so any waiting that it did itself would block every stream of a gevent worker. Here the
waiting is done in Python instead.
"""

import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import sqlalchemy as sa

from chatsvc.concurrency import TimeSlice
from chatsvc.domain.errors import SetupError
from chatsvc.storage.sql.statements import BoundStatement, execute_all

MIN_VERSION = (3, 35)  # the first with RETURNING
LOCK_WAIT_SECONDS = 5
STEPS_PER_CHECK = 500


class _Progress:
    """SQLite calls this now and then during a statement. It lets other requests run, and enforces the deadline."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._time_slice = TimeSlice()

    def __call__(self) -> bool:
        self._time_slice.pause_if_due()
        return time.monotonic() > self._deadline


class SQLite:
    """The `Driver` for SQLite. Raises SetupError if Python's copy of it is too old."""

    def __init__(self, engine: sa.Engine) -> None:
        if sqlite3.sqlite_version_info < MIN_VERSION:
            raise SetupError(
                f"chatsvc needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}. "
                "Use a newer Python or system, or set database_url to PostgreSQL."
            )
        sa.event.listen(engine, "connect", _on_connect)
        self._engine = engine

    def time_limit(self, connection: sa.Connection, seconds: float) -> AbstractContextManager[None]:
        """See `Driver`. The limit stays until the connection's next use sets another."""
        driver = cast(sqlite3.Connection, connection.connection.driver_connection)
        driver.set_progress_handler(_Progress(seconds), STEPS_PER_CHECK)
        return nullcontext()

    def execute(self, statements: Sequence[BoundStatement], seconds: float, *, writes: bool) -> list[list[Any]]:
        """See `Driver`."""
        with self._engine.connect() as connection, self.time_limit(connection, seconds):
            if writes:
                self.begin_write(connection, seconds)
            rows = execute_all(connection, statements)
            connection.commit()
            return rows

    def require_primary(self, connection: sa.Connection) -> None:
        """There is only the one file."""

    def begin_read(self, connection: sa.Connection, seconds: float) -> None:
        """See `Driver`."""
        connection.exec_driver_sql("BEGIN")

    def begin_write(self, connection: sa.Connection, seconds: float) -> None:
        """Take the write lock from the start, waiting for it if another process has it."""
        _retry_while_locked(lambda: connection.exec_driver_sql("BEGIN IMMEDIATE"))

    def close(self) -> None:
        """There is nothing to stop."""


def _on_connect(connection: sqlite3.Connection, _record: Any) -> None:
    connection.execute("PRAGMA busy_timeout = 5")
    _retry_while_locked(lambda: connection.execute("PRAGMA journal_mode = WAL"))
    for pragma in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {pragma}")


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
