"""The store for reading turns, and for feedback and cancellation. `leases.py` has the writes of a running turn."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from chatsvc import metrics
from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import NotFound, StorageUnavailable
from chatsvc.domain.paging import Page, PageRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import MAX_TURN_NUMBER, Feedback, Turn
from chatsvc.domain.webhooks import WebhookEvent
from chatsvc.storage.outbox import Outbox
from chatsvc.storage.search import index as search_index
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
from chatsvc.storage.turn_rows import WORKER_LOST, analyse_row, turn_from_row

_NOT_IN_A_TURN = ("recipes", "options", "text_digest", "history_digest", "first_call_id")
_COLUMNS = [column for column in turns.c if column.name not in _NOT_IN_A_TURN]
SELECT_TURNS = sa.select(*_COLUMNS, sessions.c.id.label("session_id"), lease_has_expired.label("expired")).join_from(
    turns, sessions
)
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
_ANY_EXPIRED = Statement.of(SELECT_TURNS.where(lease_has_expired).limit(1))


class TurnStore:
    """Reads turns. If it finds a running turn whose lease has expired, it first marks that turn as interrupted."""

    def __init__(self, database: Database, outbox: Outbox, clock: Clock) -> None:
        self._database = database
        self._outbox = outbox
        self._clock = clock

    def get(self, session: Session, number: int) -> Turn:
        """One turn of a session. Raises NotFound."""
        if number <= MAX_TURN_NUMBER and (row := self._one(_BY_NUMBER, key=session.key, number=number)):
            return turn_from_row(row)
        raise NotFound("There is no such turn.")

    def find_by_idempotency_key(self, user: str, key: str) -> tuple[Turn, str] | None:
        """The user's turn under this key, unless it failed with no tool call, and its request's fingerprint."""
        row = self._one(_BY_IDEMPOTENCY_KEY, user=user, key=key)
        return (turn_from_row(row), row.request_digest) if row else None

    def running(self, session: Session) -> Turn | None:
        """The session's running turn, if it has one."""
        row = self._one(_RUNNING, key=session.key)
        return turn_from_row(row) if row else None

    def open(self, session: Session) -> Turn | None:
        """The session's running or waiting turn, if it has one."""
        row = self._one(_OPEN, key=session.key)
        return turn_from_row(row) if row and not row.expired else None

    def latest(self, session: Session, limit: int, after: int = 0, through: int = MAX_TURN_NUMBER) -> list[Turn]:
        """The last turns in a range that are in the conversation or are about to be, newest first."""
        return self._latest(session, limit, turns.c.number.between(after + 1, through))

    def latest_by_model(self, session: Session, limit: int, after: int) -> list[Turn]:
        """Like `latest`, but without the turns from while a human had the session."""
        return self._latest(session, limit, (turns.c.number > after) & ~turns.c.handed_over)

    def has_moved_on(self, session: Session, number: int, since: datetime | None = None) -> bool:
        """Whether any turn follows this one, apart from those from before `since` or while a human had the session."""
        later = sa.select(turns.c.number).filter_by(session_key=session.key, handed_over=False)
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

    def queued(self, session: Session) -> list[Turn]:
        """The session's queued turns, in order."""
        query = SELECT_TURNS.where(turns.c.session_key == session.key, is_queued).order_by(turns.c.number)
        with self._database.read() as connection:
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
        for may_write in (True, False):
            with self._database.snapshot() as connection:
                rows = fetch_page(connection, query, order, request, lambda row: row, ranks)
            if not (may_write and any(row.expired for row in rows.items) and self._try_failing_expired()):
                break
        return Page([turn_from_row(row) for row in rows.items], rows.next_cursor)

    def set_feedback(self, session: Session, number: int, feedback: Feedback) -> None:
        """Replace a turn's rating and comment."""
        change = sa.update(turns).filter_by(session_key=session.key, number=number)
        change = change.values(rating=feedback.rating, comment=feedback.comment)
        event = WebhookEvent.of_session("feedback.given", session, turn=number, rating=feedback.rating)
        with self._database.write() as connection:
            connection.execute(change.values(change_number=next_change(connection, session.key)))
            self._outbox.add(connection, session.key, event)

    def request_cancel(self, session: Session, number: int) -> None:
        """Flag a turn as cancelled. Its worker sees the flag when it next writes, and no worker takes it up again."""
        could_go_on = is_running | ((turns.c.status == "failed") & turns.c.used_tools)
        change = sa.update(turns).filter_by(session_key=session.key, number=number).where(could_go_on)
        with self._database.write() as connection:
            connection.execute(change.values(cancel_requested=True))

    def fail_abandoned_turns(self) -> None:
        """Mark every turn whose lease has expired as interrupted, for queries that filter or count by status."""
        self._one(_ANY_EXPIRED)

    def _fail_expired(self) -> None:
        """Fail every running turn whose lease has expired. Each keeps the parts that it last saved."""
        expired = sa.select(turns.c.session_key).where(lease_has_expired).correlate(None)
        # The sessions are locked first, which `LeaseStore.finish` relies on.
        owners = sa.select(sessions.c.key).where(sessions.c.key.in_(expired)).order_by(sessions.c.key)
        change = sa.update(turns).where(lease_has_expired)
        change = change.values(
            status="failed",
            error_code=WORKER_LOST.code,
            error_message=WORKER_LOST.message,
            finished_at=self._clock(),
            worker=None,
            lease_until=None,
            revision=turns.c.revision + 1,
        )
        with self._database.write() as connection:
            locked = connection.scalars(owners.with_for_update(key_share=True)).all()
            rows = connection.execute(change.where(turns.c.session_key.in_(locked)).returning(turns)).all()
            for row in rows:
                key, its_row = (
                    row.session_key,
                    sa.update(turns).filter_by(session_key=row.session_key, number=row.number),
                )
                connection.execute(its_row.values(change_number=next_change(connection, key)))
                search_index.replace_entries(connection, key, {row.number: analyse_row(row._asdict())})
                failed = turn_from_row(_BY_NUMBER.bind(key=key, number=row.number).execute(connection).one())
                self._outbox.add(connection, key, WebhookEvent.of_turn(failed))
        for row in rows:
            metrics.turns.labels(row.profile, WORKER_LOST.code).inc()

    def _one(self, query: Statement, **values: object) -> Any:
        while True:
            row = next(iter(self._database.fetch(query.bind(**values))), None)
            if not (row and row.expired and self._try_failing_expired()):
                return row

    def _try_failing_expired(self) -> bool:
        """Returns False if the database takes no writes. Reads go on then, and only show the turns as failed."""
        with suppress(StorageUnavailable):
            self._fail_expired()
            return True
        return False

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
