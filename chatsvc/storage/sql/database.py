"""Connections and transactions, with one interface for SQLite and PostgreSQL."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import psycopg
import sqlalchemy as sa

from chatsvc.domain.errors import SetupError, StorageUnavailable
from chatsvc.logs import log
from chatsvc.settings import Settings
from chatsvc.storage.sql import postgresql, sqlite
from chatsvc.storage.sql.statements import BoundStatement

WAIT_SECONDS = 5


class Conflict(Exception):
    """A write was refused because of a row that exists already."""


class Database:
    """A pool of connections. Every method raises StorageUnavailable if the database does not answer."""

    def __init__(self, settings: Settings) -> None:
        url = _database_url(settings)
        self.is_postgresql = url.get_backend_name() == "postgresql"
        self.address = url.set(drivername=url.get_backend_name(), query={}).render_as_string(hide_password=True)
        # Autocommit saves reads a BEGIN and a ROLLBACK. `write` opens its own transaction.
        self.engine = sa.create_engine(
            url,
            isolation_level="AUTOCOMMIT",
            pool_size=settings.database_pool_size,
            max_overflow=0,
            pool_timeout=WAIT_SECONDS,
            pool_use_lifo=True,
            hide_parameters=True,
        )
        (postgresql if self.is_postgresql else sqlite).configure(self.engine)
        self._sqlite_writer = threading.Lock()

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """Borrow a connection on which each statement is its own transaction."""
        try:
            with self.engine.connect() as connection:
                yield connection
        except (sa.exc.IntegrityError, sa.exc.DataError, psycopg.IntegrityError, psycopg.DataError):
            raise  # the statement is at fault, not the database
        except sa.exc.TimeoutError as error:
            raise self._unavailable("no free connection") from error
        except (sa.exc.DBAPIError, psycopg.Error) as error:
            raise self._unavailable(getattr(error, "orig", error)) from error

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Borrow a connection on which all reads see the database as of the same moment."""
        with self.read() as connection:
            connection.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ" if self.is_postgresql else "BEGIN")
            yield connection

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """Open a transaction, which is committed unless the block raises.

        To avoid deadlocks, lock a session's row before any row of its turns.
        """
        with nullcontext() if self.is_postgresql else self._sqlite_write_lock(), self.read() as connection:
            if self.is_postgresql:
                connection.exec_driver_sql("BEGIN")
            else:
                sqlite.begin_write(connection)
            yield connection
            connection.commit()

    def execute_batch(self, statements: Sequence[BoundStatement]) -> list[list[Any]]:
        """Run statements as one transaction, and return the rows of each. On PostgreSQL it takes one round trip.

        Raises Conflict if one of them violates a unique index.
        """
        try:
            if self.is_postgresql:
                with self.read() as connection:
                    return postgresql.execute_pipelined(connection, statements)
            with self.write() as connection:
                results = (statement.execute(connection) for statement in statements)
                return [list(result) if result.returns_rows else [] for result in results]
        except (sa.exc.IntegrityError, psycopg.errors.UniqueViolation):
            raise Conflict from None

    def ping(self) -> None:
        """Check that the database answers."""
        with self.read() as connection:
            connection.exec_driver_sql("SELECT 1")

    def close(self) -> None:
        """Close the pool's connections."""
        self.engine.dispose()

    @contextmanager
    def _sqlite_write_lock(self) -> Iterator[None]:
        """SQLite allows one writer. The others wait here, before taking a connection that a reader could use."""
        if not self._sqlite_writer.acquire(timeout=WAIT_SECONDS):
            raise StorageUnavailable("The database is locked by another writer.")
        try:
            yield
        finally:
            self._sqlite_writer.release()

    def _unavailable(self, cause: object) -> StorageUnavailable:
        first_line = str(cause).partition("\n")[0]
        log.error("database_unavailable", cause=first_line)
        failure = StorageUnavailable("The database is not available.")
        failure.detail = f"Check database_url ({self.address}): {first_line}"
        return failure


def _database_url(settings: Settings) -> sa.URL:
    if not settings.database_url:
        return sa.URL.create("sqlite", database=str(settings.private_data_dir() / "chatsvc.db"))
    try:
        url = sa.make_url(settings.database_url.get_secret_value())
    except (sa.exc.ArgumentError, ValueError):
        raise SetupError("database_url is not a URL such as postgresql://user:password@host/name.") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg", query={**postgresql.CONNECTION_DEFAULTS, **url.query})
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise SetupError("database_url should start with postgresql://, or with sqlite:/// and name a file.")
    return url
