"""Connections and transactions, with one interface for SQLite and PostgreSQL."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import psycopg
import sqlalchemy as sa

from chatsvc.domain.errors import Overloaded, SetupError, StorageUnavailable
from chatsvc.logs import log
from chatsvc.settings import Settings
from chatsvc.storage.sql import postgresql, sqlite
from chatsvc.storage.sql.statements import BoundStatement
from chatsvc.storage.sql.waiting import WaitingLine

WAIT_SECONDS, NEW_WORK_WAIT_SECONDS = 5, 3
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
        connections = WaitingLine(settings.database_pool_size)
        # SQLite allows one writer. The others wait before taking a connection, which a reader could use meanwhile.
        self._for_reads = [connections]
        self._for_writes = [connections] if self.is_postgresql else [WaitingLine(1), connections]
        self._answered_at = 0.0
        self.failures = 0  # how often the database has been unavailable

    def wait_for_spare_capacity(self) -> None:
        """Hold back new work while other work is waiting for the database. Raises Overloaded if that lasts."""
        began, line = time.monotonic(), self._for_writes[0]
        if line.take(NEW_WORK_WAIT_SECONDS, behind_others=True):
            line.give_back()
        elif self._answered_at > began + NEW_WORK_WAIT_SECONDS / 2:
            raise Overloaded("This worker has more work than it can keep up with.")
        else:
            raise self._unavailable("no free connection")

    @contextmanager
    def read(self, seconds: float = USUAL_SECONDS) -> Iterator[sa.Connection]:
        """Borrow a connection on which each statement is its own transaction."""
        with self._in_turn(self._for_reads), self._connect(seconds) as connection:
            self._driver.require_primary(connection)
            yield connection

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
        with self._in_turn(self._for_writes), self._connect(seconds) as connection:
            self._driver.begin_write(connection, seconds)
            yield connection
            connection.commit()

    def fetch(self, query: BoundStatement) -> list[Any]:
        """The rows of a query that has one good plan for all values. It costs much less CPU than `read`."""
        with self._in_turn(self._for_reads):
            return self._driver.execute([query], USUAL_SECONDS, writes=False)[0]

    def execute_batch(self, statements: Sequence[BoundStatement], seconds: float = USUAL_SECONDS) -> list[list[Any]]:
        """Run statements as one transaction, and return the rows of each. On PostgreSQL it takes one round trip.

        Raises Conflict if one of them violates a unique index or a foreign key.
        """
        try:
            with self._in_turn(self._for_writes):
                return self._driver.execute(statements, seconds, writes=True)
        except (sa.exc.IntegrityError, psycopg.errors.UniqueViolation, psycopg.errors.ForeignKeyViolation):
            raise Conflict from None

    def close(self) -> None:
        """Close the pool's connections."""
        self._driver.close()
        self.engine.dispose()

    @contextmanager
    def _in_turn(self, lines: Sequence[WaitingLine]) -> Iterator[None]:
        """Hold a place in each line for the block, and turn the database's failures into StorageUnavailable."""
        held = []
        try:
            for line in lines:
                if not line.take(WAIT_SECONDS):
                    raise self._unavailable("no free connection" if line is lines[-1] else "locked by another writer")
                held.append(line)
            yield
            self._answered_at = time.monotonic()
        except (sa.exc.IntegrityError, sa.exc.DataError, psycopg.IntegrityError, psycopg.DataError):
            raise  # the statement is at fault, not the database
        except sa.exc.TimeoutError as error:
            raise self._unavailable("no free connection") from error
        except (sa.exc.DBAPIError, psycopg.Error) as error:
            raise self._unavailable(getattr(error, "orig", error)) from error
        finally:
            for line in held:
                line.give_back()

    @contextmanager
    def _connect(self, seconds: float) -> Iterator[sa.Connection]:
        connection = self.engine.connect()
        # The limit ends last, since giving the connection back can need a ROLLBACK.
        with self._driver.time_limit(connection, seconds), connection:
            yield connection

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

    def execute(self, statements: Sequence[BoundStatement], seconds: float, *, writes: bool) -> list[list[Any]]:
        """Run statements on a connection of the pool, and return the rows of each. Writes are one transaction."""

    def require_primary(self, connection: sa.Connection) -> None:
        """Raise the driver's error if reads on `connection` could miss the last commits."""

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
        has_several_hosts = "," in ",".join([*url.normalized_query.get("host", ()), *filter(None, [url.host])])
        defaults = postgresql.CONNECTION_DEFAULTS | (
            {"target_session_attrs": "read-write"} if has_several_hosts else {}
        )
        return url.set(drivername="postgresql+psycopg", query={**defaults, **url.query})
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise SetupError("database_url should start with postgresql://, or with sqlite:/// and name a file.")
    return url
