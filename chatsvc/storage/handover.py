"""The writes that give a session to a human and back, and that store the turns which no model answers meanwhile."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import AlreadyAssigned
from chatsvc.domain.retries import Attempt
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import PastTurn, Turn
from chatsvc.domain.webhooks import EventType, WebhookEvent
from chatsvc.storage.files import attach_files
from chatsvc.storage.new_turns import IdempotencyKey
from chatsvc.storage.outbox import Outbox
from chatsvc.storage.quotas import QuotaStore
from chatsvc.storage.recent_requests import record_request
from chatsvc.storage.search import index as search_index
from chatsvc.storage.sessions import SessionStore, new_version, next_change, require_locked, set_default_title
from chatsvc.storage.sql.database import Conflict, Database
from chatsvc.storage.sql.schema import is_queued, is_running, sessions, turns
from chatsvc.storage.turn_rows import dump_echoes, history_digest, progress_columns, recognition_columns, turn_from_row
from chatsvc.storage.turns import SELECT_TURNS


class HandoverStore:
    """Each method is one transaction, which locks the session. It raises NotFound if that has been deleted.

    One that acts for someone raises AlreadyAssigned if a different member of staff has the session, unless it is given
    `force`.
    """

    def __init__(
        self, database: Database, session_store: SessionStore, quotas: QuotaStore, outbox: Outbox, clock: Clock
    ) -> None:
        self._database = database
        self._sessions = session_store
        self._quotas = quotas
        self._outbox = outbox
        self._clock = clock

    def request(self, session: Session, reason: str | None, by_turn: int = 0) -> None:
        """Have a session wait for staff, unless a human has it already. The turn `by_turn` is left running."""
        with self._database.write() as connection:
            if require_locked(connection, session).handler == "bot":
                self._take_from_bot(connection, session, by_turn)
                self._update(connection, session, "handover.requested", handover_reason=reason)

    def assign(self, session: Session, assignee: str | None, actor: str, *, force: bool) -> None:
        """Give a session to a member of staff, or with no `assignee`, have it wait for one."""
        with self._database.write() as connection:
            row = require_locked(connection, session)
            if row.assignee != assignee:
                _require_not_taken(row, actor, force)
            self._assign(connection, session, row, assignee)

    def hand_back(self, session: Session, staff_member: str | None, *, force: bool = False) -> None:
        """Give a session back to the model. With no `staff_member`, it is its user who asks."""
        with self._database.write() as connection:
            _require_not_taken(row := require_locked(connection, session), staff_member, force)
            if row.handler == "human":
                cleared = dict.fromkeys(("assignee", "handover_reason", "handed_over_at"))
                self._update(connection, session, "handover.ended", handler="bot", **cleared)

    def add_turn(
        self,
        session: Session,
        draft: Turn,
        key: IdempotencyKey | None,
        history: Sequence[PastTurn] = (),
        attempt: Attempt | None = None,
        *,
        force: bool = False,
    ) -> Turn:
        """Store a message of the user's or of staff as a completed turn. Writing gives staff a session that is free.

        Raises Conflict if the key is taken, or if the message is the user's and no human has the session any more.
        A user's message counts towards their rate limit, but not their quota, since it costs no tokens.
        """
        analysis = search_index.analyse_turn(draft.message, draft.reply, draft.content)
        try:
            with self._database.write() as connection:
                if not draft.author and (rate := self._quotas.turn_rate(session.user)):
                    rate.enforce(connection, 1)
                row = require_locked(connection, session)
                if draft.author:
                    _require_not_taken(row, draft.author, force)
                    self._assign(connection, session, row, row.assignee or draft.author)
                elif row.handler != "human":
                    raise Conflict
                turn = replace(
                    draft, number=row.turn_count + 1, status="completed", finished_at=draft.created_at, handed_over=True
                )
                self._insert(connection, session, turn, key, history)
                if attempt:
                    record_request(attempt, session.key).execute(connection)
                search_index.add_entries(connection, session.key, {turn.number: analysis})
                set_default_title(connection, session.key, turn.subject)
                self._outbox.add(connection, session.key, WebhookEvent.of_turn(turn))
        except sa.exc.IntegrityError:
            raise Conflict from None
        return turn

    def _assign(self, connection: sa.Connection, session: Session, row: Any, assignee: str | None) -> None:
        if row.handler == "bot":
            self._take_from_bot(connection, session)
        if row.handler == "bot" or row.assignee != assignee:
            self._update(
                connection, session, "handover.assigned" if assignee else "handover.requested", assignee=assignee
            )

    def _take_from_bot(self, connection: sa.Connection, session: Session, spared_turn: int = 0) -> None:
        """Flag the running turn as cancelled, and leave the queued messages to the human. A waiting turn stays."""
        now, its_turns = self._clock(), sa.update(turns).filter_by(session_key=session.key)
        connection.execute(its_turns.where(is_running, turns.c.number != spared_turn).values(cancel_requested=True))
        queued = connection.execute(SELECT_TURNS.where(turns.c.session_key == session.key, is_queued)).all()
        for turn in (replace(turn_from_row(row), status="completed", handed_over=True) for row in queued):
            connection.execute(
                its_turns.filter_by(number=turn.number).values(
                    **recognition_columns(turn.message, turn.reply, turn.content),
                    status=turn.status,
                    handed_over=True,
                    model=None,
                    options=None,
                    finished_at=now,
                    revision=turn.revision + 1,
                    change_number=next_change(connection, session.key),
                )
            )
            analysis = search_index.analyse_turn(turn.message, turn.reply, turn.content)
            search_index.replace_entries(connection, session.key, {turn.number: analysis})
            self._outbox.add(connection, session.key, WebhookEvent.of_turn(turn))
        change = sa.update(sessions).filter_by(key=session.key)
        change = change.values(version=new_version(), queued_turns=0) if queued else change
        connection.execute(change.values(handler="human", handed_over_at=now, last_active_at=now, closed_at=None))

    def _update(self, connection: sa.Connection, session: Session, event: EventType, **values: object) -> None:
        change = sa.update(sessions).filter_by(key=session.key).values(**values, changes=sessions.c.changes + 1)
        now = self._sessions.from_row(connection.execute(change.returning(sessions)).one())
        self._outbox.add(connection, session.key, WebhookEvent.of_session(event, now, assignee=now.assignee))

    def _insert(
        self,
        connection: sa.Connection,
        session: Session,
        turn: Turn,
        key: IdempotencyKey | None,
        history: Sequence[PastTurn],
    ) -> None:
        row = {
            **progress_columns(turn),
            **recognition_columns(turn.message, turn.reply, turn.content),
            "session_key": session.key,
            "number": turn.number,
            "user_id": session.user,
            "profile": turn.profile,
            "status": turn.status,
            "message": turn.message,
            "opening": turn.opening,
            "message_id": turn.message_id,
            "idempotency_key": key and key.key,
            "request_digest": key and key.fingerprint,
            "history_digest": history_digest(history) if history else None,
            "echoes": dump_echoes(turn.echoes),
            "created_at": turn.created_at,
            "finished_at": turn.finished_at,
            "change_number": next_change(connection, session.key),
        }
        connection.execute(sa.insert(turns), row)
        attach_files(connection, session.key, [row])
        connection.execute(
            sa.update(sessions)
            .filter_by(key=session.key)
            .values(turn_count=turn.number, version=new_version(), last_active_at=turn.created_at, closed_at=None)
        )


def _require_not_taken(row: Any, staff_member: str | None, force: bool) -> None:
    if row.assignee not in (None, staff_member) and not force:
        advice = " To go ahead all the same, send force: true." if staff_member else ""
        raise AlreadyAssigned(f"{row.assignee} has this session.{advice}", session_id=row.id)
