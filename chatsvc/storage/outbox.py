"""The webhook deliveries that are still to be made. Each is written in the transaction of its event."""

import json
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import NotFound
from chatsvc.domain.paging import Page, PageRequest
from chatsvc.domain.webhooks import Delivery, DeliveryStatus, WebhookEvent
from chatsvc.settings import Settings
from chatsvc.storage.jobs import JobStore
from chatsvc.storage.sessions import LOCK_SESSION
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.paging import fetch_page
from chatsvc.storage.sql.schema import UtcDateTime, deliveries, sessions
from chatsvc.storage.sql.statements import BoundStatement, Statement, execute_all

RETRY_BATCH = 100
_SELECT = sa.select(deliveries, sessions.c.id.label("session_id"), sessions.c.user_id)
_SELECT = _SELECT.outerjoin_from(deliveries, sessions)
_UPCOMING = Statement.of(
    _SELECT.where(
        deliveries.c.session_key == sa.bindparam("session"), deliveries.c.receiver == sa.bindparam("receiver")
    )
    .where(deliveries.c.due_at.is_not(None))
    .order_by(deliveries.c.due_at, deliveries.c.key)
    .limit(2)
)
_DUE_ANNOUNCEMENT = Statement.of(
    _SELECT.where(deliveries.c.session_key.is_(None), deliveries.c.receiver == sa.bindparam("receiver"))
    .where(deliveries.c.due_at <= sa.bindparam("now"))
    .order_by(deliveries.c.key)
    .limit(1)
)
_POSTPONE = Statement("UPDATE deliveries SET due_at = :until WHERE id = :id AND due_at <= :now RETURNING id")
_REMOVE = Statement("DELETE FROM deliveries WHERE id = :id")
_PAUSE = Statement(
    """INSERT INTO allowances (digest, used, resets_at) VALUES (:key, :is_gone, :until)
    ON CONFLICT (digest) DO UPDATE SET used = excluded.used, resets_at = excluded.resets_at"""
)
_PAUSE_OF = Statement("SELECT used, resets_at FROM allowances WHERE digest = :key AND resets_at > :now")


class Pause(NamedTuple):
    """A receiver has asked to be left alone for so many more seconds. If it `is_gone`, its events fail meanwhile."""

    seconds: float = 0
    is_gone: bool = False


def add_delivery_if(condition: str) -> Statement:
    """The statement that adds a delivery if this SQL condition holds, unless its session has been deleted."""
    return Statement(
        f"""INSERT INTO deliveries (id, session_key, receiver, type, created_at, due_at, body)
        SELECT :id, key, :receiver, :type, :now, :due_at, :body FROM sessions
        WHERE key = :session AND deleted_at IS NULL AND {condition}""",
        now=UtcDateTime,
    )


def add_announcement_if(condition: str) -> Statement:
    """The same, for an event that belongs to no session."""
    return Statement(
        f"""INSERT INTO deliveries (id, receiver, type, created_at, due_at, body)
        SELECT :id, :receiver, :type, :now, :due_at, :body WHERE {condition}""",
        now=UtcDateTime,
    )


_ADD = add_delivery_if("TRUE")


def webhook_job(receiver: str) -> str:
    """The kind of job that sends one session's events to this receiver."""
    return f"webhook_{receiver}"


