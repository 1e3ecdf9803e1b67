"""The store for writes of many turns at once: import, fork and erase."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from typing import Any

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively
from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import SessionBusy
from chatsvc.domain.sessions import Erased, Session
from chatsvc.domain.turns import PastTurn
from chatsvc.storage.history import VALID_SUMMARIES
from chatsvc.storage.search import index as search_index
from chatsvc.storage.search.scrubbing import mark_scrub_due
from chatsvc.storage.sessions import SessionStore, new_version, no_such_session, set_default_title
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import is_running, is_usable, sessions, summaries, turns

BATCH = 500


@dataclass(frozen=True)
class CountedTurn:
    """A turn to import, with its token count and the name of the counter, if those are known."""

    turn: PastTurn
    tokens: int | None = None
    counted_by: str | None = None


class TranscriptStore:
    """Creates, extends, copies and erases whole conversations."""

    def __init__(self, database: Database, session_store: SessionStore, clock: Clock) -> None:
        self._database = database
        self._sessions = session_store
        self._clock = clock

    def create(
        self, user: str, profile: str, title: str | None, metadata: Mapping[str, Any], past: Sequence[CountedTurn] = ()
    ) -> Session:
        """Create a session with these turns, in one transaction."""
        with self._database.write() as connection:
            session = self._sessions.create(connection, user, profile, title, metadata)
            return self._append(connection, session, past) if past else session

    def append(self, session: Session, past: Sequence[CountedTurn]) -> Session:
        """Add turns at the end of a session. Raises SessionBusy if it has a running turn."""
        with self._database.write() as connection:
            return self._append(connection, session, past)

    def fork(self, source: Session, through: int) -> Session:
        """Copy the usable turns up to `through`, and their summaries, into a new session. They are numbered from 1."""
        with self._database.write() as connection:
            # Lock the source, so that no edit or erasure changes it during the copy.
            source_row = sa.select(sessions.c.window_start).filter_by(key=source.key, deleted_at=None)
            if (window_start := connection.scalar(source_row.with_for_update(key_share=True))) is None:
                raise no_such_session()
            fork = self._sessions.create(connection, source.user, source.profile, source.title, source.metadata)
            numbers = self._copy_turns(connection, source, fork, through)
            kept = connection.execute(VALID_SUMMARIES, {"key": source.key, "before": through + 1})
            copies = [
                {
                    "session_key": fork.key,
                    "through": numbers[row.through],
                    "text": row.text,
                    "created_at": row.created_at,
                }
                for row in kept
            ]
            if copies:
                connection.execute(sa.insert(summaries), copies)
            if window_start <= through:
                start = 1 + sum(number < window_start for number in numbers)
                connection.execute(sa.update(sessions).filter_by(key=fork.key).values(window_start=start))
        return fork

    def erase(self, session: Session, idle_since: datetime | None = None) -> Erased:
        """Hide a session at once, and then delete it in short transactions. If that is cut short, run it again.

        With `idle_since`, a session that has been used after that time is left alone.
        """
        hide = sa.update(sessions).filter_by(key=session.key).values(deleted_at=self._clock(), erasing=True)
        if idle_since:
            hide = hide.where(sessions.c.erasing | (sessions.c.last_active_at <= idle_since))
        erased = Erased()
        for _ in cooperatively(count()):
            with self._database.write() as connection:
                if not connection.execute(hide).rowcount:
                    break
                erased += _erase_batch(connection, session.key)
                mark_scrub_due(connection)
            if erased.sessions:
                break
        return erased

    def _copy_turns(self, connection: sa.Connection, source: Session, fork: Session, through: int) -> dict[int, int]:
        """Copy turns into the fork, and return a map from each turn's old number to its new one."""
        numbers: dict[int, int] = {}
        wanted = sa.select(turns).where(turns.c.session_key == source.key, turns.c.number <= through, is_usable)
        batch = wanted.order_by(turns.c.number).limit(BATCH)
        while rows := connection.execute(batch.where(turns.c.number > next(reversed(numbers), 0))).all():
            numbers |= {row.number: len(numbers) + offset for offset, row in enumerate(rows, 1)}
            copies = [
                CountedTurn(PastTurn(row.message, row.reply, row.created_at, row.opening), row.tokens, row.counted_by)
                for row in rows
            ]
            self._append(connection, fork, copies)
        return numbers

    def _append(self, connection: sa.Connection, session: Session, past: Sequence[CountedTurn]) -> Session:
        now = self._clock()
        grow = sa.update(sessions).filter_by(key=session.key, user_id=session.user, deleted_at=None)
        grow = grow.values(
            turn_count=sessions.c.turn_count + len(past), version=new_version(), last_active_at=now, closed_at=None
        )
        if not (row := connection.execute(grow.returning(sessions)).first()):
            raise no_such_session()
        if busy := connection.scalar(sa.select(turns.c.number).where(turns.c.session_key == session.key, is_running)):
            raise SessionBusy.with_turn(session.id, busy)
        numbered = list(enumerate(past, row.turn_count - len(past) + 1))
        rows = [
            {
                "session_key": session.key,
                "number": number,
                "user_id": session.user,
                "profile": session.profile,
                "status": "completed",
                "imported": True,
                "message": it.turn.message,
                "reply": it.turn.reply,
                "opening": it.turn.opening,
                "tokens": it.tokens,
                "counted_by": it.counted_by,
                "created_at": it.turn.created_at or now,
                "finished_at": it.turn.created_at or now,
            }
            for number, it in numbered
        ]
        connection.execute(sa.insert(turns), rows)
        search_index.index_turns(connection, session.key, ((n, it.turn.message, it.turn.reply) for n, it in numbered))
        if row.title is None:
            set_default_title(connection, session, past[0].turn.message)
        return self._sessions.from_row(row)


def _erase_batch(connection: sa.Connection, key: int) -> Erased:
    """Delete the newest turns, so that a running turn goes first. With the last of them, delete the session."""
    of_session = turns.c.session_key == key
    newest = connection.scalar(sa.select(sa.func.max(turns.c.number)).where(of_session)) or 0
    first = max(0, newest - BATCH)
    erased = Erased(
        turns=connection.execute(sa.delete(turns).where(of_session, turns.c.number >= first)).rowcount,
        search_entries=search_index.remove_entries(connection, key, first),
    )
    if first:
        return erased
    summary_count = connection.execute(sa.delete(summaries).filter_by(session_key=key)).rowcount
    return erased + Erased(
        sessions=connection.execute(sa.delete(sessions).filter_by(key=key)).rowcount, summaries=summary_count
    )
