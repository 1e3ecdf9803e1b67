"""What is particular to PostgreSQL."""

import math
import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import Any, cast

import psycopg
import sqlalchemy as sa
from psycopg.rows import namedtuple_row

from chatsvc.concurrency import PeriodicTask
from chatsvc.storage.sql.statements import BoundStatement, Statement

WATCHDOG_SECONDS = 0.5
SETUP_SECONDS = 3
_CAN_PIPELINE = "can_pipeline"
CONNECTION_DEFAULTS = {
    "connect_timeout": "3",
    "client_encoding": "utf8",
    "application_name": "chatsvc",
    # Without these, it takes hours to notice a server that has vanished from the network.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "10000",
}


class PostgreSQL:
    """The `Driver` for PostgreSQL.

    It changes no setting for longer than a transaction, because behind a pooler such as PgBouncer each transaction may
    get a different server connection, which other programs use too.
    """

    def __init__(self, engine: sa.Engine) -> None:
        self._deadlines: dict[object, tuple[psycopg.Connection[Any], float]] = {}
        self._watchdog = PeriodicTask(WATCHDOG_SECONDS, self._disconnect_overdue)
        sa.event.listen(engine, "connect", self._on_connect, insert=True)
        sa.event.listen(engine, "checkout", _on_checkout)

    def time_limit(self, connection: sa.Connection, seconds: float) -> AbstractContextManager[None]:
        """See `Driver`. The server's own timeout is not enough, since a server that is frozen enforces none."""
        return self._watch(_driver_connection(connection), seconds)

    def writer_queue(self) -> AbstractContextManager[None]:
        """Writers need not wait for each other."""
        return nullcontext()

    def begin_read(self, connection: sa.Connection, seconds: float) -> None:
        """See `Driver`. JIT is switched off, because compiling takes longer than these queries do."""
        connection.exec_driver_sql(f"BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL jit = off; {_timeouts(seconds)}")

    def begin_write(self, connection: sa.Connection, seconds: float) -> None:
        """See `Driver`."""
        connection.exec_driver_sql(f"BEGIN; {_timeouts(seconds)}")

    def close(self) -> None:
        """Stop the watchdog."""
        self._watchdog.close()

    @contextmanager
    def _watch(self, connection: psycopg.Connection[Any], seconds: float) -> Iterator[None]:
        self._deadlines[name := object()] = (connection, time.monotonic() + seconds)
        try:
            yield
        finally:
            del self._deadlines[name]

    def _disconnect_overdue(self) -> None:
        for connection, deadline in tuple(self._deadlines.values()):
            if time.monotonic() > deadline:
                with suppress(psycopg.Error, OSError), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                    duplicate.shutdown(socket.SHUT_RDWR)

    def _on_connect(self, connection: psycopg.Connection[Any], record: Any) -> None:
        connection.prepare_threshold = None
        with self._watch(connection, SETUP_SECONDS):
            # psycopg reads only ISO dates. This is one of the few settings that poolers keep apart for each client.
            if not (connection.info.parameter_status("DateStyle") or "").startswith("ISO"):
                connection.execute("SET DateStyle = ISO")
            # A pooler makes up the process ID that it gives its clients.
            is_direct = connection.execute("SELECT pg_backend_pid()").fetchone() == (connection.info.backend_pid,)
            connection.commit()
        record.info[_CAN_PIPELINE] = is_direct
        if is_direct:
            # Prepare only the statements that ask for it. The best plan for a search depends on its values.
            connection.prepare_threshold = sys.maxsize


def can_pipeline(connection: sa.Connection) -> bool:
    """Whether `connection` goes straight to PostgreSQL. Behind a pooler, prepared statements would be lost."""
    return bool(connection.info.get(_CAN_PIPELINE))


def execute_pipelined(
    connection: sa.Connection, statements: Sequence[BoundStatement], seconds: float
) -> list[list[Any]]:
    """Send a whole transaction in psycopg's pipeline mode, and return the rows of each statement."""
    driver = _driver_connection(connection)
    queries = [_compile(statement, connection.dialect).with_values(values) for statement, values in statements]
    try:
        with driver.pipeline():
            # Without BEGIN, a value that psycopg cannot send would leave the statements before it committed.
            driver.execute("BEGIN")
            # COMMIT is sent at once, so the server must give up when we do, or it would commit after we had failed.
            driver.execute(f"SET LOCAL statement_timeout = {_milliseconds(seconds)}".encode())
            cursors = [driver.cursor(row_factory=namedtuple_row).execute(*query, prepare=True) for query in queries]
            driver.execute("COMMIT")
    finally:
        # SQLAlchemy has not seen these statements, so it cannot know that the connection broke.
        if driver.closed or driver.pgconn.pipeline_status:
            connection.invalidate()
    return [[] if cursor.rownumber is None else cursor.fetchall() for cursor in cursors]


class _Compiled:
    """A statement in psycopg's syntax, with SQLAlchemy's converter for each parameter that has one."""

    def __init__(self, statement: Statement, dialect: sa.Dialect) -> None:
        compiled = statement.by_dialect[dialect.name].compile(dialect=dialect)
        self._sql = str(compiled).encode()
        self._converters = {
            name: parameter.type.dialect_impl(dialect).bind_processor(dialect)
            for name, parameter in compiled.binds.items()
        }

    def with_values(self, values: Mapping[str, object]) -> tuple[bytes, dict[str, object]]:
        return self._sql, {
            name: convert(values[name]) if convert else values[name] for name, convert in self._converters.items()
        }


_compile = lru_cache(maxsize=128)(_Compiled)


def _driver_connection(connection: sa.Connection) -> psycopg.Connection[Any]:
    return cast(psycopg.Connection[Any], connection.connection.driver_connection)


def _timeouts(seconds: float) -> str:
    names = ("statement_timeout", "idle_in_transaction_session_timeout")
    return "; ".join(f"SET LOCAL {name} = {_milliseconds(seconds)}" for name in names)


def _milliseconds(seconds: float) -> int:
    return 0 if seconds == math.inf else round(1000 * seconds)


def _on_checkout(connection: psycopg.Connection[Any], _record: Any, _proxy: Any) -> None:
    """Detect a connection that the server closed, without a round trip."""
    try:
        # The first call reads the server's shutdown message, if there is one. The second then finds the socket closed.
        connection.pgconn.consume_input()
        connection.pgconn.consume_input()
    except psycopg.OperationalError:
        raise sa.exc.DisconnectionError from None
