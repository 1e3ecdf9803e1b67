"""Connections and transactions, with one interface for SQLite and PostgreSQL."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import psycopg
import sqlalchemy as sa

from chatsvc.domain.errors import SetupError, StorageUnavailable
from chatsvc.logs import log
from chatsvc.settings import Settings
from chatsvc.storage.sql import postgresql, sqlite
from chatsvc.storage.sql.statements import BoundStatement, execute_all

WAIT_SECONDS = 5
# How long a connection may be borrowed for. After that, its statement is interrupted.
USUAL_SECONDS, SEARCH_SECONDS, SNAPSHOT_SECONDS = 10, 30, 600


class Conflict(Exception):
    """A write was refused because of a row that exists already, or has changed."""


class Database:
    """A pool of connections. Every method raises StorageUnavailable if the database fails or takes too long."""

    def __init__(self, settings: Settings) -> None:
        url = _database_url(settings)
        self.is_postgresql = url.get_backend_name() == "postgresql"
        self.address = url.set(drivername=url.get_backend_name(), query={}).render_as_string(hide_password=True)
        # Autocommit saves reads a BEGIN and a ROLLBACK. The other methods open their own transactions.
        self.engine = sa.create_engine(
            url,
            isolation_level="AUTOCOMMIT",
            pool_size=settings.database_pool_size,
            max_overflow=0,
            pool_timeout=WAIT_SECONDS,
            pool_use_lifo=True,
            hide_parameters=True,
        )
        self._driver: Driver = (postgresql.PostgreSQL if self.is_postgresql else sqlite.SQLite)(self.engine)
        self.failures = 0  # how often the database has been unavailable

    @contextmanager
    def read(self, seconds: float = USUAL_SECONDS) -> Iterator[sa.Connection]:
        """Borrow a connection on which each statement is its own transaction."""
        try:
            connection = self.engine.connect()
            # The limit ends last, since giving the connection back can need a ROLLBACK.
            with self._driver.time_limit(connection, seconds), connection:
                yield connection
        except (sa.exc.IntegrityError, sa.exc.DataError, psycopg.IntegrityError, psycopg.DataError):
            raise  # the statement is at fault, not the database
        except sa.exc.TimeoutError as error:
            raise self._unavailable("no free connection") from error
        except (sa.exc.DBAPIError, psycopg.Error) as error:
            raise self._unavailable(getattr(error, "orig", error)) from error

    @contextmanager
    def snapshot(self, seconds: float = SEARCH_SECONDS) -> Iterator[sa.Connection]:
        """Borrow a connection for reads that may take long. They all see the database as of the same moment."""
        with self.read(seconds) as connection:
            self._driver.begin_read(connection, seconds)
            yield connection
            connection.commit()

    @contextmanager
    def write(self, seconds: float = USUAL_SECONDS) -> Iterator[sa.Connection]:
        """Open a transaction, which is committed unless the block raises.

        To avoid deadlocks, lock a session's row before any row of its turns.
        """
        with self._driver.writer_queue(), self.read(seconds) as connection:
            self._driver.begin_write(connection, seconds)
            yield connection
            connection.commit()

    def execute_batch(self, statements: Sequence[BoundStatement], seconds: float = USUAL_SECONDS) -> list[list[Any]]:
        """Run statements as one transaction, and return the rows of each. On PostgreSQL it takes one round trip.

        Raises Conflict if one of them violates a unique index or a foreign key.
        """
        try:
            with self._driver.writer_queue(), self.read(seconds) as connection:
                if postgresql.can_pipeline(connection):
                    return postgresql.execute_pipelined(connection, statements, seconds)
                self._driver.begin_write(connection, seconds)
                rows = execute_all(connection, statements)
                connection.commit()
                return rows
        except (sa.exc.IntegrityError, psycopg.errors.UniqueViolation, psycopg.errors.ForeignKeyViolation):
            raise Conflict from None

    def close(self) -> None:
        """Close the pool's connections."""
        self._driver.close()
        self.engine.dispose()

    def _unavailable(self, cause: object) -> StorageUnavailable:
        self.failures += 1
        first_line = str(cause).partition("\n")[0]
        log.error("database_unavailable", cause=first_line)
        failure = StorageUnavailable("The database is not available.")
        failure.detail = f"Check database_url ({self.address}): {first_line}"
        return failure


class Driver(Protocol):
    """What differs between the two databases."""

    def time_limit(self, connection: sa.Connection, seconds: float) -> AbstractContextManager[None]:
        """Interrupt whatever statement runs on `connection` once the block has taken `seconds`."""

    def writer_queue(self) -> AbstractContextManager[None]:
        """Wait, without taking a connection, until a write has a chance to begin."""

    def begin_read(self, connection: sa.Connection, seconds: float) -> None:
        """Begin a transaction that reads one snapshot."""

    def begin_write(self, connection: sa.Connection, seconds: float) -> None:
        """Begin a transaction that writes."""

    def close(self) -> None:
        """Stop any background work."""


def _database_url(settings: Settings) -> sa.URL:
    if not settings.database_url:
        return sa.URL.create("sqlite", database=str(settings.private_data_dir() / "chatsvc.db"))
    text = settings.database_url.get_secret_value()
    # What follows an `@` in the password would be taken for the host, and so be printed in errors.
    if re.match(r"postgres[^:]*://[^:/]*:[^@]*@(?:[^?]*@|[^@]*[?&][^=&]*@|[^/@]*\?.*@.*/)", text):
        raise SetupError("database_url has more than one @. Encode an @ in the password as %40.")
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise SetupError("database_url is not a URL such as postgresql://user:password@host/name.") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg", query={**postgresql.CONNECTION_DEFAULTS, **url.query})
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise SetupError("database_url should start with postgresql://, or with sqlite:/// and name a file.")
    return url
