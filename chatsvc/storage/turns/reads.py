"""The store for reading turns, and for their feedback."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from chatsvc.domain import lifecycle
from chatsvc.domain.errors import NotFound
from chatsvc.domain.lifecycle import is_final_for_key
from chatsvc.domain.paging import Page, PageRequest
from chatsvc.domain.requests import OPTIONS, TurnOptions, TurnOverrides
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import MAX_TURN_NUMBER, Feedback, Turn
from chatsvc.domain.webhooks import WebhookEvent
from chatsvc.storage.outbox import Outbox
from chatsvc.storage.sessions import next_change
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.paging import fetch_page
from chatsvc.storage.sql.schema import (
    holds_idempotency_key,
    is_open,
    is_queued,
    is_running,
    is_usable,
    lease_has_expired,
    sessions,
    turns,
)
from chatsvc.storage.sql.statements import Statement
from chatsvc.storage.turns.rows import LARGE_PARTS, turn_from_row

_NOT_IN_A_TURN = ("recipes", "options", "text_digest", "history_digest", "first_call_id")
_COLUMNS = [column for column in turns.c if column.name not in _NOT_IN_A_TURN]
SELECT_TURNS = sa.select(
    *_COLUMNS, LARGE_PARTS, sessions.c.id.label("session_id"), lease_has_expired.label("expired")
).join_from(turns, sessions)
_OF_SESSION = SELECT_TURNS.where(turns.c.session_key == sa.bindparam("key"))
_BY_NUMBER = Statement.of(_OF_SESSION.where(turns.c.number == sa.bindparam("number")))
_RUNNING, _OPEN = Statement.of(_OF_SESSION.where(is_running)), Statement.of(_OF_SESSION.where(is_open))
_BY_MESSAGE_ID = Statement.of(
    _OF_SESSION.where(turns.c.message_id == sa.bindparam("id"), turns.c.superseded_by.is_(None))
    .order_by(turns.c.number)
    .limit(1)
)
_BY_IDEMPOTENCY_KEY = Statement.of(
    SELECT_TURNS.where(
        turns.c.user_id == sa.bindparam("user"), turns.c.idempotency_key == sa.bindparam("key"), holds_idempotency_key
    )
)
_FAILED_WITH_NO_CALL = (turns.c.status == "failed") & ~turns.c.used_tools
_EXPIRED = Statement.of(SELECT_TURNS.where(lease_has_expired))
_later = turns.alias("later")
_HAS_A_SUCCESSOR = sa.exists().where(
    _later.c.session_key == turns.c.session_key,
    _later.c.number > turns.c.number,
    _later.c.status != "queued",
    ~_later.c.withdrawn,
)
_LAST_MESSAGES = Statement(
    f"""SELECT message FROM turns WHERE session_key = :session AND number <= :through AND message <> ''
    AND ({lifecycle.IS_QUOTABLE} OR status IN ('queued', 'running', 'waiting')) ORDER BY number DESC LIMIT :limit"""
)


class TurnStore:
    """Reads turns. One whose lease has run out reads as failed, even before that is recorded."""

    def __init__(self, database: Database, outbox: Outbox) -> None:
        self._database = database
        self._outbox = outbox

    def get(self, session: Session, number: int) -> Turn:
        """One turn of a session. Raises NotFound."""
        if number <= MAX_TURN_NUMBER and (row := self._one(_BY_NUMBER, key=session.key, number=number)):
            return turn_from_row(row)
        raise NotFound("There is no such turn.")

    def find_by_idempotency_key(self, user: str, key: str) -> tuple[Turn, str] | None:
        """The user's turn under this key, unless it failed with no tool call, and its request's fingerprint."""
        row = self._one(_BY_IDEMPOTENCY_KEY, user=user, key=key)
        turn = turn_from_row(row) if row else None
        return (turn, row.request_digest) if turn and is_final_for_key(turn.status, turn.used_tools) else None

    def running(self, session: Session) -> Turn | None:
        """The session's running turn, if it has one."""
        row = self._one(_RUNNING, key=session.key)
        return turn_from_row(row) if row and not row.expired else None

    def open(self, session: Session) -> Turn | None:
        """The session's running or waiting turn, if it has one. It may have expired."""
        row = self._one(_OPEN, key=session.key)
        return turn_from_row(row) if row else None

    def expired(self) -> list[Turn]:
        """The turns, in any session, whose leases have run out."""
        return list(map(turn_from_row, self._database.fetch(_EXPIRED.bind())))

    def options(self, session: Session, number: int) -> TurnOptions:
        """What was stored for running the turn further."""
        with self._database.read() as connection:
            stored = connection.scalar(sa.select(turns.c.options).filter_by(session_key=session.key, number=number))
        return OPTIONS.validate_json(stored) if stored else TurnOptions(TurnOverrides(), {})

    def may_claim(self, session: Session, turn: Turn, within: sa.Connection | None = None) -> bool:
        """Whether the turn is neither cancelled nor replaced, and no later one has begun, whose prompt may hold it.

        While a human has the session, the turns after a waiting one have no prompts, so they do not count.
        """
        query = sa.select(turns.c.number).filter_by(session_key=session.key, number=turn.number, superseded_by=None)
        is_with_human = sa.exists().where(sessions.c.key == session.key, sessions.c.handler == "human")
        is_latest = (~_HAS_A_SUCCESSOR | is_with_human) if turn.status == "waiting" else ~_HAS_A_SUCCESSOR
        query = query.where(~turns.c.cancel_requested, is_latest)
        with nullcontext(within) if within else self._database.read() as connection:
            return connection.scalar(query) is not None

    def latest(self, session: Session, limit: int, after: int = 0, through: int = MAX_TURN_NUMBER) -> list[Turn]:
        """The last turns in a range that are in the conversation or are about to be, newest first."""
        return self._latest(session, limit, turns.c.number.between(after + 1, through))

    def last_messages(self, session: Session, limit: int, through: int) -> list[str]:
        """The user's last messages up to this turn that may be quoted or are still to be answered, oldest first."""
        rows = self._database.fetch(_LAST_MESSAGES.bind(session=session.key, through=through, limit=limit))
        return [message for (message,) in reversed(rows)]

    def latest_by_model(self, session: Session, limit: int, after: int) -> list[Turn]:
        """Like `latest`, but without the service's own turns, and those from while a human had the session."""
        return self._latest(session, limit, (turns.c.number > after) & ~turns.c.handed_over & ~turns.c.by_service)

    def has_moved_on(self, session: Session, number: int, since: datetime | None = None) -> bool:
        """Whether the user has since written to the model, apart from what they wrote before `since`."""
        later = sa.select(turns.c.number).filter_by(session_key=session.key, handed_over=False, by_service=False)
        later = later.where(turns.c.created_at >= since) if since else later
        with self._database.read() as connection:
            return connection.scalar(later.where(turns.c.number > number).limit(1)) is not None

    def has_other_answers(self, session: Session, number: int) -> bool:
        """Whether a session has more than this turn, what was supplied before it, and failed or emptied turns."""
        matters = sa.case((turns.c.imported, turns.c.number > number), else_=~_FAILED_WITH_NO_CALL)
        return bool(self._numbers(session, matters & (turns.c.number != number), limit=1))

    def left_out(self, session: Session) -> list[int]:
        """The turns that have ended outside the conversation, as failed and superseded ones have, and are not empty."""
        return self._numbers(session, ~is_usable & turns.c.finished_at.is_not(None))

    def failed_attempts(self, session: Session, message: str | None = None) -> list[int]:
        """The turns that failed with no tool call: all of them, or those that had this message."""
        return self._numbers(
            session, _FAILED_WITH_NO_CALL & (sa.true() if message is None else turns.c.message == message)
        )

    def queued(self, session: Session, within: sa.Connection | None = None) -> list[Turn]:
        """The session's queued turns, in order."""
        query = SELECT_TURNS.where(turns.c.session_key == session.key, is_queued).order_by(turns.c.number)
        with nullcontext(within) if within else self._database.read() as connection:
            return [turn_from_row(row) for row in connection.execute(query)]

    def page_of(self, session: Session, numbers: Collection[int], request: PageRequest) -> Page[Turn]:
        """A page of the session's turns that have these numbers."""
        query = SELECT_TURNS.where(turns.c.session_key == session.key, turns.c.number.in_(numbers))
        return self.page(query, [turns.c.number], request)

    def find_by_message_id(self, session: Session, message_id: str) -> Turn | None:
        """The earliest turn with this frontend's ID that has not been superseded."""
        row = self._one(_BY_MESSAGE_ID, key=session.key, id=message_id)
        return turn_from_row(row) if row else None

    def list_for_session(
        self, session: Session, request: PageRequest, *, include_superseded: bool = False
    ) -> Page[Turn]:
        """A page of a session's turns, by number."""
        query = SELECT_TURNS.where(turns.c.session_key == session.key)
        return self.page(
            query if include_superseded else query.where(turns.c.superseded_by.is_(None)), [turns.c.number], request
        )

    def page(
        self,
        query: sa.Select[*tuple[Any, ...]],
        order: Sequence[sa.Column[Any]],
        request: PageRequest,
        ranks: Sequence[sa.ColumnElement[bool]] = (),
    ) -> Page[Turn]:
        """A page of the turns that `query`, which builds on `SELECT_TURNS`, selects."""
        with self._database.snapshot() as connection:
            rows = fetch_page(connection, query, order, request, lambda row: row, ranks)
        return Page([turn_from_row(row) for row in rows.items], rows.next_cursor)

    def set_feedback(self, session: Session, number: int, feedback: Feedback) -> None:
        """Replace a turn's rating and comment."""
        change = sa.update(turns).filter_by(session_key=session.key, number=number)
        change = change.values(rating=feedback.rating, comment=feedback.comment)
        event = WebhookEvent.of_session("feedback.given", session, turn=number, rating=feedback.rating)
        with self._database.write() as connection:
            connection.execute(change.values(change_number=next_change(connection, session.key)))
            self._outbox.add(connection, session.key, event)

    def _one(self, query: Statement, **values: object) -> Any:
        return next(iter(self._database.fetch(query.bind(**values))), None)

    def _numbers(self, session: Session, which: sa.ColumnElement[bool], limit: int | None = None) -> list[int]:
        has_content = (turns.c.message != "") | (turns.c.reply != "") | turns.c.parts.is_not(None)
        query = sa.select(turns.c.number).filter_by(session_key=session.key).where(which, has_content)
        with self._database.read() as connection:
            return list(connection.scalars(query.order_by(turns.c.number).limit(limit)))

    def _latest(self, session: Session, limit: int, which: sa.ColumnElement[bool]) -> list[Turn]:
        counts = is_usable | turns.c.status.in_(["queued", "running", "waiting"])
        query = SELECT_TURNS.where(turns.c.session_key == session.key, which, counts)
        with self._database.read() as connection:
            return list(map(turn_from_row, connection.execute(query.order_by(turns.c.number.desc()).limit(limit))))
