"""Runs statements on PostgreSQL as one transaction, with one write to the socket and one answer.

It uses libpq's pipeline mode through psycopg's `pq` layer. psycopg's cursors would send each statement by itself, and
together with SQLAlchemy's they cost several times the CPU that the database does.
"""

import re
import time
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import psycopg
import sqlalchemy as sa
from psycopg.abc import PQGen
from psycopg.adapt import Buffer, PyFormat, Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ConnStatus, ExecStatus
from psycopg.pq.abc import PGconn, PGresult
from psycopg.waiting import Wait

from chatsvc.storage.sql.statements import BoundStatement, Statement

# A statement is prepared once for each combination of its values' types.
MAX_PREPARED = 300
# A plan that was made for a small table can read all of it. So plans are made anew this often, as the tables grow.
PLAN_SECONDS = 10
_DISCARD_PLANS = Statement("DISCARD PLANS").bind()


class _Compiled:
    """A statement in PostgreSQL's syntax, with SQLAlchemy's converters for its parameters and its results."""

    def __init__(self, statement: Statement, dialect: sa.Dialect) -> None:
        self._dialect, self._source = dialect, statement.by_dialect[dialect.name]
        compiled = self._source.compile(dialect=dialect)
        binds = {name: bind for bind, name in compiled.bind_names.items()}
        numbers = {name: f"${number}" for number, name in enumerate(binds, 1)}
        self.sql = re.sub(
            r"%\((\w+)\)s|%%", lambda found: numbers[found[1]] if found[1] else "%", str(compiled)
        ).encode()
        self._constants = {name: bind.value for name, bind in binds.items() if not bind.required}
        self._parameters = [(name, it.type.dialect_impl(dialect).bind_processor(dialect)) for name, it in binds.items()]
        self._make_row: Callable[[Sequence[Any]], Any] | None = None

    def in_order(self, values: Mapping[str, object]) -> list[object]:
        values = {**self._constants, **values} if self._constants else values
        return [convert(values[name]) if convert else values[name] for name, convert in self._parameters]

    def row_maker(self, result: PGresult) -> Callable[[Sequence[Any]], Any]:
        self._make_row = self._make_row or self._new_row_maker(result)
        return self._make_row

    def _new_row_maker(self, result: PGresult) -> Callable[[Sequence[Any]], Any]:
        names = [(result.fname(index) or b"").decode() for index in range(result.nfields)]
        row: Any = namedtuple("Row", names, rename=True)  # type: ignore[misc]
        types = {name: column.type for name, column in getattr(self._source, "selected_columns", {}).items()}
        converters = [
            (index, convert)
            for index, name in enumerate(names)
            if name in types
            and (
                convert := types[name].dialect_impl(self._dialect).result_processor(self._dialect, result.ftype(index))
            )
        ]

        def converted(values: Sequence[Any]) -> Any:
            changed = list(values)
            for index, convert in converters:
                changed[index] = convert(changed[index])
            return row._make(changed)

        return converted if converters else row._make


_compile = lru_cache(maxsize=256)(_Compiled)


class _Query(NamedTuple):
    compiled: _Compiled
    values: Sequence[Buffer | None]
    types: tuple[int, ...]
    formats: Sequence[int] | None


class RoundTrips:
    """Serves one connection. Behind a pooler it must not prepare statements, as they would be lost."""

    def __init__(self, connection: psycopg.Connection[Any], dialect: sa.Dialect, *, may_prepare: bool) -> None:
        self._connection = connection
        self._dialect = dialect
        self._transformer = Transformer(connection)
        self._room = MAX_PREPARED if may_prepare else 0
        self._prepared: dict[tuple[bytes, tuple[int, ...]], bytes] = {}
        self._names_used = 0
        self._planned_at = time.monotonic()

    def run(self, statements: Sequence[BoundStatement]) -> list[list[Any]]:
        """The rows of each statement. If one fails, none takes effect, and psycopg's error for it is raised."""
        if self._prepared and time.monotonic() - self._planned_at > PLAN_SECONDS:
            self._planned_at = time.monotonic()
            return self._run([_DISCARD_PLANS, *statements])[1:]
        return self._run(statements)

    def _run(self, statements: Sequence[BoundStatement]) -> list[list[Any]]:
        queries = [self._query(*statement) for statement in statements]  # first, as a value may be refused
        pgconn = self._connection.pgconn
        pgconn.enter_pipeline_mode()
        sent = [step for query in queries for step in self._send(pgconn, query)]
        pgconn.pipeline_sync()  # everything up to here is one transaction
        results = self._connection.wait(_results(pgconn))
        pgconn.exit_pipeline_mode()
        rows = []
        for index, result in enumerate(results):
            if result.status == ExecStatus.FATAL_ERROR:
                raise error_from_result(result)
            query, prepared_as = sent[index]
            if prepared_as:
                self._prepared[query.compiled.sql, query.types] = prepared_as
            else:
                rows.append(self._rows(query.compiled, result) if result.ntuples else [])
        return rows

    def _query(self, statement: Statement, values: Mapping[str, object]) -> _Query:
        compiled, transformer = _compile(statement, self._dialect), self._transformer
        in_order = compiled.in_order(values)
        dumped = transformer.dump_sequence(in_order, [PyFormat.AUTO] * len(in_order))
        return _Query(compiled, dumped, transformer.types or (), transformer.formats)

    def _send(self, pgconn: PGconn, query: _Query) -> list[tuple[_Query, bytes | None]]:
        """Queue a query. Each item returned stands for one result: that of preparing it under a name, or its own."""
        sql, values, types, formats = query.compiled.sql, query.values, query.types, query.formats
        if name := self._prepared.get((sql, types)):
            pgconn.send_query_prepared(name, values, formats)
        elif len(self._prepared) >= self._room:
            pgconn.send_query_params(sql, values, types, formats)
        else:
            self._names_used += 1
            pgconn.send_prepare(name := b"chatsvc_%d" % self._names_used, sql, types)
            pgconn.send_query_prepared(name, values, formats)
            return [(query, name), (query, None)]
        return [(query, None)]

    def _rows(self, compiled: _Compiled, result: PGresult) -> list[Any]:
        self._transformer.set_pgresult(result)
        rows = self._transformer.load_rows(0, result.ntuples, compiled.row_maker(result))
        self._transformer.set_pgresult(None)
        return rows


def _results(pgconn: PGconn) -> PQGen[list[PGresult]]:
    """Send what is queued, and collect the results. It yields to psycopg whenever it must wait for the socket."""
    while pgconn.flush():
        yield Wait.RW
        pgconn.consume_input()
    results: list[PGresult] = []
    while pgconn.status == ConnStatus.OK:
        if pgconn.is_busy():
            yield Wait.R
            pgconn.consume_input()
        elif result := pgconn.get_result():
            if result.status == ExecStatus.PIPELINE_SYNC:
                return results
            results.append(result)
    raise psycopg.OperationalError("the connection was lost")
