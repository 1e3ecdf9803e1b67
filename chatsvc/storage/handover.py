"""The writes that give a session to a human and back, and that store the turns which no model answers meanwhile.

A user waits from when a human gets the session, or from their first message that staff have not answered, until staff
write. `answer_by` is when that wait ends, and it starts again when another member of staff takes the session.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from chatsvc.domain.errors import AlreadyAssigned
from chatsvc.domain.sessions import FollowUp, Session
from chatsvc.domain.turns import Turn
from chatsvc.domain.webhooks import EventType, WebhookEvent
from chatsvc.storage.sessions import NO_CASE, require_locked
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.sql.schema import is_running, sessions, turns
from chatsvc.storage.turns.writes import NewTurn, Transaction, TurnWriter

_WITH_BOT: dict[str, object] = {"handler": "bot", "assignee": None, "answer_by": None}
_CLOSED = NO_CASE | {"handover_reason": None, "handed_over_at": None}


class HandoverStore:
    """Each method is one transaction, which locks the session. It raises NotFound if that has been deleted.

    One that acts for someone raises AlreadyAssigned if a different member of staff has the session, unless it is given
    `force`. One that is given turns to add raises Conflict if the session has grown since it was read.
    """

    def __init__(self, writes: TurnWriter, wait: timedelta) -> None:
        self._writes, self._wait = writes, wait
        self._sessions, self._outbox, self._clock = writes.sessions, writes.outbox, writes.clock

    def request(self, session: Session, reason: str | None, by_turn: int = 0, *, is_staffed: bool = True) -> None:
        """Have a session wait for staff, unless a human has it already. The turn `by_turn` is left running.

        If nobody is there, the wait is over at once.
        """
        with self._writes.transaction() as transaction:
            if (row := require_locked(transaction.connection, session)).handler == "bot":
                self._take_from_bot(transaction, session, by_turn)
                case = self._waiting(row) | {"follow_up": row.follow_up or "asked"}
                case |= {} if is_staffed else {"answer_by": self._clock()}
                event: EventType | None = "handover.requested" if is_staffed else None
                self._update(
                    transaction.connection, session, event, handover_reason=reason or row.handover_reason, **case
                )

    def promise_follow_up(self, session: Session, reason: str | None) -> None:
        """Open a case outside office hours, and leave the session with the model."""
        with self._writes.database.write() as connection:
            row, now = require_locked(connection, session), self._clock()
            case = {"waiting_since": row.waiting_since or now, "handed_over_at": row.handed_over_at or now}
            case |= {"follow_up": _promised(row), "handover_reason": reason or row.handover_reason}
            self._update(connection, session, "handover.missed", **case)

    def assign(self, session: Session, assignee: str | None, actor: str, *, force: bool) -> None:
        """Give a session to a member of staff, or with no `assignee`, have it wait for one."""
        with self._writes.transaction() as transaction:
            row = require_locked(transaction.connection, session)
            if row.assignee != assignee:
                require_not_taken(row, actor, force)
            self._assign(transaction, session, row, assignee)

    def hand_back(self, session: Session, staff_member: str | None, then: Sequence[NewTurn], *, force: bool) -> None:
        """Give a session back to the model, and add these turns. With no `staff_member`, it is its user who asks.

        That closes its case, unless staff keep it open, or the user was promised a word from them and has not had one.
        """
        with self._writes.transaction() as transaction:
            require_not_taken(row := require_locked(transaction.connection, session), staff_member, force)
            if row.handler == "human":
                case = {} if row.follow_up in ("promised", "kept") else _CLOSED
                self._update(transaction.connection, session, "handover.ended", **_WITH_BOT | case)
                self._add(transaction, session, row, then)

    def overdue(self, limit: int) -> list[Session]:
        """The sessions whose users have waited long enough."""
        query = sa.select(sessions).where(sessions.c.answer_by <= self._clock(), sessions.c.deleted_at.is_(None))
        with self._writes.database.read() as connection:
            rows = connection.execute(query.order_by(sessions.c.answer_by).limit(limit))
            return list(map(self._sessions.from_row, rows))

    def end_wait(self, session: Session, then: Sequence[NewTurn]) -> bool:
        """If a session is still overdue, give it back to the model with its case open, and add these turns."""
        with self._writes.transaction() as transaction:
            row = require_locked(transaction.connection, session)
            if is_overdue := bool(row.answer_by and row.answer_by <= self._clock()):
                self._update(transaction.connection, session, "handover.missed", **_WITH_BOT, follow_up=_promised(row))
                self._add(transaction, session, row, then)
            return is_overdue

    def set_case(self, session: Session, staff_member: str, *, is_open: bool, force: bool) -> None:
        """Open or close a session's case. Whoever has the session keeps it."""
        with self._writes.database.write() as connection:
            require_not_taken(row := require_locked(connection, session), staff_member, force)
            follow_up: FollowUp | None = "kept" if is_open else None
            is_over = not is_open and row.handler == "bot"
            self._update(connection, session, None, **_CLOSED if is_over else {"follow_up": follow_up})

    def set_contact(self, session: Session, contact: str | None) -> None:
        """Record how staff can reach the user."""
        with self._writes.database.write() as connection:
            is_new = contact and contact != require_locked(connection, session).contact
            self._update(connection, session, "handover.contact_left" if is_new else None, contact=contact)

    def add_turn(self, session: Session, new: NewTurn, *, force: bool = False) -> Turn:
        """Store a message of the user's or of staff as a completed turn. Writing gives staff a session that is free.

        Raises Conflict if the key is taken, or if the message is the user's and no human has the session any more.
        """
        draft = replace(new.draft, handed_over=True, model=None, profile_version=None)
        with self._writes.transaction() as transaction:
            connection = transaction.connection
            if draft.author:
                require_not_taken(row := require_locked(connection, session), draft.author, force)
                self._assign(transaction, session, row, row.assignee or draft.author)
            turn = self._writes.add_completed(session, replace(new, draft=draft), transaction)
            row = require_locked(connection, session)
            answered = NO_CASE | {"follow_up": "asked" if row.follow_up == "promised" else row.follow_up}
            waiting = self._waiting(row) | ({"answer_by": row.answer_by} if row.answer_by else {})
            connection.execute(
                sa.update(sessions).filter_by(key=session.key).values(answered if draft.author else waiting)
            )
            return turn

    def _add(self, transaction: Transaction, session: Session, row: Any, added: Sequence[NewTurn]) -> None:
        if row.turn_count != session.turn_count:
            raise Conflict
        for new in added:
            (self._writes.begin if new.draft.status == "queued" else self._writes.add_completed)(
                session, new, transaction
            )

    def _assign(self, transaction: Transaction, session: Session, row: Any, assignee: str | None) -> None:
        if row.handler == "bot":
            self._take_from_bot(transaction, session)
        if row.handler == "bot" or row.assignee != assignee:
            event: EventType = "handover.assigned" if assignee else "handover.requested"
            is_waiting = row.handler == "bot" or row.waiting_since or not assignee
            self._update(
                transaction.connection, session, event, assignee=assignee, **self._waiting(row) if is_waiting else {}
            )

    def _waiting(self, row: Any) -> dict[str, object]:
        return {"waiting_since": row.waiting_since or self._clock(), "answer_by": self._clock() + self._wait}

    def _take_from_bot(self, transaction: Transaction, session: Session, spared_turn: int = 0) -> None:
        """Flag the running turn as cancelled, and leave the queued messages to the human. A waiting turn stays."""
        connection, now = transaction.connection, self._clock()
        running = sa.update(turns).filter_by(session_key=session.key).where(is_running, turns.c.number != spared_turn)
        connection.execute(running.values(cancel_requested=True))
        for queued in self._writes.reads.queued(session, connection):
            if queued.by_service:
                self._writes.cancel(session, queued, transaction)
            else:
                left = replace(queued, status="completed", handed_over=True, model=None, profile_version=None)
                self._writes.close(session, queued, left, transaction)
        change = sa.update(sessions).filter_by(key=session.key)
        connection.execute(change.values(handler="human", handed_over_at=now, last_active_at=now, closed_at=None))

    def _update(self, connection: sa.Connection, session: Session, event: EventType | None, **values: object) -> None:
        change = sa.update(sessions).filter_by(key=session.key).values(**values, changes=sessions.c.changes + 1)
        now = self._sessions.from_row(connection.execute(change.returning(sessions)).one())
        if event:
            self._outbox.add(connection, session.key, WebhookEvent.of_session(event, now, assignee=now.assignee))


def require_not_taken(session: Any, staff_member: str | None, force: bool) -> None:
    """Raise AlreadyAssigned if someone else has this session, which may also be given as its row."""
    if session.assignee not in (None, staff_member) and not force:
        advice = " To go ahead all the same, send force: true." if staff_member else ""
        raise AlreadyAssigned(f"{session.assignee} has this session.{advice}", session_id=session.id)


def _promised(row: Any) -> str:
    """A case that staff keep open stays so, since an answer would close one that is only promised."""
    return "kept" if row.follow_up == "kept" else "promised"
