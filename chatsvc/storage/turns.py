"""Reads turns, and makes the small changes that a finished or running turn allows."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from chatsvc import metrics
from chatsvc.domain import MAX_TURN_NUMBER, Failure, Feedback, Page, Session, Turn, Usage
from chatsvc.errors import Interrupted, NotFound
from chatsvc.storage import search
from chatsvc.storage.database import Database
from chatsvc.storage.paging import PageRequest, fetch_page
from chatsvc.storage.schema import holds_its_key, is_lapsed, is_running, sessions, turns
from chatsvc.storage.sessions import Clock

_shown = [column for column in turns.c if column.name != "recipes"]
SELECT_TURNS = sa.select(*_shown, sessions.c.id.label("session_id"), is_lapsed.label("lapsed")).join_from(
    turns, sessions
)
_BY_NUMBER = SELECT_TURNS.where(turns.c.session_key == sa.bindparam("key"), turns.c.number == sa.bindparam("number"))
_BY_IDEMPOTENCY_KEY = SELECT_TURNS.where(
    turns.c.user_id == sa.bindparam("user"),
    turns.c.idempotency_key == sa.bindparam("key"),
    holds_its_key,
)
INTERRUPTED = Failure.of(Interrupted("The worker that ran this turn stopped before the reply was finished."))


def no_such_turn() -> NotFound:
    return NotFound("There is no such turn.")


class TurnStore:
    """Whoever reads a turn whose lease has run out marks it as interrupted first."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock

    def get(self, session: Session, number: int) -> Turn:
        if number <= MAX_TURN_NUMBER and (row := self._one(_BY_NUMBER, key=session.key, number=number)):
            return turn_from_row(row)
        raise no_such_turn()

    def by_idempotency_key(self, user: str, key: str) -> tuple[Turn, str] | None:
        """The turn that has not failed under this key, and the digest of its request."""
        row = self._one(_BY_IDEMPOTENCY_KEY, user=user, key=key)
        return (turn_from_row(row), row.request_digest) if row else None

    def running(self, session: Session) -> Turn | None:
        row = self._one(SELECT_TURNS.where(turns.c.session_key == session.key, is_running))
        return turn_from_row(row) if row else None

    def first_with_message_id(self, session: Session, message_id: str) -> Turn | None:
        """The earliest turn under that ID which has not been superseded."""
        query = SELECT_TURNS.where(turns.c.session_key == session.key, turns.c.message_id == message_id)
        row = self._one(query.where(turns.c.superseded_by.is_(None)).order_by(turns.c.number).limit(1))
        return turn_from_row(row) if row else None

    def of_session(self, session: Session, request: PageRequest, *, superseded: bool = False) -> Page[Turn]:
        query = SELECT_TURNS.where(turns.c.session_key == session.key)
        return self.page(
            query if superseded else query.where(turns.c.superseded_by.is_(None)), [turns.c.number], request
        )

    def page(
        self, query: sa.Select[*tuple[Any, ...]], order: Sequence[sa.Column[Any]], request: PageRequest
    ) -> Page[Turn]:
        while True:
            with self._database.read() as connection:
                rows = fetch_page(connection, query, order, request, lambda row: row)
            if not any(row.lapsed for row in rows.items):
                return Page([turn_from_row(row) for row in rows.items], rows.next_cursor)
            self.interrupt_lapsed()

    def set_feedback(self, session: Session, number: int, feedback: Feedback) -> None:
        self._update(session, turns.c.number == number, rating=feedback.rating, comment=feedback.comment)

    def request_cancel(self, session: Session, number: int) -> None:
        self._update(session, (turns.c.number == number) & is_running, cancel_requested=True)

    def interrupt_lapsed_if_any(self) -> None:
        self._one(SELECT_TURNS.where(is_lapsed).limit(1))

    def interrupt_lapsed(self) -> None:
        """Fails every running turn whose lease has run out, keeping the text that it last saved."""
        lapsed = sa.select(turns.c.session_key).where(is_lapsed).correlate(None)
        # Their sessions are locked first, as `LeaseStore.finish` relies on.
        owners = sa.select(sessions.c.key).where(sessions.c.key.in_(lapsed)).order_by(sessions.c.key)
        change = sa.update(turns).where(is_lapsed)
        change = change.values(
            status="failed",
            error_code=INTERRUPTED.code,
            error_message=INTERRUPTED.message,
            finished_at=self._clock(),
            worker=None,
            lease_until=None,
        )
        with self._database.write() as connection:
            locked = connection.scalars(owners.with_for_update(key_share=True)).all()
            rows = connection.execute(change.where(turns.c.session_key.in_(locked)).returning(turns)).all()
            for row in rows:
                search.index_turns(connection, row.session_key, [(row.number, row.message, row.reply)])
        for row in rows:
            metrics.turns.labels(row.profile, INTERRUPTED.code).inc()

    def _one(self, query: sa.Select[*tuple[Any, ...]], **values: object) -> Any:
        while True:
            with self._database.read() as connection:
                row = connection.execute(query, values).first()
            if not (row and row.lapsed):
                return row
            self.interrupt_lapsed()

    def _update(self, session: Session, which: sa.ColumnElement[bool], **values: object) -> None:
        with self._database.write() as connection:
            connection.execute(sa.update(turns).where(turns.c.session_key == session.key, which).values(values))


def turn_from_row(row: Any) -> Turn:
    return Turn(
        session_id=row.session_id,
        number=row.number,
        user=row.user_id,
        profile=row.profile,
        message=row.message,
        reply=row.reply,
        status=row.status,
        finish_reason=row.finish_reason,
        error=Failure(row.error_code, row.error_message) if row.error_code else None,
        model=row.model,
        feedback=Feedback(row.rating, row.comment) if row.rating or row.comment else None,
        imported=row.imported,
        opening=row.opening,
        replaces=row.replaces,
        superseded_by=row.superseded_by,
        usage=Usage(row.prompt_tokens, row.reply_tokens, row.cached_tokens),
        first_token_ms=row.first_token_ms,
        created_at=row.created_at,
        finished_at=row.finished_at,
        message_id=row.message_id,
        worker=row.worker,
    )
