"""What is particular to PostgreSQL."""

import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import psycopg
import sqlalchemy as sa
from psycopg.rows import namedtuple_row

from chatsvc.storage.sql.statements import BoundStatement, Statement

CONNECTION_DEFAULTS = {
    "connect_timeout": "3",
    "client_encoding": "utf8",
    "application_name": "chatsvc",
    # Without these, it takes hours to notice a server that has vanished from the network.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "10000",
}


def configure(engine: sa.Engine) -> None:
    """Have each connection of `engine` set up when it is opened, and checked when it is borrowed."""
    sa.event.listen(engine, "connect", _on_connect)
    sa.event.listen(engine, "checkout", _on_checkout)


def execute_pipelined(connection: sa.Connection, statements: Sequence[BoundStatement]) -> list[list[Any]]:
    """Send a whole transaction in psycopg's pipeline mode, and return the rows of each statement."""
    driver = cast(psycopg.Connection[Any], connection.connection.driver_connection)
    queries = [_compile(statement, connection.dialect).with_values(values) for statement, values in statements]
    try:
        with driver.pipeline():
            # Without BEGIN, a value that psycopg cannot send would leave the statements before it committed.
            driver.execute("BEGIN")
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


def _on_connect(connection: psycopg.Connection[Any], _record: Any) -> None:
    # Prepare only the statements that ask for it. The best plan for a search depends on its values.
    connection.prepare_threshold = sys.maxsize
    connection.execute("SET statement_timeout = '30s'; SET idle_in_transaction_session_timeout = '30s'")
    connection.execute("SET timezone = 'UTC'; SET jit = off")  # compiling takes longer than these queries do
    connection.commit()


def _on_checkout(connection: psycopg.Connection[Any], _record: Any, _proxy: Any) -> None:
    """Detect a connection that the server closed, without a round trip."""
    try:
        # The first call reads the server's shutdown message, if there is one. The second then finds the socket closed.
        connection.pgconn.consume_input()
        connection.pgconn.consume_input()
    except psycopg.OperationalError:
        raise sa.exc.DisconnectionError from None
