"""What is particular to PostgreSQL."""

import math
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from typing import Any, cast

import psycopg
import sqlalchemy as sa

from chatsvc.concurrency import PeriodicTask
from chatsvc.storage.sql.round_trip import RoundTrips
from chatsvc.storage.sql.statements import BoundStatement, Statement

WATCHDOG_SECONDS = 0.5
SETUP_SECONDS = 3
_ROUND_TRIPS = "round_trips"
_GENERATION = "generation"
_IS_DIRECT = "is_direct"
_STANDBY = "the server is a standby, and not the primary"
# The statements of `execute` find their rows through indexes, so one plan suits all values. The planner's guesses about
# a list of keys would otherwise have it read whole tables. These settings last for the one transaction.
_PLANNING = {"plan_cache_mode": "force_generic_plan", "enable_seqscan": "off", "jit": "off"}
_PLANNING_OF_READS = _PLANNING | {"enable_hashjoin": "off", "enable_mergejoin": "off"}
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

    It refuses a standby, as the old primary is after a failover. That would deny knowing a session that was just made.
    """

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._deadlines: dict[object, tuple[psycopg.Connection[Any], float]] = {}
        self._generation = 0  # a connection of an earlier one is replaced before it is used again
        self._watchdog = PeriodicTask(WATCHDOG_SECONDS, self._disconnect_overdue)
        sa.event.listen(engine, "connect", self._on_connect, insert=True)
        sa.event.listen(engine, "checkout", self._on_checkout)

    def time_limit(self, connection: sa.Connection, seconds: float) -> AbstractContextManager[None]:
        """See `Driver`. The server's own timeout is not enough, since a server that is frozen enforces none."""
        return self._watch(_driver_connection(connection), seconds)

    def execute(self, statements: Sequence[BoundStatement], seconds: float, *, writes: bool) -> list[list[Any]]:
        """See `Driver`. It takes one round trip."""
        pooled = self._engine.raw_connection()
        connection = cast(psycopg.Connection[Any], pooled.driver_connection)
        try:
            with self._watch(connection, seconds):
                round_trips: RoundTrips = pooled.info[_ROUND_TRIPS]
                is_standby, *rows = round_trips.run([_settings(seconds, writes), *statements])
                if is_standby:  # a pooler keeps its clients' connections while the server behind it changes
                    raise psycopg.errors.ReadOnlySqlTransaction(_STANDBY)
                return rows
        finally:
            # SQLAlchemy has not seen these statements, so it cannot know that the connection broke.
            if connection.closed or connection.pgconn.pipeline_status:
                pooled.invalidate()
            pooled.close()

    def require_primary(self, connection: sa.Connection) -> None:
        """See `Driver`. A direct connection was checked as it opened, and ends if its server becomes a standby."""
        if not connection.info[_IS_DIRECT] and connection.exec_driver_sql("SELECT pg_is_in_recovery()").scalar():
            raise psycopg.errors.ReadOnlySqlTransaction(_STANDBY)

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
        except (sa.exc.DBAPIError, psycopg.Error) as error:
            if isinstance(getattr(error, "orig", error), psycopg.errors.ReadOnlySqlTransaction):
                self._generation += 1  # after a failover, any of the pool's connections may be to the old primary
            raise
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
            [(pid, is_standby)] = connection.execute("SELECT pg_backend_pid(), pg_is_in_recovery()")
            connection.commit()
        if is_standby:
            connection.close()
            raise psycopg.OperationalError(_STANDBY)
        is_direct = pid == connection.info.backend_pid  # a pooler makes up the process ID that it gives its clients
        record.info[_IS_DIRECT] = is_direct
        record.info[_ROUND_TRIPS] = RoundTrips(connection, self._engine.dialect, may_prepare=is_direct)

    def _on_checkout(self, connection: psycopg.Connection[Any], record: Any, _proxy: Any) -> None:
        """A new connection always passes, since the pool would answer a second refusal with an error of its own."""
        if _GENERATION not in record.info:
            record.info[_GENERATION] = self._generation
        elif record.info[_GENERATION] != self._generation:
            raise sa.exc.DisconnectionError
        else:
            _require_open(connection)


@lru_cache
def _settings(seconds: float, writes: bool) -> BoundStatement:
    """The statement that goes first. It gives a row only on a standby."""
    # The commit is sent at once, so the server must give up when we do, or it would commit after we had failed.
    # A server that was frozen may still commit when it thaws, so to the caller the outcome of a failure is unknown.
    values = (_PLANNING if writes else _PLANNING_OF_READS) | {"statement_timeout": str(_milliseconds(seconds))}
    calls = " || ".join(f"set_config('{name}', '{value}', TRUE)" for name, value in values.items())
    return Statement(f"SELECT WHERE ({calls} = '') != pg_is_in_recovery()").bind()


def _driver_connection(connection: sa.Connection) -> psycopg.Connection[Any]:
    return cast(psycopg.Connection[Any], connection.connection.driver_connection)


def _timeouts(seconds: float) -> str:
    names = ("statement_timeout", "idle_in_transaction_session_timeout")
    return "; ".join(f"SET LOCAL {name} = {_milliseconds(seconds)}" for name in names)


def _milliseconds(seconds: float) -> int:
    return 0 if seconds == math.inf else round(1000 * seconds)


def _require_open(connection: psycopg.Connection[Any]) -> None:
    """Detect a connection that the server closed, without a round trip."""
    try:
        # The first call reads the server's shutdown message, if there is one. The second then finds the socket closed.
        connection.pgconn.consume_input()
        connection.pgconn.consume_input()
    except psycopg.OperationalError:
        raise sa.exc.DisconnectionError from None
