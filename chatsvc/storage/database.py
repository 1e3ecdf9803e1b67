"""Connections and transactions, on SQLite and PostgreSQL alike."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any

import psycopg
import sqlalchemy as sa

from chatsvc.errors import SetupError, StorageUnavailable
from chatsvc.logs import log
from chatsvc.settings import Settings
from chatsvc.storage import pipelining
from chatsvc.storage.portable import Statement, Step

WAIT_SECONDS = 5
_POSTGRESQL_DEFAULTS = {
    "connect_timeout": "3",
    "client_encoding": "utf8",
    "application_name": "chatsvc",
    # Without these, a server that has vanished from the network is waited for for hours.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "10000",
}


class Conflict(Exception):
    """A write met a row that rules it out."""


class Database:
    def __init__(self, settings: Settings) -> None:
        url = _url(settings)
        self.dialect = url.get_backend_name()
        self.is_postgresql = self.dialect == "postgresql"
        self.address = url.set(drivername=url.get_backend_name(), query={}).render_as_string(hide_password=True)
        # Reads then cost no BEGIN and ROLLBACK; `write` opens its own transaction.
        self.engine = sa.create_engine(
            url,
            isolation_level="AUTOCOMMIT",
            pool_size=settings.database_pool_size,
            max_overflow=0,
            pool_timeout=WAIT_SECONDS,
            pool_use_lifo=True,
            hide_parameters=True,
        )
        sa.event.listen(self.engine, "connect", _prepare_postgresql if self.is_postgresql else _prepare_sqlite)
        if self.is_postgresql:
            sa.event.listen(self.engine, "checkout", _require_open)
        self._sqlite_writer = threading.Lock()

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """Each statement stands alone. Raises StorageUnavailable if the database does not answer."""
        try:
            with self.engine.connect() as connection:
                yield connection
        except (sa.exc.IntegrityError, sa.exc.DataError):
            raise  # our mistake, not the database's
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            raise self._unavailable(getattr(error, "orig", "no free connection")) from error

    def at_once(self, steps: Sequence[Step], *, writes: bool = True) -> list[list[Any]]:
        """One transaction whose statements are all known beforehand. Returns each one's rows, or raises Conflict."""
        try:
            return self._pipelined(steps) if self.is_postgresql else self._one_by_one(steps, writes)
        except (sa.exc.IntegrityError, psycopg.errors.UniqueViolation):
            raise Conflict from None

    def first(self, statement: Statement, **values: object) -> Any:
        """A row, or None."""
        return next(iter(self.at_once([(statement, values)], writes=False)[0]), None)

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Several reads that all see the same moment."""
        with self.read() as connection:
            connection.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ" if self.is_postgresql else "BEGIN")
            yield connection

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """One transaction, committed unless the block raises. Lock a session's row before any of its turns."""
        with self._place_in_line(), self.read() as connection:
            if self.is_postgresql:
                connection.exec_driver_sql("BEGIN")
            else:
                _when_unlocked(lambda: connection.exec_driver_sql("BEGIN IMMEDIATE"))
            yield connection
            connection.commit()

    def ping(self) -> None:
        with self.read() as connection:
            connection.exec_driver_sql("SELECT 1")

    def close(self) -> None:
        self.engine.dispose()

    def _one_by_one(self, steps: Sequence[Step], writes: bool) -> list[list[Any]]:
        with self.write() if writes else self.read() as connection:
            results = (connection.execute(statement[self.dialect], values) for statement, values in steps)
            return [list(result) if result.returns_rows else [] for result in results]

    def _pipelined(self, steps: Sequence[Step]) -> list[list[Any]]:
        try:
            with closing(self.engine.raw_connection()) as pooled:
                connection: Any = pooled.driver_connection
                try:
                    prepared = pooled.info.setdefault("prepared", set())
                    return pipelining.run(connection, prepared, [(it[self.dialect], values) for it, values in steps])
                finally:
                    if connection.closed or connection.pgconn.pipeline_status:
                        pooled.invalidate()
        except (psycopg.IntegrityError, psycopg.DataError):
            raise
        except (psycopg.Error, sa.exc.SQLAlchemyError) as error:
            raise self._unavailable(getattr(error, "orig", error)) from error

    def _unavailable(self, cause: object) -> StorageUnavailable:
        first_line = str(cause).partition("\n")[0]
        log.error("database_unavailable", cause=first_line)
        failure = StorageUnavailable("The database is not available.")
        failure.detail = f"Check database_url ({self.address}): {first_line}"
        return failure

    def _place_in_line(self) -> AbstractContextManager[None]:
        """SQLite has one writer, so the others wait without a connection and leave the pool to readers."""
        return nullcontext() if self.is_postgresql else _held(self._sqlite_writer)


@contextmanager
def _held(lock: threading.Lock) -> Iterator[None]:
    if not lock.acquire(timeout=WAIT_SECONDS):
        raise StorageUnavailable("The database is locked by another writer.")
    try:
        yield
    finally:
        lock.release()


def _when_unlocked(statement: Callable[[], object]) -> None:
    """Waits for SQLite's lock in Python. SQLite's own wait would freeze every stream of a gevent worker."""
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        try:
            statement()
            return
        except (sa.exc.OperationalError, sqlite3.OperationalError) as error:
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.003)


def _prepare_sqlite(connection: sqlite3.Connection, _record: Any) -> None:
    connection.execute("PRAGMA busy_timeout = 5")
    _when_unlocked(lambda: connection.execute("PRAGMA journal_mode = WAL"))
    for pragma in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {pragma}")
    # A long query pauses now and then, for the same reason.
    connection.set_progress_handler(lambda: time.sleep(0.001), 500_000)


def _prepare_postgresql(connection: Any, _record: Any) -> None:
    # Once psycopg has prepared a statement of its own, each rollback makes it drop those of `pipelining` too.
    connection.prepare_threshold = None
    connection.execute("SET statement_timeout = '30s'; SET idle_in_transaction_session_timeout = '30s'")
    connection.execute("SET timezone = 'UTC'; SET jit = off")  # compiling takes longer than these queries do
    connection.commit()


def _require_open(connection: Any, _record: Any, _proxy: Any) -> None:
    """Notices a server's restart with no round trip: it has left its last words on the socket, and then closed it."""
    try:
        connection.pgconn.consume_input()
        connection.pgconn.consume_input()
    except psycopg.OperationalError:
        raise sa.exc.DisconnectionError from None


def _url(settings: Settings) -> sa.URL:
    if not settings.database_url:
        return sa.URL.create("sqlite", database=str(settings.private_data_dir() / "chatsvc.db"))
    try:
        url = sa.make_url(settings.database_url.get_secret_value())
    except (sa.exc.ArgumentError, ValueError):
        raise SetupError("database_url is not a URL such as postgresql://user:password@host/name.") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg", query={**_POSTGRESQL_DEFAULTS, **url.query})
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise SetupError("database_url should start with postgresql://, or with sqlite:/// and name a file.")
    return url
