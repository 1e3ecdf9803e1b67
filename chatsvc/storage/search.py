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
from chatsvc.storage.portable import portable
from chatsvc.storage.schema import sessions, turns

SPAN = 2**32
_SPAN = sa.literal_column(str(SPAN), sa.BigInteger)
_index = sa.table("search_index", sa.column("rowid", sa.BigInteger), sa.column("terms"))
_REMOVE = sa.delete(_index).where(_index.c.rowid.between(sa.bindparam("first"), sa.bindparam("last")))
_ADD = portable("INSERT INTO search_index (rowid, terms) VALUES (:rowid, {terms})")
_SQLITE_POSTINGS = sa.text(
    "SELECT rowid FROM search_index WHERE search_index MATCH :term AND rowid > :first AND rowid < :last LIMIT :most"
)
_POSTGRESQL_POSTINGS = portable(
    """SELECT term, ARRAY(SELECT rowid FROM search_index WHERE terms @> ARRAY[term, :session] LIMIT :most)
    FROM unnest({terms}) AS term"""
)
# Under a LIMIT the planner hopes for early hits in a scan, which for a rare term reads the whole table.
_USE_THE_INDEX = portable("SELECT set_config('enable_seqscan', 'off', true)")


def index_turns(connection: sa.Connection, session_key: int, ended: Iterable[tuple[int, str, str]]) -> None:
    """Adds turns that have ended, each given as its number, message and reply."""
    dialect = connection.dialect.name
    if entries := [turn_entry(dialect, session_key, *turn) for turn in cooperatively(ended)]:
        connection.execute(_ADD[dialect], entries)


def turn_entry(dialect: str, session_key: int, number: int, message: str, reply: str) -> dict[str, object]:
    # GIN cannot limit a search to a range of rows as FTS5 does, so there the session is one more term.
    scope = [_session_term(session_key)] if dialect == "postgresql" else []
    return _entry(session_key, number, [*terms(f"{message}\n{reply}"), *scope])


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
    columns = (_index.c.rowid // _SPAN).label("session_key"), (_index.c.rowid % _SPAN).label("number")
    return sa.select(*columns).where(_holds(database, wanted)).subquery()


def session_has(database: Database, wanted: Sequence[str]) -> sa.ColumnElement[bool]:
    """Whether a session's title, or a turn of it that stands, holds every term. It reads no other session's entries."""
    first = sessions.c.key * _SPAN
    its_turn = (turns.c.session_key == sessions.c.key) & (turns.c.number == _index.c.rowid % _SPAN)
    superseded_by = sa.select(turns.c.superseded_by).where(its_turn).correlate_except(turns).scalar_subquery()
    own = (_index.c.rowid >= first) & (_index.c.rowid < first + _SPAN)
    holds = _holds(database, wanted)
    if database.is_postgresql:
        holds = holds.is_(True)  # hides it from GIN, which would list the whole archive's hits for each session
    # Asking for the first hit, not for any, keeps the planner to the session's range of rows.
    hits = sa.select(_index.c.rowid).where(own, holds, superseded_by.is_(None))
    return hits.order_by(_index.c.rowid).limit(1).scalar_subquery().is_not(None)


def postings(database: Database, session_key: int, wanted: Sequence[str], most: int) -> dict[str, list[int] | None]:
    """The turns of one session that hold each term, or None for a term that more than `most` of them hold."""
    first = session_key * SPAN
    found: Mapping[str, Sequence[int]]
    if database.is_postgresql:
        values = {"terms": " ".join(wanted), "session": _session_term(session_key), "most": most + 1}
        found = dict(database.at_once([(_USE_THE_INDEX, {}), (_POSTGRESQL_POSTINGS, values)])[1])
    else:
        with database.read() as connection:
            scope = {"first": first, "last": first + SPAN, "most": most + 1}
            found = {t: connection.scalars(_SQLITE_POSTINGS, {"term": f'"{t}"', **scope}).all() for t in wanted}
    return {term: [row - first for row in rows] if len(rows) <= most else None for term, rows in found.items()}


def _holds(database: Database, wanted: Sequence[str]) -> sa.ColumnElement[bool]:
    if not wanted:
        return sa.false()
    if database.is_postgresql:
        return _index.c.terms.bool_op("@>")(sa.func.string_to_array(" ".join(wanted), " "))
    return sa.literal_column("search_index").bool_op("MATCH")(" ".join(f'"{term}"' for term in wanted))


def _session_term(session_key: int) -> str:
    return f"§{session_key}"


def _entry(session_key: int, number: int, found: Iterable[str]) -> dict[str, object]:
    return {"rowid": session_key * SPAN + number, "terms": " ".join(dict.fromkeys(found))}
