"""The full-text index that recall and search share: FTS5 on SQLite, GIN on PostgreSQL.

Terms come from one analyser, so both databases find the same. An entry's `rowid` is its session's key times 2**32
plus its turn's number; number 0 holds the session's title and metadata.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from chatsvc.cooperation import cooperatively
from chatsvc.domain import digest
from chatsvc.prompts.analyser import terms
from chatsvc.storage.database import Database

SPAN = 2**32
_index = sa.table("search_index", sa.column("rowid", sa.BigInteger), sa.column("terms"))
_REMOVE = sa.delete(_index).where(_index.c.rowid.between(sa.bindparam("first"), sa.bindparam("last")))
_ADD = {
    "sqlite": sa.text("INSERT INTO search_index (rowid, terms) VALUES (:rowid, :terms)"),
    "postgresql": sa.text("INSERT INTO search_index (rowid, terms) VALUES (:rowid, string_to_array(:terms, ' '))"),
}
_SQLITE_POSTINGS = sa.text(
    "SELECT rowid FROM search_index WHERE search_index MATCH :term AND rowid > :first AND rowid < :last LIMIT :most"
)
_POSTGRESQL_POSTINGS = sa.text(
    """SELECT term, ARRAY(SELECT rowid FROM search_index WHERE terms @> ARRAY[term, :session] LIMIT :most)
    FROM unnest(string_to_array(:terms, ' ')) AS term"""
)


def index_turns(connection: sa.Connection, session_key: int, turns: Iterable[tuple[int, str, str]]) -> None:
    """Adds turns that have ended, each given as its number, message and reply."""
    # GIN cannot limit a search to a range of rows as FTS5 does, so there the session is one more term.
    scope = [_session_term(session_key)] if connection.dialect.name == "postgresql" else []
    entries = [
        _entry(session_key, number, [*terms(f"{message}\n{reply}"), *scope])
        for number, message, reply in cooperatively(turns)
    ]
    if entries:
        connection.execute(_ADD[connection.dialect.name], entries)


def index_session(connection: sa.Connection, session_key: int, title: str | None, metadata: Mapping[str, Any]) -> None:
    connection.execute(_REMOVE, {"first": session_key * SPAN, "last": session_key * SPAN})
    values = (
        metadata_term(name, value if isinstance(value, str) else json.dumps(value)) for name, value in metadata.items()
    )
    if found := [*terms(title or ""), *values]:
        connection.execute(_ADD[connection.dialect.name], _entry(session_key, 0, found))


def unindex(connection: sa.Connection, session_key: int, first: int) -> int:
    """Removes a session's entries from number `first` on, and returns how many there were."""
    return connection.execute(
        _REMOVE, {"first": session_key * SPAN + first, "last": (session_key + 1) * SPAN - 1}
    ).rowcount


def search_terms(text: str) -> list[str]:
    return list(dict.fromkeys(terms(text)))


def metadata_term(name: str, value: str) -> str:
    return f"¶{digest(json.dumps([name, value]))[:20]}"


def entries_with(database: Database, wanted: Sequence[str]) -> sa.Subquery:
    """The `session_key` and `number` of the entries that hold every term. No terms, no entries."""
    if not wanted:
        condition: sa.ColumnElement[bool] = sa.false()
    elif database.is_postgresql:
        condition = _index.c.terms.bool_op("@>")(sa.func.string_to_array(" ".join(wanted), " "))
    else:
        condition = sa.literal_column("search_index").bool_op("MATCH")(" ".join(f'"{term}"' for term in wanted))
    span = sa.literal_column(str(SPAN), sa.BigInteger)
    columns = (_index.c.rowid // span).label("session_key"), (_index.c.rowid % span).label("number")
    return sa.select(*columns).where(condition).subquery()


def postings(database: Database, session_key: int, wanted: Sequence[str], most: int) -> dict[str, list[int] | None]:
    """The turns of one session that hold each term, or None for a term that more than `most` of them hold."""
    first = session_key * SPAN
    found: Mapping[str, Sequence[int]]
    if database.is_postgresql:
        with database.write() as connection:
            # Under a LIMIT the planner hopes for early hits in a scan, which for a rare term reads the whole table.
            connection.exec_driver_sql("SET LOCAL enable_seqscan = off; SET LOCAL jit = off")
            values = {"terms": " ".join(wanted), "session": _session_term(session_key), "most": most + 1}
            found = {row[0]: row[1] for row in connection.execute(_POSTGRESQL_POSTINGS, values)}
    else:
        with database.read() as connection:
            scope = {"first": first, "last": first + SPAN, "most": most + 1}
            found = {t: connection.scalars(_SQLITE_POSTINGS, {"term": f'"{t}"', **scope}).all() for t in wanted}
    return {term: [row - first for row in rows] if len(rows) <= most else None for term, rows in found.items()}


def _session_term(session_key: int) -> str:
    return f"§{session_key}"


def _entry(session_key: int, number: int, found: Iterable[str]) -> dict[str, object]:
    return {"rowid": session_key * SPAN + number, "terms": " ".join(dict.fromkeys(found))}
