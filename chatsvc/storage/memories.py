"""The store for saved memories."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from datetime import datetime
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively
from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import InvalidRequest, NotFound
from chatsvc.domain.lifecycle import Forgotten
from chatsvc.domain.memories import MAX_MEMORIES, Memory, wording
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
    """Keeps each user's memories. One that several turns have saved has a row for each, and the last is listed."""

    def __init__(self, database: Database, quotas: QuotaStore, clock: Clock) -> None:
        self._database = database
        self._quotas = quotas
        self._clock = clock

    def of_user(self, user: str, end: tuple[str, int] = ("", 0)) -> list[Memory]:
        """The user's memories, oldest first, without those saved in the session that `end` names from that turn on."""
        with self._database.read() as connection:
            return _current(connection, user, end)

    def get(self, memory_id: str) -> Memory | None:
        """Any user's memory."""
        with self._database.read() as connection:
            row = connection.execute(_WITH_SOURCE.where(memories.c.id == memory_id)).first()
        return _from_row(row) if row else None

    def add(
        self, user: str, text: str, source: tuple[Session, int] | None = None, replacing: Memory | None = None
    ) -> Memory:
        """Save a memory, or return the one that has this text already. Raises InvalidRequest past the limit."""
        now = self._clock()
        session_id, number = (source[0].id, source[1]) if source else (None, None)
        memory = Memory(f"mem_{secrets.token_hex(8)}", user, text, now, now, session_id, number)
        with self._database.write() as connection:
            self._quotas.lock(connection, f"memories {user}")
            if replacing:
                _delete(connection, memories.c.id.in_([it.id for it in _copies(connection, user, replacing.text)]))
            current = _current(connection, user)
            if same := next((it for it in current if wording(it.text) == wording(text)), None):
                if not source:
                    return self._make_own(connection, same, text) if same.session_id else same
                if (same.session_id, same.turn) in ((None, None), (session_id, number)):
                    connection.execute(sa.update(memories).filter_by(id=same.id).values(updated_at=now))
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
            if not (row := connection.execute(_CURRENT.where(memories.c.id == memory_id), {"user": user}).first()):
                raise no_such_memory()
            return self._make_own(connection, _from_row(row), text)

    def delete(self, user: str, text: str | None = None) -> int:
        """Delete the user's memory with this text, or all of them, and count the rows deleted."""
        with self._database.write() as connection:
            if text is None:
                return _delete(connection, memories.c.user_id == user)
            self._quotas.lock(connection, f"memories {user}")
            return _delete(connection, memories.c.id.in_([it.id for it in _copies(connection, user, text)]))

    def sources(self, user: str, text: str) -> list[tuple[str, int]]:
        """The session ID and number of each turn in which the model saved this text."""
        with self._database.read() as connection:
            return [(it.session_id, it.number) for it in _copies(connection, user, text) if it.session_id]

    def forget_turns(self, user: str, forgotten: Mapping[tuple[str, int], Forgotten]) -> None:
        """Keep these from being quoted again. The count of rewrites makes indexes and hot copies stale."""
        for session_id, its_turns in cooperatively(groupby(sorted(forgotten), lambda it: it[0])):
            count = sa.update(sessions).filter_by(id=session_id, user_id=user).values(rewrites=sessions.c.rewrites + 1)
            with self._database.write() as connection:
                if key := connection.scalar(count.returning(sessions.c.key)):
                    mark = sa.update(turns).filter_by(session_key=key, number=sa.bindparam("turn"))
                    marks = [{"turn": it[1], "forgotten": forgotten[it]} for it in its_turns]
                    connection.execute(mark.where(turns.c.forgotten.is_distinct_from("turn")), marks)

    def forgotten_turns(self, user: str) -> dict[tuple[str, int], Forgotten]:
        """What is forgotten of the user's turns, by session ID and number."""
        query = sa.select(sessions.c.id, turns.c.number, turns.c.forgotten).join_from(turns, sessions)
        query = query.where(turns.c.user_id == user, turns.c.forgotten.is_not(None))
        with self._database.read() as connection:
            return {(it[0], it[1]): it[2] for it in connection.execute(query)}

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
        copies = {it.id for either in (memory.text, text) for it in _copies(connection, memory.user, either)}
        _delete(connection, memories.c.id.in_(copies - {memory.id}))
        mark_scrub_due(connection)
        return _from_row(row)


def _current(connection: sa.Connection, user: str, end: tuple[str, int] = ("", 0)) -> list[Memory]:
    rows = [it for it in connection.execute(_CURRENT, {"user": user}) if it.session_id != end[0] or it.number < end[1]]
    last = {wording(row.text): row.id for row in rows}
    return [_from_row(row) for row in rows if last[wording(row.text)] == row.id]


def _copies(connection: sa.Connection, user: str, text: str) -> list[Any]:
    """The rows with this wording, including those of turns that are superseded."""
    rows = connection.execute(_WITH_SOURCE.where(memories.c.user_id == user))
    return [row for row in rows if wording(row.text) == wording(text)]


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
