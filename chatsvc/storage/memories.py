"""The store for saved memories."""

import secrets
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import InvalidRequest, NotFound
from chatsvc.domain.memories import MAX_MEMORIES, Memory
from chatsvc.domain.sessions import Session
from chatsvc.storage.quotas import QuotaStore
from chatsvc.storage.search.scrubbing import mark_scrub_due
from chatsvc.storage.sessions import no_such_session
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import memories, sessions, turns

EXPORT_BATCH = 200

_WITH_SOURCE = sa.select(memories, sessions.c.id.label("session_id")).select_from(
    memories.outerjoin(turns).outerjoin(sessions, sessions.c.key == turns.c.session_key)
)
# One that the model saved counts only while its turn is part of a conversation that the user has.
_CURRENT = _WITH_SOURCE.where(
    memories.c.user_id == sa.bindparam("user"), turns.c.superseded_by.is_(None), sessions.c.deleted_at.is_(None)
).order_by(memories.c.created_at, memories.c.id)


def no_such_memory() -> NotFound:
    """The error for a memory that does not exist or is not the caller's."""
    return NotFound("There is no such memory.")


class MemoryStore:
    """Keeps each user's memories. One that several turns have saved has a row for each, and is listed once."""

    def __init__(self, database: Database, quotas: QuotaStore, clock: Clock) -> None:
        self._database = database
        self._quotas = quotas
        self._clock = clock

    def of_user(self, user: str) -> list[Memory]:
        """The user's memories, oldest first."""
        with self._database.read() as connection:
            return _current(connection, user)

    def add(self, user: str, text: str, source: tuple[Session, int] | None = None) -> Memory:
        """Save a memory, or return the one that has this text already. Raises InvalidRequest past the limit."""
        now = self._clock()
        session_id, number = (source[0].id, source[1]) if source else (None, None)
        memory = Memory(f"mem_{secrets.token_hex(8)}", user, text, now, now, session_id, number)
        with self._database.write() as connection:
            self._quotas.lock(connection, f"memories {user}")
            current = _current(connection, user)
            if same := next((it for it in current if it.text == text), None):
                if same.session_id and not source:
                    return self._make_own(connection, same, text)
                if (same.session_id, same.turn) in ((None, None), (session_id, number)):
                    return same
            elif len(current) >= MAX_MEMORIES:
                raise InvalidRequest(f"There are {len(current)} saved memories, which is the limit. Delete one first.")
            if not _insert(connection, memory):
                raise no_such_session()
        return memory

    def change(self, user: str, memory_id: str, text: str) -> Memory:
        """Replace a memory's text. It is then the user's own, and no longer goes with the turn that it came from."""
        with self._database.write() as connection:
            self._quotas.lock(connection, f"memories {user}")
            if not (memory := next((it for it in _current(connection, user) if it.id == memory_id), None)):
                raise no_such_memory()
            return self._make_own(connection, memory, text)

    def delete(self, user: str, memory_id: str | None = None) -> int:
        """Delete one of the user's memories, or all of them, and count the rows deleted."""
        theirs, named = memories.c.user_id == user, memories.alias("named")
        its_text = sa.select(named.c.text).filter_by(id=memory_id, user_id=user).scalar_subquery()
        with self._database.write() as connection:
            return _delete(connection, theirs & (memories.c.text == its_text) if memory_id else theirs)

    def delete_abandoned(self, before: datetime) -> int:
        """Delete the memories that were last changed before this time, of users who have no session."""
        is_abandoned = (memories.c.updated_at < before) & ~sa.exists().where(sessions.c.user_id == memories.c.user_id)
        with self._database.snapshot() as connection:
            if not (ids := connection.scalars(sa.select(memories.c.id).where(is_abandoned).limit(5000)).all()):
                return 0
        with self._database.write() as connection:
            return _delete(connection, memories.c.id.in_(ids) & is_abandoned)

    def iter_all(self, user: str | None) -> Iterator[Memory]:
        """Yield every memory, or all of one user's, including those of turns that are superseded."""
        query = _WITH_SOURCE.where(sessions.c.erasing.is_not(True)).order_by(memories.c.id).limit(EXPORT_BATCH)
        query, last = query.where(memories.c.user_id == user) if user else query, ""
        while True:
            with self._database.read() as connection:
                if not (rows := connection.execute(query.where(memories.c.id > last)).all()):
                    return
            yield from map(_from_row, rows)
            last = rows[-1].id

    def restore(self, memory: Memory) -> bool:
        """Store an exported memory, unless it is here already. Raises ValueError if the turn that it names is not."""
        with self._database.write() as connection:
            self._quotas.lock(connection, f"memories {memory.user}")
            if connection.scalar(sa.select(memories.c.id).filter_by(id=memory.id)):
                return False
            if not _insert(connection, memory):
                raise ValueError(f"the memory was saved in {memory.session_id}, and its user has no such turn here")
        return True

    def _make_own(self, connection: sa.Connection, memory: Memory, text: str) -> Memory:
        change = sa.update(memories).filter_by(id=memory.id).returning(memories)
        change = change.values(text=text, updated_at=self._clock(), session_key=None, number=None)
        if not (row := connection.execute(change).first()):
            raise no_such_memory()
        is_copy = (memories.c.user_id == memory.user) & (memories.c.text == memory.text) & (memories.c.id != memory.id)
        _delete(connection, is_copy)
        mark_scrub_due(connection)
        return _from_row(row)


def _current(connection: sa.Connection, user: str) -> list[Memory]:
    by_text: dict[str, Memory] = {}
    for row in connection.execute(_CURRENT, {"user": user}):
        by_text.setdefault(row.text, _from_row(row))
    return list(by_text.values())


def _delete(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> int:
    if count := connection.execute(sa.delete(memories).where(condition)).rowcount:
        mark_scrub_due(connection)
    return count


def _insert(connection: sa.Connection, memory: Memory) -> bool:
    """Returns False if the memory names a turn that its user does not have."""
    key = None
    if memory.session_id:
        source = sa.select(sessions.c.key).filter_by(id=memory.session_id, user_id=memory.user, erasing=False)
        source = source.where(sessions.c.turn_count >= memory.turn).with_for_update(key_share=True)
        if not (key := connection.scalar(source)):
            return False
    own = {name: value for name, value in asdict(memory).items() if name in memories.c}
    connection.execute(sa.insert(memories).values(**own, user_id=memory.user, session_key=key, number=memory.turn))
    return True


def _from_row(row: Any) -> Memory:
    session_id = getattr(row, "session_id", None)
    return Memory(row.id, row.user_id, row.text, row.created_at, row.updated_at, session_id, row.number)
