"""Writes the search index, and the passages that recall reads. Both are derived from the turns.

The index is FTS5 on SQLite and GIN on PostgreSQL, with one entry for each turn. Its `rowid` is the session's key times
2**32 plus the turn's number, so a session's entries form one range. Number 0 holds the session's title and metadata.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from chatsvc.domain.parts import Content, files_of, for_prompts, quotable_tools, without_private_results
from chatsvc.domain.text import digest
from chatsvc.storage.search.passages import pack_turn
from chatsvc.storage.search.stemming import detect_language
from chatsvc.storage.search.terms import PREFIX_CHARS, index_terms
from chatsvc.storage.sql.schema import passages, turns
from chatsvc.storage.sql.statements import Statement

ROWS_PER_SESSION = 2**32
# Only this much of a turn's tool calls and results can be searched and recalled.
MAX_TOOL_CHARS = 50_000
ROWS_PER_SESSION_SQL = sa.literal_column(str(ROWS_PER_SESSION), sa.BigInteger)
entries = sa.table("search_index", sa.column("rowid", sa.BigInteger), sa.column("terms"))
_REMOVE = sa.delete(entries).where(entries.c.rowid.between(sa.bindparam("first"), sa.bindparam("last")))
_ADD = Statement("INSERT INTO search_index (rowid, terms) VALUES (:rowid, {terms})")


class Analysis(NamedTuple):
    """What is stored so that a turn can be found."""

    terms: list[str]
    passages: bytes


def analyse_turn(message: str, reply: str, content: Content = ()) -> Analysis:
    """Analyse a turn's two texts, its files' names and its tool calls, but never its reasoning.

    This can be slow, so do it outside any transaction.
    """
    sides = [message, reply, quotable_tools(held := for_prompts(content))[:MAX_TOOL_CHARS]]
    # Users search this index too, so it would tell them which words a private result has.
    tools = sides[2] if (public := without_private_results(held)) is held else quotable_tools(public)[:MAX_TOOL_CHARS]
    language = detect_language(message, reply)
    text = "\n".join([message, reply, tools, *(file.name for file in files_of(content))])
    return Analysis(index_terms(text, language), pack_turn(sides, language))


def turn_entry(dialect: str, session_key: int, number: int, analysis: Analysis) -> dict[str, object]:
    """The `rowid` and `terms` of a turn's entry."""
    terms = _with_beginnings(analysis.terms) if dialect == "postgresql" else analysis.terms
    return {"rowid": session_key * ROWS_PER_SESSION + number, "terms": " ".join(terms)}


def add_entries(connection: sa.Connection, session_key: int, by_number: Mapping[int, Analysis]) -> None:
    """Index turns that have ended."""
    if not by_number:
        return
    dialect = connection.dialect.name
    connection.execute(_ADD.by_dialect[dialect], [turn_entry(dialect, session_key, *it) for it in by_number.items()])
    rows = [{"session_key": session_key, "number": number, "data": it.passages} for number, it in by_number.items()]
    connection.execute(sa.insert(passages), rows)


def read_entries(connection: sa.Connection, session_key: int, numbers: Collection[int]) -> dict[int, Analysis]:
    """The analysis that is stored for each of these turns that has one."""
    rowids = [session_key * ROWS_PER_SESSION + number for number in numbers]
    found = connection.execute(sa.select(entries.c.rowid, entries.c.terms).where(entries.c.rowid.in_(rowids)))
    terms = {rowid % ROWS_PER_SESSION: it.split() if isinstance(it, str) else it for rowid, it in found}
    packed = sa.select(passages.c.number, passages.c.data).filter_by(session_key=session_key)
    rows = connection.execute(packed.where(passages.c.number.in_(terms)))
    return {number: Analysis([it for it in terms[number] if not it.endswith("…")], data) for number, data in rows}


def replace_entries(connection: sa.Connection, session_key: int, by_number: Mapping[int, Analysis]) -> None:
    """Index turns that may have entries already. Their vectors are deleted with their old passages."""
    if rowids := [session_key * ROWS_PER_SESSION + number for number in by_number]:
        connection.execute(_REMOVE, [{"first": rowid, "last": rowid} for rowid in rowids])
        connection.execute(
            sa.delete(passages).filter_by(session_key=session_key).where(passages.c.number.in_(by_number))
        )
        add_entries(connection, session_key, by_number)


def is_indexed() -> sa.ColumnElement[bool]:
    """A condition on `turns`: the turn has an entry, made by today's analysis."""
    return sa.exists().where(passages.c.session_key == turns.c.session_key, passages.c.number == turns.c.number)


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
    terms = _with_beginnings(index_terms(title, detect_language(title))) if title else []
    return {"rowid": session_key * ROWS_PER_SESSION, "terms": " ".join([*terms, *values])}


def remove_entries(connection: sa.Connection, session_key: int, first: int) -> int:
    """Remove a session's entries from number `first` on, and return how many there were."""
    return connection.execute(
        _REMOVE, {"first": session_key * ROWS_PER_SESSION + first, "last": (session_key + 1) * ROWS_PER_SESSION - 1}
    ).rowcount


def metadata_term(name: str, value: str) -> str:
    """The one term that stands for an entry of metadata, so that it is matched exactly."""
    return f"¶{digest(json.dumps([name, value]))[:20]}"


def beginning_term(word: str) -> str:
    """GIN cannot look up a prefix, so on PostgreSQL the first letters of each longer word are a term too."""
    return f"{word[:PREFIX_CHARS]}…"


def _with_beginnings(terms: Sequence[str]) -> list[str]:
    beginnings = {beginning_term(it) for it in terms if len(it) > PREFIX_CHARS and it[:PREFIX_CHARS].isalpha()}
    return [*terms, *beginnings]
