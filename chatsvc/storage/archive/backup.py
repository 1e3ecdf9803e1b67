"""Reads and restores all the rows of a session, for the JSONL export."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively
from chatsvc.domain.lifecycle import is_final_for_key
from chatsvc.domain.parts import dump_content
from chatsvc.domain.sessions import Session
from chatsvc.storage.bulk import BATCH_ROWS, Row, Write, analyse_turns, batches_of, insert_rows, turn_batches
from chatsvc.storage.files import attach_files
from chatsvc.storage.search import index as search_index
from chatsvc.storage.sessions import new_cache_token, reserve_id
from chatsvc.storage.sql.database import SNAPSHOT_SECONDS, Conflict, Database
from chatsvc.storage.sql.schema import (
    api_keys,
    cases,
    holds_idempotency_key,
    ledger,
    notes,
    prompt_formats,
    sessions,
    summaries,
    turns,
)
from chatsvc.storage.transcripts import TranscriptStore
from chatsvc.storage.turns.rows import LARGE_PARTS, load_parts

WholeTable = Literal["api_keys", "ledger"]
_WHOLE_TABLES = {"api_keys": api_keys, "ledger": ledger}


@dataclass(frozen=True)
class SessionRows:
    """A session's row, and its rows in the other tables."""

    session: Row
    turns: Sequence[Row]
    summaries: Sequence[Row]
    prompt_formats: Sequence[Row]
    notes: Sequence[Row] = ()
    cases: Sequence[Row] = ()


def read_sessions(database: Database, wanted: Sequence[Session]) -> list[SessionRows]:
    """Read sessions as of one moment, so that no turn refers to a summary or another turn that is missing."""
    keys = [session.key for session in wanted]
    with database.snapshot(SNAPSHOT_SECONDS) as connection:
        found = connection.execute(sa.select(sessions).where(sessions.c.key.in_(keys), ~sessions.c.erasing))
        heads = {row["key"]: dict(row) for row in found.mappings()}
        children = [_by_session(connection, table, keys) for table in (turns, summaries, prompt_formats, notes, cases)]
    return [SessionRows(heads[key], *(rows[key] for rows in children)) for key in keys if key in heads]


def restore_session(transcripts: TranscriptStore, rows: SessionRows) -> bool:
    """Store a session whole or not at all. Returns False, having stored nothing, if its ID is taken.

    The files that its turns use must be stored already.
    """
    head = rows.session

    def insert_session(connection: sa.Connection) -> int:
        reserve_id(connection, head["id"])  # its row lock also serialises two imports of one session
        if connection.scalar(sa.select(sa.exists().where(sessions.c.id == head["id"]))):
            raise Conflict
        insert = sa.insert(sessions).returning(sessions.c.key)
        values = {**head, "version": new_cache_token()}
        namesake = sa.select(sessions.c.key).filter_by(user_id=head["user_id"], client_id=head["client_id"])
        if head["client_id"] and connection.scalar(namesake):
            values["client_id"] = None
        key: int = connection.execute(insert, values).scalar_one()
        search_index.index_session(connection, key, head["title"], head["metadata"])
        return key

    def parts() -> Iterator[Write]:
        for batch in turn_batches(rows.turns):
            yield partial(insert_turns, batch, analyse_turns(batch))
        for table, children in (
            (summaries, rows.summaries),
            (prompt_formats, rows.prompt_formats),
            (notes, rows.notes),
            (cases, rows.cases),
        ):
            yield from (partial(insert_rows, table, batch) for batch in batches_of(children, lambda row: len(str(row))))

    def insert_turns(
        batch: Sequence[Row], terms: Mapping[int, search_index.Analysis], connection: sa.Connection, key: int
    ) -> None:
        owned = [{**row, "user_id": head["user_id"]} for row in _without_taken_keys(connection, head["user_id"], batch)]
        insert_rows(turns, owned, connection, key)
        attach_files(connection, key, batch)
        search_index.add_entries(connection, key, terms)

    try:
        transcripts.write_session(insert_session, parts(), deleted_at=head["deleted_at"])
    except Conflict:
        return False
    return True


def iter_rows(database: Database, table: WholeTable) -> Iterator[Row]:
    """Yield all the rows of a table that belongs to no session. No connection is held between batches."""
    key = sorted(_WHOLE_TABLES[table].primary_key, key=lambda column: column.name != "period")  # the ledger by time
    query = page = sa.select(_WHOLE_TABLES[table]).order_by(*key).limit(BATCH_ROWS)
    while True:
        with database.read() as connection:
            if not (rows := [row._asdict() for row in connection.execute(page)]):
                return
        yield from rows
        page = query.where(sa.tuple_(*key) > sa.tuple_(*(rows[-1][it.name] for it in key)))


def restore_row(database: Database, table: WholeTable, row: Row) -> bool:
    """Returns False, having changed nothing, if a row with its key is here already."""
    try:
        with database.write() as connection:
            connection.execute(sa.insert(_WHOLE_TABLES[table]).values(**row))
    except sa.exc.IntegrityError:
        return False
    return True


def _by_session(connection: sa.Connection, table: sa.Table, keys: Sequence[int]) -> Mapping[int, list[Row]]:
    grouped = defaultdict[int, list[Row]](list)
    query = sa.select(table, LARGE_PARTS) if table is turns else sa.select(table)
    for row in cooperatively(
        connection.execute(query.where(table.c.session_key.in_(keys)).order_by(*table.primary_key))
    ):
        whole = {"parts": dump_content(load_parts(row))} if getattr(row, "large_parts", None) else {}
        grouped[row.session_key].append(row._asdict() | whole)
    return grouped


def _without_taken_keys(connection: sa.Connection, user: str, batch: Sequence[Row]) -> Sequence[Row]:
    """Clear each idempotency key that another of the user's turns already has."""
    if not (keys := [row["idempotency_key"] for row in batch if row["idempotency_key"]]):
        return batch
    held = (turns.c.user_id == user, turns.c.idempotency_key.in_(keys), holds_idempotency_key)
    taken, freed = set(connection.scalars(sa.select(turns.c.idempotency_key).where(*held))), []
    for row in batch:
        holds_key = is_final_for_key(row["status"], row["used_tools"])
        freed.append({**row, "idempotency_key": None} if holds_key and row["idempotency_key"] in taken else row)
        if holds_key:
            taken.add(row["idempotency_key"])
    return freed
