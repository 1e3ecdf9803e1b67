"""Statements that are written as SQL text and run on both databases, where that reads better than building them."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import orjson
import sqlalchemy as sa

from chatsvc.storage.sql.schema import CLOCK_SQL

_DIALECT_SPECIFIC = {
    "postgresql": {
        "lock_rows": "FOR NO KEY UPDATE",
        "skip_locked": "SKIP LOCKED",
        "terms": "string_to_array(:terms, ' ')",
    },
    "sqlite": {"lock_rows": "", "skip_locked": "", "terms": ":terms"},
}


class Statement:
    """SQL text with `:name` parameters. `types` gives the SQL type of each parameter that needs converting.

    Placeholders stand for what differs between the databases: `{clock}` is the database's time in seconds,
    `{lock_rows}` locks the selected rows, `{skip_locked}` may follow that, and `{terms}` is the parameter `:terms` as
    the search index stores it.

    Another, `{given}`, lets one statement write many rows. It is a table named `given`, read from the parameter
    `:rows`, which is a JSON list of objects. `columns` gives the name and SQL type of each of its columns.
    """

    def __init__(
        self, sql: str, columns: Mapping[str, str] | None = None, **types: type[sa.types.TypeEngine[Any]]
    ) -> None:
        given = _given_table(columns or {})
        typed = [sa.bindparam(name, type_=kind) for name, kind in types.items()]
        self.by_dialect: dict[str, Any] = {
            dialect: sa.text(sql.format(clock=CLOCK_SQL[dialect], given=given[dialect], **words)).bindparams(*typed)
            for dialect, words in _DIALECT_SPECIFIC.items()
        }

    @classmethod
    def of(cls, query: sa.Select[*tuple[Any, ...]]) -> Self:
        """A query that was built with SQLAlchemy. None of its parameters may be a list."""
        statement = cls("")
        statement.by_dialect = dict.fromkeys(_DIALECT_SPECIFIC, query)
        return statement

    def returning(self, **types: type[sa.types.TypeEngine[Any]]) -> Self:
        """Give the SQL type of each result that needs converting."""
        self.by_dialect = {dialect: text.columns(**types) for dialect, text in self.by_dialect.items()}
        return self

    def bind(self, **values: object) -> "BoundStatement":
        """This statement with values for its parameters."""
        return BoundStatement(self, values)


def _given_table(columns: Mapping[str, str]) -> dict[str, str]:
    declared = ", ".join(f"{name} {kind}" for name, kind in columns.items())
    extracted = ", ".join(f"json_extract(value, '$.{name}') AS {name}" for name in columns)
    return {
        "postgresql": f"json_to_recordset(CAST(CAST(:rows AS text) AS json)) AS given({declared})",
        "sqlite": f"(SELECT {extracted} FROM json_each(:rows)) AS given",
    }


class BoundStatement(NamedTuple):
    """A statement that is ready to run."""

    statement: Statement
    values: Mapping[str, object]

    def execute(self, connection: sa.Connection) -> sa.CursorResult[*tuple[Any, ...]]:
        """Run it on `connection`, within whatever transaction that has open."""
        return connection.execute(self.statement.by_dialect[connection.dialect.name], self.values)


def execute_all(connection: sa.Connection, statements: Iterable[BoundStatement]) -> list[list[Any]]:
    """Run statements one after another, and return the rows of each."""
    results = (statement.execute(connection) for statement in statements)
    return [list(result) if result.returns_rows else [] for result in results]


def given_rows(rows: Iterable[dict[str, object]]) -> str:
    """The parameter `:rows`, from which a statement reads its table `{given}`."""
    return orjson.dumps(list(rows)).decode()
