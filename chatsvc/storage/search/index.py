"""The full-text index: FTS5 on SQLite, GIN on PostgreSQL. Both get the same terms, so both find the same.

There is one entry for each turn. Its `rowid` is the session's key times 2**32 plus the turn's number, so a session's
entries form one range. Number 0 holds the session's title and metadata.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from chatsvc.domain.parts import Content, files_of, tool_transcript
from chatsvc.domain.text import digest
from chatsvc.storage.search.analysis import analyse
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import sessions, turns
from chatsvc.storage.sql.statements import Statement

ROWS_PER_SESSION = 2**32
# Only this much of a turn's tool calls and results can be searched and recalled.
MAX_TOOL_CHARS = 50_000
_ROWS_PER_SESSION = sa.literal_column(str(ROWS_PER_SESSION), sa.BigInteger)
_index = sa.table("search_index", sa.column("rowid", sa.BigInteger), sa.column("terms"))
_REMOVE = sa.delete(_index).where(_index.c.rowid.between(sa.bindparam("first"), sa.bindparam("last")))
_ADD = Statement("INSERT INTO search_index (rowid, terms) VALUES (:rowid, {terms})")
_SQLITE_POSTINGS = sa.text(
    "SELECT rowid FROM search_index WHERE search_index MATCH :term AND rowid > :first AND rowid < :last LIMIT :limit"
)
_POSTGRESQL_POSTINGS = Statement(
    """SELECT term, ARRAY(SELECT rowid FROM search_index WHERE terms @> ARRAY[term, :session] LIMIT :limit)
    FROM unnest({terms}) AS term"""
)
# With a LIMIT, the planner may choose a sequential scan in the hope of early hits. For a rare term it reads everything.
_USE_THE_INDEX = Statement(
    "SELECT set_config('enable_seqscan', 'off', true) AS seqscan, set_config('jit', 'off', true) AS jit"
)


def turn_terms(message: str, reply: str, content: Content = ()) -> str:
    """A turn's distinct terms, separated by spaces. This can be slow, so do it outside any transaction.

    They come from its two texts, its files' names and its tool calls, and never from its reasoning.
    """
    texts = [message, reply, *(file.name for file in files_of(content)), tool_transcript(content)[:MAX_TOOL_CHARS]]
    return " ".join(dict.fromkeys(analyse("\n".join(texts))))


def turn_entry(dialect: str, session_key: int, number: int, terms: str) -> dict[str, object]:
    """The `rowid` and `terms` of a turn's entry."""
    # GIN cannot limit a search to a range of rows as FTS5 can, so on PostgreSQL the session is indexed as a term.
    scoped = f"{terms} {_session_term(session_key)}".lstrip() if dialect == "postgresql" else terms
    return {"rowid": session_key * ROWS_PER_SESSION + number, "terms": scoped}


def add_entries(connection: sa.Connection, session_key: int, terms_by_number: Mapping[int, str]) -> None:
    """Index turns that have ended, given their `turn_terms`."""
    dialect = connection.dialect.name
    if entries := [turn_entry(dialect, session_key, number, terms) for number, terms in terms_by_number.items()]:
        connection.execute(_ADD.by_dialect[dialect], entries)


def replace_entry(connection: sa.Connection, session_key: int, number: int, terms: str) -> None:
    """Index a turn that may have an entry already, from when it last stopped running."""
    rowid = session_key * ROWS_PER_SESSION + number
    connection.execute(_REMOVE, {"first": rowid, "last": rowid})
    add_entries(connection, session_key, {number: terms})


def is_indexed() -> sa.ColumnElement[bool]:
    """A condition on `turns`: the turn has an entry."""
    return sa.exists().where(_index.c.rowid == turns.c.session_key * _ROWS_PER_SESSION + turns.c.number)


def index_session(connection: sa.Connection, session_key: int, title: str | None, metadata: Mapping[str, Any]) -> None:
    """Replace the entry for a session's title and metadata."""
    connection.execute(_REMOVE, {"first": session_key * ROWS_PER_SESSION, "last": session_key * ROWS_PER_SESSION})
    if (entry := session_entry(session_key, title, metadata))["terms"]:
        connection.execute(_ADD.by_dialect[connection.dialect.name], entry)


