"""Sends PostgreSQL a whole transaction in one round trip, as prepared statements in libpq's pipeline mode.

Waiting for each statement in turn, through SQLAlchemy and psycopg's cursors, was half of a turn's time.
"""

from collections import namedtuple
from collections.abc import Generator, Mapping, Sequence
from functools import cache
from itertools import count
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.waiting import Wait
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from chatsvc.storage.portable import Clause

_DIALECT = PGDialect_psycopg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
_FAILED = (pq.ExecStatus.FATAL_ERROR, pq.ExecStatus.BAD_RESPONSE)
_numbers = count()


class _Plan:
    def __init__(self, statement: Clause) -> None:
        compiled = statement.compile(dialect=_DIALECT)
        self.name = f"chatsvc_{next(_numbers)}".encode()
        self.sql = str(compiled).encode()
        self.parameters = compiled.positiontup or []
        self.row: Any = None


# Statements are module constants, so this stays small.
_plan = cache(_Plan)


def run(
    connection: psycopg.Connection[Any], prepared: set[bytes], steps: Sequence[tuple[Clause, Mapping[str, Any]]]
) -> list[list[Any]]:
    """Each step's rows. `prepared` is what this connection is known to hold. If any step fails, none takes effect."""
    pgconn, plans = connection.pgconn, [_plan(statement) for statement, _ in steps]
    for plan in plans:
        if plan.name not in prepared:
            pgconn.enter_pipeline_mode()
            pgconn.send_prepare(plan.name, plan.sql)
            connection.wait(_results(pgconn))
            prepared.add(plan.name)
    parameters = [
        [_text(values[name]) for name in plan.parameters] for plan, (_, values) in zip(plans, steps, strict=True)
    ]
    pgconn.enter_pipeline_mode()
    for plan, texts in zip(plans, parameters, strict=True):
        pgconn.send_query_prepared(plan.name, texts)
    results = connection.wait(_results(pgconn))
    return [_rows(connection, plan, result) for plan, result in zip(plans, results, strict=True)]


def _text(value: object) -> bytes | None:
    """Python's spelling of numbers, booleans and times is one that PostgreSQL reads."""
    return None if value is None else str(value).encode()


def _results(pgconn: pq.abc.PGconn) -> Generator[Wait, Any, list[pq.abc.PGresult]]:
    """Ends the transaction, and waits for everything up to the server's word that it has ended."""
    pgconn.pipeline_sync()
    while pgconn.flush():
        yield Wait.RW
        pgconn.consume_input()
    results: list[pq.abc.PGresult] = []
    while True:
        while pgconn.is_busy():
            yield Wait.R
            pgconn.consume_input()
        if pgconn.status != pq.ConnStatus.OK:
            raise psycopg.OperationalError("the connection was lost")
        if result := pgconn.get_result():
            if result.status == pq.ExecStatus.PIPELINE_SYNC:
                break
            results.append(result)
    pgconn.exit_pipeline_mode()
    if failure := next((result for result in results if result.status in _FAILED), None):
        raise psycopg.errors.error_from_result(failure)
    return results


def _rows(connection: psycopg.Connection[Any], plan: _Plan, result: pq.abc.PGresult) -> list[Any]:
    if not result.ntuples:
        return []
    if not plan.row:
        plan.row = namedtuple("Row", [(result.fname(n) or b"").decode() for n in range(result.nfields)], rename=True)  # type: ignore[misc]
    loader = Transformer(connection)
    loader.set_pgresult(result)
    return loader.load_rows(0, result.ntuples, plan.row._make)
