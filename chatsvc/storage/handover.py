"""The writes that give a session to a human and back, and that store the turns which no model answers meanwhile."""

from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from chatsvc.domain.errors import AlreadyAssigned
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.domain.webhooks import EventType, WebhookEvent
from chatsvc.storage.sessions import require_locked
from chatsvc.storage.sql.schema import is_running, sessions, turns
from chatsvc.storage.turns.writes import NewTurn, Transaction, TurnWriter


class HandoverStore:
    """Each method is one transaction, which locks the session. It raises NotFound if that has been deleted.

    One that acts for someone raises AlreadyAssigned if a different member of staff has the session, unless it is given
    `force`.
    """

    def __init__(self, writes: TurnWriter) -> None:
        self._writes = writes
        self._sessions, self._outbox, self._clock = writes.sessions, writes.outbox, writes.clock

    def request(self, session: Session, reason: str | None, by_turn: int = 0) -> None:
        """Have a session wait for staff, unless a human has it already. The turn `by_turn` is left running."""
        with self._writes.transaction() as transaction:
            if require_locked(transaction.connection, session).handler == "bot":
                self._take_from_bot(transaction, session, by_turn)
                self._update(transaction.connection, session, "handover.requested", handover_reason=reason)

    def assign(self, session: Session, assignee: str | None, actor: str, *, force: bool) -> None:
        """Give a session to a member of staff, or with no `assignee`, have it wait for one."""
        with self._writes.transaction() as transaction:
            row = require_locked(transaction.connection, session)
            if row.assignee != assignee:
                _require_not_taken(row, actor, force)
            self._assign(transaction, session, row, assignee)

    def hand_back(self, session: Session, staff_member: str | None, *, force: bool = False) -> None:
        """Give a session back to the model. With no `staff_member`, it is its user who asks."""
        with self._writes.database.write() as connection:
            _require_not_taken(row := require_locked(connection, session), staff_member, force)
            if row.handler == "human":
                cleared = dict.fromkeys(("assignee", "handover_reason", "handed_over_at"))
                self._update(connection, session, "handover.ended", handler="bot", **cleared)

    def add_turn(self, session: Session, new: NewTurn, *, force: bool = False) -> Turn:
        """Store a message of the user's or of staff as a completed turn. Writing gives staff a session that is free.

        Raises Conflict if the key is taken, or if the message is the user's and no human has the session any more.
        """
        draft = replace(new.draft, status="queued", handed_over=True)
        with self._writes.transaction() as transaction:
            if draft.author:
                _require_not_taken(row := require_locked(transaction.connection, session), draft.author, force)
                self._assign(transaction, session, row, row.assignee or draft.author)
            _, queued = self._writes.begin(session, replace(new, draft=draft, options=None), transaction)
            return self._leave_to_human(transaction, session, queued)

    def _assign(self, transaction: Transaction, session: Session, row: Any, assignee: str | None) -> None:
        if row.handler == "bot":
            self._take_from_bot(transaction, session)
        if row.handler == "bot" or row.assignee != assignee:
            event: EventType = "handover.assigned" if assignee else "handover.requested"
            self._update(transaction.connection, session, event, assignee=assignee)

    def _take_from_bot(self, transaction: Transaction, session: Session, spared_turn: int = 0) -> None:
        """Flag the running turn as cancelled, and leave the queued messages to the human. A waiting turn stays."""
        connection, now = transaction.connection, self._clock()
        running = sa.update(turns).filter_by(session_key=session.key).where(is_running, turns.c.number != spared_turn)
        connection.execute(running.values(cancel_requested=True))
        for queued in self._writes.reads.queued(session, connection):
            self._leave_to_human(transaction, session, queued)
        change = sa.update(sessions).filter_by(key=session.key)
        connection.execute(change.values(handler="human", handed_over_at=now, last_active_at=now, closed_at=None))

    def _leave_to_human(self, transaction: Transaction, session: Session, queued: Turn) -> Turn:
        completed = replace(queued, status="completed", handed_over=True, model=None)
        return self._writes.close(session, queued, completed, transaction) or completed

    def _update(self, connection: sa.Connection, session: Session, event: EventType, **values: object) -> None:
        change = sa.update(sessions).filter_by(key=session.key).values(**values, changes=sessions.c.changes + 1)
        now = self._sessions.from_row(connection.execute(change.returning(sessions)).one())
        self._outbox.add(connection, session.key, WebhookEvent.of_session(event, now, assignee=now.assignee))


def _require_not_taken(row: Any, staff_member: str | None, force: bool) -> None:
    if row.assignee not in (None, staff_member) and not force:
        advice = " To go ahead all the same, send force: true." if staff_member else ""
        raise AlreadyAssigned(f"{row.assignee} has this session.{advice}", session_id=row.id)
