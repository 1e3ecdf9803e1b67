"""Finds what has changed in sessions, for their live events.

Every transaction that changes a session raises its counter `changes`, and writes the new value into `change_number` of
the turns that it changes. The session's row is locked meanwhile, so the numbers are in the order of the commits.
"""

from collections.abc import Mapping

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively
from chatsvc.domain.events import ChangeId
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import turns
from chatsvc.storage.sql.statements import Statement, given_rows
from chatsvc.storage.turns.reads import SELECT_TURNS
from chatsvc.storage.turns.rows import turn_from_row

SESSIONS_PER_QUERY, TURNS_PER_QUERY = 1000, 20

_CHANGED_SESSIONS = Statement(
    """SELECT session, changes FROM (
        SELECT given.session, given.seen,
            COALESCE((SELECT changes FROM sessions WHERE key = given.session AND deleted_at IS NULL), -1) AS changes
        FROM {given}) AS counters WHERE changes <> seen""",
    {"session": "bigint", "seen": "bigint"},
)


class ChangeStore:
    """It only reads. The writers call `next_change`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def changed_sessions(self, seen: Mapping[int, int]) -> dict[int, int]:
        """The counters that differ from those `seen`, by their sessions' keys. That of a deleted session is -1."""
        listed, changed = list(seen.items()), dict[int, int]()
        for first in cooperatively(range(0, len(listed), SESSIONS_PER_QUERY)):
            rows = given_rows({"session": key, "seen": it} for key, it in listed[first : first + SESSIONS_PER_QUERY])
            with self._database.read() as connection:
                changed |= {row.session: row.changes for row in _CHANGED_SESSIONS.bind(rows=rows).execute(connection)}
        return changed

    def changed_turns(self, session: Session, after: ChangeId) -> list[tuple[ChangeId, Turn]]:
        """The first few turns that changed between `after` and the reading of `session`, each as it is now."""
        change, number = turns.c.change_number, turns.c.number
        query = SELECT_TURNS.where(turns.c.session_key == session.key, change.between(after.change, session.changes))
        query = query.where(sa.or_(change > after.change, number > after.turn)).order_by(change, number)
        with self._database.read() as connection:
            rows = connection.execute(query.limit(TURNS_PER_QUERY)).all()
        return [(ChangeId(row.change_number, row.number), turn_from_row(row)) for row in rows]
