"""Reads and writes all the rows of a session, as they are."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from chatsvc.domain import Session
from chatsvc.storage import search
from chatsvc.storage.database import Database
from chatsvc.storage.schema import frames, holds_its_key, sessions, summaries, turns
from chatsvc.storage.sessions import new_version, reserve_id

Row = Mapping[str, Any]
BATCH = 500


@dataclass(frozen=True)
class SessionRows:
    session: Row
    turns: Sequence[Row]
    summaries: Sequence[Row]
    frames: Sequence[Row]


def read_sessions(database: Database, wanted: Sequence[Session]) -> list[SessionRows]:
    """All as of one moment, so that no turn refers to a summary or a later turn that is missing."""
    keys = [session.key for session in wanted]
    with database.snapshot() as connection:
        found = connection.execute(sa.select(sessions).where(sessions.c.key.in_(keys), ~sessions.c.erasing))
        heads = {row["key"]: dict(row) for row in found.mappings()}
        children = [_by_session(connection, table, keys) for table in (turns, summaries, frames)]
    return [SessionRows(heads[key], *(rows[key] for rows in children)) for key in keys if key in heads]


def restore_session(database: Database, rows: SessionRows) -> bool:
    """Stores all of a session or nothing. False if its ID is taken."""
    head = rows.session
    with database.write() as connection:
        reserve_id(connection, head["id"])  # also makes two imports of one session take turns
        if connection.scalar(sa.select(sa.exists().where(sessions.c.id == head["id"]))):
            return False
        key = connection.execute(
            sa.insert(sessions).returning(sessions.c.key), {**head, "version": new_version()}
        ).scalar_one()
        search.index_session(connection, key, head["title"], head["metadata"])
        for first in range(0, len(rows.turns), BATCH):
            batch = _with_free_keys(connection, head["user_id"], rows.turns[first : first + BATCH])
            connection.execute(
                sa.insert(turns), [{**row, "session_key": key, "user_id": head["user_id"]} for row in batch]
            )
            search.index_turns(connection, key, ((row["number"], row["message"], row["reply"]) for row in batch))
        for table, children in ((summaries, rows.summaries), (frames, rows.frames)):
            if children:
                connection.execute(sa.insert(table), [{**row, "session_key": key} for row in children])
    return True


def _by_session(connection: sa.Connection, table: sa.Table, keys: Sequence[int]) -> Mapping[int, list[Row]]:
    grouped = defaultdict[int, list[Row]](list)
    query = sa.select(table).where(table.c.session_key.in_(keys)).order_by(*table.primary_key)
    for row in connection.execute(query).mappings():
        grouped[row["session_key"]].append(dict(row))
    return grouped


def _with_free_keys(connection: sa.Connection, user: str, batch: Sequence[Row]) -> Sequence[Row]:
    """An idempotency key that the user has here already stays with the turn that has it."""
    if not (keys := [row["idempotency_key"] for row in batch if row["idempotency_key"]]):
        return batch
    held = (turns.c.user_id == user) & turns.c.idempotency_key.in_(keys) & holds_its_key
    taken, freed = set(connection.scalars(sa.select(turns.c.idempotency_key).where(held))), []
    for row in batch:
        counts = row["status"] != "failed"
        freed.append({**row, "idempotency_key": None} if counts and row["idempotency_key"] in taken else row)
        if counts:
            taken.add(row["idempotency_key"])
    return freed