def session_entry(session_key: int, title: str | None, metadata: Mapping[str, Any]) -> dict[str, object]:
    """The `rowid` and `terms` of the entry for a session's title and metadata."""
    values = (
        metadata_term(name, value if isinstance(value, str) else json.dumps(value)) for name, value in metadata.items()
    )
    return {"rowid": session_key * ROWS_PER_SESSION, "terms": " ".join(dict.fromkeys([*analyse(title or ""), *values]))}


def remove_entries(connection: sa.Connection, session_key: int, first: int) -> int:
    """Remove a session's entries from number `first` on, and return how many there were."""
    return connection.execute(
        _REMOVE, {"first": session_key * ROWS_PER_SESSION + first, "last": (session_key + 1) * ROWS_PER_SESSION - 1}
    ).rowcount


def distinct_terms(text: str) -> list[str]:
    """The terms to look up for a search."""
    return list(dict.fromkeys(analyse(text)))


def metadata_term(name: str, value: str) -> str:
    """The one term that stands for an entry of metadata, so that it is matched exactly."""
    return f"¶{digest(json.dumps([name, value]))[:20]}"


def matching_entries(database: Database, terms: Sequence[str]) -> sa.Subquery:
    """A subquery of the `session_key` and `number` of the entries that contain all terms. No terms match nothing."""
    columns = (
        (_index.c.rowid // _ROWS_PER_SESSION).label("session_key"),
        (_index.c.rowid % _ROWS_PER_SESSION).label("number"),
    )
    return sa.select(*columns).where(_contains_all(database, terms)).subquery()


def session_matches(database: Database, terms: Sequence[str]) -> sa.ColumnElement[bool]:
    """A condition on `sessions`: its title, or a turn that is not superseded, contains all terms.

    It reads only that session's entries.
    """
    first = sessions.c.key * _ROWS_PER_SESSION
    its_turn = (turns.c.session_key == sessions.c.key) & (turns.c.number == _index.c.rowid % _ROWS_PER_SESSION)
    superseded_by = sa.select(turns.c.superseded_by).where(its_turn).correlate_except(turns).scalar_subquery()
    own = (_index.c.rowid >= first) & (_index.c.rowid < first + _ROWS_PER_SESSION)
    matches = _contains_all(database, terms)
    if database.is_postgresql:
        # IS TRUE keeps the planner from using GIN, which would list the whole archive's hits for each session.
        matches = matches.is_(True)
    # Asking for the first hit, and not with EXISTS, makes the planner scan only the session's range of rows.
    hits = sa.select(_index.c.rowid).where(own, matches, superseded_by.is_(None))
    return hits.order_by(_index.c.rowid).limit(1).scalar_subquery().is_not(None)


def sessions_matching(database: Database, terms: Sequence[str]) -> sa.ColumnElement[bool]:
    """The same condition as `session_matches`, but it searches the whole index once, and not each session's part."""
    hits = matching_entries(database, terms)
    its_turn = (turns.c.session_key == hits.c.session_key) & (turns.c.number == hits.c.number)
    superseded_by = sa.select(turns.c.superseded_by).where(its_turn).correlate_except(turns).scalar_subquery()
    return sessions.c.key.in_(sa.select(hits.c.session_key).where(superseded_by.is_(None)))


def postings(database: Database, session_key: int, terms: Sequence[str], limit: int) -> dict[str, list[int] | None]:
    """The numbers of a session's turns that contain each term, or None for a term that is in more than `limit`."""
    first = session_key * ROWS_PER_SESSION
    found: Mapping[str, Sequence[int]]
    if database.is_postgresql:
        query = _POSTGRESQL_POSTINGS.bind(terms=" ".join(terms), session=_session_term(session_key), limit=limit + 1)
        found = dict(database.execute_batch([_USE_THE_INDEX.bind(), query])[1])
    else:
        with database.read() as connection:
            scope = {"first": first, "last": first + ROWS_PER_SESSION, "limit": limit + 1}
            found = {t: connection.scalars(_SQLITE_POSTINGS, {"term": f'"{t}"', **scope}).all() for t in terms}
    return {term: [row - first for row in rows] if len(rows) <= limit else None for term, rows in found.items()}


def _contains_all(database: Database, terms: Sequence[str]) -> sa.ColumnElement[bool]:
    if not terms:
        return sa.false()
    if database.is_postgresql:
        return _index.c.terms.bool_op("@>")(sa.func.string_to_array(" ".join(terms), " "))
    return sa.literal_column("search_index").bool_op("MATCH")(" ".join(f'"{term}"' for term in terms))


def _session_term(session_key: int) -> str:
    return f"§{session_key}"