class Outbox:
    """A delivery is deleted once its receiver has acknowledged it, or with its session."""

    def __init__(self, database: Database, jobs: JobStore, settings: Settings, clock: Clock) -> None:
        self._database = database
        self._jobs = jobs
        self._receivers = {receiver.key: receiver for receiver in settings.webhooks}
        self._clock = clock

    def statements(
        self, session_key: int, event: WebhookEvent, add: Statement = _ADD, **values: object
    ) -> list[BoundStatement]:
        """What records an event, for each receiver that wants it. `values` are for the condition of `add`."""
        statements = []
        for delivery in self._deliveries(event):
            job = self._jobs.enqueue_by_key(session_key, event.user, webhook_job(delivery["receiver"]))
            statements += [add.bind(**values | delivery | {"session": session_key}), job]
        return statements

    def announcements(self, event: WebhookEvent, add: Statement, values: dict[str, object]) -> list[BoundStatement]:
        """The same, for an event that belongs to no session. It has no job; see `take_announcement`."""
        return [add.bind(**values | delivery) for delivery in self._deliveries(event)]

    def take_announcement(self, receiver: str, seconds: float) -> Delivery | None:
        """The first one that is due for this receiver. Other workers leave it alone for `seconds`."""
        now = self._clock().timestamp()
        for row in self._database.fetch(_DUE_ANNOUNCEMENT.bind(receiver=receiver, now=now)):
            if self._database.execute_batch([_POSTPONE.bind(id=row.id, now=now, until=now + seconds)])[0]:
                return self._from_row(row)
        return None

    def erase_announcements(self, user: str) -> None:
        """Delete those that name this user."""
        names_user = deliveries.c.body.contains(json.dumps({"user": user})[1:-1], autoescape=True)
        with self._database.write() as connection:
            connection.execute(sa.delete(deliveries).where(deliveries.c.session_key.is_(None), names_user))

    def add(self, connection: sa.Connection, session_key: int, event: WebhookEvent) -> None:
        """Record an event within the caller's transaction, which has locked the session."""
        execute_all(connection, self.statements(session_key, event))

    def upcoming(self, session_key: int, receiver: str) -> list[Delivery]:
        """The first two of a session's pending deliveries to one receiver, by when they are due."""
        return list(map(self._from_row, self._database.fetch(_UPCOMING.bind(session=session_key, receiver=receiver))))

    def pause(self, receiver: str, pause: Pause) -> None:
        """It holds for all workers, until it runs out or a delivery is retried by hand."""
        until = self._clock().timestamp() + pause.seconds
        self._database.execute_batch([_PAUSE.bind(key=webhook_job(receiver), is_gone=int(pause.is_gone), until=until)])

    def pause_of(self, receiver: str) -> Pause:
        """What is left of it."""
        now = self._clock().timestamp()
        rows = self._database.fetch(_PAUSE_OF.bind(key=webhook_job(receiver), now=now))
        return Pause(rows[0].resets_at - now, bool(rows[0].used)) if rows else Pause()

    def remove(self, delivery: Delivery) -> None:
        """Forget a delivery that was acknowledged."""
        self._database.execute_batch([_REMOVE.bind(id=delivery.id)])

    def note_failure(self, delivery: Delivery, error: str, again_after: float | None) -> None:
        """Count a failed attempt. With no `again_after`, it was the last."""
        due_at = None if again_after is None else self._clock().timestamp() + again_after
        change = sa.update(deliveries).filter_by(id=delivery.id)
        with self._database.write() as connection:
            connection.execute(change.values(attempts=deliveries.c.attempts + 1, last_error=error, due_at=due_at))

    def page(self, status: DeliveryStatus | None, request: PageRequest) -> Page[Delivery]:
        """A page of the deliveries, in the order of their events."""
        has_failed = deliveries.c.due_at.is_(None)
        query = _SELECT.where(has_failed if status == "failed" else ~has_failed) if status else _SELECT
        with self._database.snapshot() as connection:
            return fetch_page(connection, query, [deliveries.c.key], request, self._from_row)

    def retry(self, delivery_id: str | None) -> int:
        """Make one delivery due now, or else every one, and count them. Raises NotFound for an unknown ID.

        Those for receivers that the settings no longer have are left as they are.
        """
        query = _SELECT.where(deliveries.c.receiver.in_(self._receivers)).order_by(deliveries.c.key).limit(RETRY_BATCH)
        query, count, last = query.where(deliveries.c.id == delivery_id) if delivery_id else query, 0, 0
        while True:
            with self._database.read() as connection:
                if not (rows := connection.execute(query.where(deliveries.c.key > last)).all()):
                    break
            for receiver in {row.receiver for row in rows}:
                self.pause(receiver, Pause())
            count, last = count + sum(map(self._make_due, rows)), rows[-1].key
        if delivery_id and not count:
            raise NotFound("There is no such delivery to a configured receiver. It may have succeeded since.")
        return count

    def _deliveries(self, event: WebhookEvent) -> Iterator[dict[str, Any]]:
        for key in (key for key, receiver in self._receivers.items() if event.type in receiver.events):
            now = self._clock()
            timestamp = now.astimezone(UTC).isoformat().replace("+00:00", "Z")
            yield {
                "id": f"msg_{secrets.token_hex(16)}",
                "receiver": key,
                "type": event.type,
                "now": now,
                "due_at": now.timestamp(),
                "body": json.dumps({"type": event.type, "timestamp": timestamp, "data": event.data}),
            }

    def _make_due(self, row: Any) -> bool:
        change = sa.update(deliveries).filter_by(id=row.id).values(due_at=self._clock().timestamp())
        with self._database.write() as connection:
            if row.session_key:
                LOCK_SESSION.bind(session=row.session_key).execute(connection)
                self._jobs.enqueue_by_key(row.session_key, row.user_id, webhook_job(row.receiver)).execute(connection)
            return bool(connection.execute(change).rowcount)

    def _from_row(self, row: Any) -> Delivery:
        receiver = self._receivers.get(row.receiver)
        return Delivery(
            id=row.id,
            receiver=row.receiver,
            url=receiver.address if receiver else None,
            type=row.type,
            session_id=row.session_id,
            created_at=row.created_at,
            attempts=row.attempts,
            next_attempt_at=None if row.due_at is None else datetime.fromtimestamp(row.due_at, UTC),
            last_error=row.last_error,
            body=row.body,
        )
