"""The writes to turns that no worker holds, and that have not ended for good: queued, waiting or failed ones.

Each write names the revision that its caller read, so of several that race, only one takes effect.
"""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from chatsvc.domain.clock import Clock
from chatsvc.domain.parts import dump_content, with_calls_closed
from chatsvc.domain.requests import TurnOptions, TurnOverrides
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.domain.webhooks import WebhookEvent
from chatsvc.storage.leases import LeaseStore
from chatsvc.storage.outbox import Outbox
from chatsvc.storage.quotas import QuotaStore
from chatsvc.storage.search import index as search_index
from chatsvc.storage.sessions import SessionStore, new_version, next_change, require_locked
from chatsvc.storage.sql.database import Conflict, Database
from chatsvc.storage.sql.schema import DatabaseClock, is_queued, is_running, lease_has_expired, sessions, turns
from chatsvc.storage.turn_rows import OPTIONS, dump_echoes, progress_columns

_later = turns.alias("later")
_has_been_overtaken = sa.exists().where(
    _later.c.session_key == turns.c.session_key,
    _later.c.number > turns.c.number,
    _later.c.status != "queued",
    ~_later.c.withdrawn,
)


class PendingTurnStore:
    """Gives such a turn to this worker, or ends it."""

    def __init__(
        self,
        database: Database,
        session_store: SessionStore,
        leases: LeaseStore,
        quotas: QuotaStore,
        outbox: Outbox,
        clock: Clock,
    ) -> None:
        self._database = database
        self._sessions = session_store
        self._leases = leases
        self._quotas = quotas
        self._outbox = outbox
        self._clock = clock

    def options(self, session: Session, number: int) -> TurnOptions:
        """What was stored for taking the turn further."""
        with self._database.read() as connection:
            stored = connection.scalar(sa.select(turns.c.options).filter_by(session_key=session.key, number=number))
        return OPTIONS.validate_json(stored) if stored else TurnOptions(TurnOverrides(), {})

    def is_overtaken(self, session: Session, turn: Turn) -> bool:
        """Whether a later turn has begun. Its prompt may hold this turn, which therefore may not change any more."""
        if _may_end_late(turn, session.handler):
            return False
        with self._database.read() as connection:
            this_turn = sa.select(_has_been_overtaken).select_from(turns)
            return bool(connection.scalar(this_turn.where(_is(session, turn))))

    def take(self, session: Session, read: Turn, changed: Turn) -> tuple[Session, Turn]:
        """Lease a turn, storing it as `changed`. Returns the session and the turn as they now are.

        Raises Conflict if the turn is no longer as it was `read`, if it is overtaken, or if another one is open.
        A failed turn can be tried again without end, so that counts as a new turn towards the user's limits. A queued
        one has been counted, but the turns ahead of it may have used up the quota.
        """
        lease = sa.update(turns).where(_is_unchanged(session, read), turns.c.superseded_by.is_(None))
        lease = lease.where(~turns.c.cancel_requested).values(
            **progress_columns(changed),
            status="running",
            revision=read.revision + 1,
            opening=changed.opening,
            echoes=dump_echoes(changed.echoes),
            worker=self._leases.worker_id,
            lease_until=DatabaseClock() + self._leases.lease_seconds,
            attempt=changed.attempt,
            error_code=None,
            error_message=None,
            finished_at=None,
            tokens=None,
            counted_by=None,
        )
        try:
            with self._database.write() as connection:
                if read.status == "failed" and (rate := self._quotas.turn_rate(session.user)):
                    rate.enforce(connection, 1)
                if not _may_end_late(read, require_locked(connection, session).handler):
                    lease = lease.where(~_has_been_overtaken)
                if not connection.execute(lease.values(change_number=next_change(connection, session.key))).rowcount:
                    raise Conflict
                if read.status != "waiting" and (quota := self._quotas.daily_tokens(session.user)):
                    quota.enforce(connection)
                updated = self._update_session(connection, session, changes_history=read.usable)
        except sa.exc.IntegrityError:
            raise Conflict from None
        running = replace(changed, status="running", error=None, finished_at=None, revision=read.revision + 1)
        return updated, replace(running, worker_id=self._leases.worker_id)

    def cancel(self, session: Session, turn: Turn) -> None:
        """End a waiting turn, closing its open calls, or withdraw a queued one. A turn that has changed is left."""
        self.end(session, [replace(turn, withdraw_if_unanswered=turn.status == "queued", status="cancelled")])

    def end(self, session: Session, ended: Sequence[Turn]) -> None:
        """Store the final status of queued or waiting turns, leaving out any that has changed since it was read."""
        closed = [turn.with_content(with_calls_closed(turn.content)) for turn in ended]
        analyses = [search_index.analyse_turn(turn.message, turn.reply, turn.content) for turn in closed]
        with self._database.write() as connection:
            require_locked(connection, session)
            change_number = next_change(connection, session.key)
            for turn, analysis in zip(closed, analyses, strict=True):
                close = sa.update(turns).where(_is_unchanged(session, turn))
                close = close.values(
                    parts=dump_content(turn.content),
                    status=turn.status,
                    withdrawn=turn.withdrawn,
                    error_code=turn.error and turn.error.code,
                    error_message=turn.error and turn.error.message,
                    revision=turn.revision + 1,
                    finished_at=self._clock(),
                    options=None,
                    change_number=change_number,
                )
                if connection.execute(close).rowcount:
                    search_index.replace_entries(connection, session.key, {turn.number: analysis})
                    self._outbox.add(connection, session.key, WebhookEvent.of_turn(turn))
            self._update_session(connection, session, changes_history=any(turn.usable for turn in closed))

    def stalled_queues(self, limit: int) -> list[Session]:
        """Sessions that have a queued turn, and no running one whose worker would start it."""
        queued = sa.select(turns.c.session_key).where(is_queued)
        busy = sa.exists().where(turns.c.session_key == sessions.c.key, is_running, ~lease_has_expired)
        query = sa.select(sessions).where(sessions.c.key.in_(queued), sessions.c.deleted_at.is_(None), ~busy)
        with self._database.read() as connection:
            return [self._sessions.from_row(row) for row in connection.execute(query.limit(limit))]

    def _update_session(self, connection: sa.Connection, session: Session, *, changes_history: bool) -> Session:
        queued = sa.select(sa.func.count()).where(turns.c.session_key == session.key, is_queued).scalar_subquery()
        update = sa.update(sessions).filter_by(key=session.key)
        update = update.values(queued_turns=queued, last_active_at=self._clock())
        if changes_history:
            update = update.values(version=new_version())
        return self._sessions.from_row(connection.execute(update.returning(sessions)).one())


def _may_end_late(turn: Turn, handler: str) -> bool:
    """While a human has the session, the turns after a waiting one have no prompts. So it can still be answered."""
    return turn.status == "waiting" and handler == "human"


def _is(session: Session, turn: Turn) -> sa.ColumnElement[bool]:
    return (turns.c.session_key == session.key) & (turns.c.number == turn.number)


def _is_unchanged(session: Session, turn: Turn) -> sa.ColumnElement[bool]:
    """A turn whose lease has expired can read as failed while its row still says that it is running."""
    return _is(session, turn) & (turns.c.revision == turn.revision) & (turns.c.status != "running")
