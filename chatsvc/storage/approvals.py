"""Finds and settles the requests for approval that have outlived their turns. See `domain/approvals.py`."""

from dataclasses import replace

import sqlalchemy as sa

from chatsvc.domain import lifecycle
from chatsvc.domain.parts import ToolCall
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.domain.webhooks import WebhookEvent
from chatsvc.storage.sessions import next_change, require_locked
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.sql.schema import turns
from chatsvc.storage.sql.statements import Statement
from chatsvc.storage.turns import rows
from chatsvc.storage.turns.reads import SELECT_TURNS
from chatsvc.storage.turns.writes import NewTurn, Transaction, TurnWrite, TurnWriter

_EXPIRED = Statement(
    """SELECT id, number FROM turns JOIN sessions ON key = session_key
    WHERE requests_expire_at IS NOT NULL AND requests_expire_at <= :now AND superseded_by IS NULL
        AND deleted_at IS NULL AND queued_turns = 0
        AND NOT EXISTS (SELECT 1 FROM turns AS other WHERE other.session_key = key AND other.status = 'running')
    ORDER BY requests_expire_at LIMIT :limit"""
)


class ApprovalStore:
    """A settlement changes the request's own turn and begins the later one, or else does neither.

    It names the revision of the request's turn, so of several that race, one takes effect. The others raise Conflict,
    and so does one that finds the session busy or changed.
    """

    def __init__(self, writes: TurnWriter) -> None:
        self._writes = writes

    def open_before(self, session: Session, number: int) -> list[ToolCall]:
        """The open requests of the conversation's turns below this number."""
        query = SELECT_TURNS.where(turns.c.session_key == session.key, turns.c.requests_expire_at.is_not(None))
        query = query.where(turns.c.number < number, turns.c.superseded_by.is_(None))
        with self._writes.database.read() as connection:
            return [call for row in connection.execute(query) for call in rows.turn_from_row(row).open_requests]

    def expired(self, limit: int) -> list[tuple[str, int]]:
        """The session's ID and the number of turns with a request that has expired, in sessions that are not busy."""
        query = _EXPIRED.bind(now=self._writes.clock().timestamp(), limit=limit)
        return [(row.id, row.number) for row in self._writes.database.fetch(query)]

    def decide(self, session: Session, settled: Turn, new: NewTurn) -> tuple[Session, Turn]:
        """Begin the turn that carries out a decision. Its calls are committed, so its worker may run them."""
        with self._writes.transaction() as transaction:
            self._amend(transaction, session, settled)
            session, turn = self._writes.begin(session, new, transaction)
            self._writes.save(session, turn, TurnWrite(turn, options=new.options), transaction)
            session = self._writes.sessions.from_row(require_locked(transaction.connection, session))
        return session, replace(turn, revision=turn.revision + 1)

    def lapse(self, session: Session, settled: Turn, notice: NewTurn, *, has_expired: bool) -> None:
        """Add the notice that a request will never be decided."""
        with self._writes.transaction() as transaction:
            self._amend(transaction, session, settled)
            draft = replace(notice.draft, handed_over=session.handler == "human")
            self._writes.add_completed(session, replace(notice, draft=draft), transaction)
            if has_expired:
                event = WebhookEvent.of_session("approval.expired", session, turn=settled.number)
                self._writes.outbox.add(transaction.connection, session.key, event)

    def _amend(self, transaction: Transaction, session: Session, turn: Turn) -> None:
        connection = transaction.connection
        if require_locked(connection, session).turn_count != session.turn_count:
            raise Conflict
        change = sa.update(turns).filter_by(session_key=session.key, number=turn.number, superseded_by=None)
        change = change.filter_by(revision=turn.revision).values(
            parts=rows.dump_parts(turn.content, apart=False),
            **rows.request_columns(turn.status, turn.content),
            **({} if lifecycle.keeps_options(turn) else {"options": None}),
            revision=turn.revision + 1,
            change_number=next_change(connection, session.key),
        )
        if not connection.execute(change).rowcount:
            raise Conflict
