"""The store of recent requests that had no idempotency key, by which their retries find what they stored.

A request is recorded in the transaction that stores its turns. Its digest is unique for its user, so of two attempts
that race, one gets Conflict and then finds the other.
"""

from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from chatsvc.domain.clock import Clock
from chatsvc.domain.retries import Attempt
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import UtcDateTime, recent_requests, sessions
from chatsvc.storage.sql.statements import BoundStatement, Statement

# Long enough for a turn of many slow steps, and then for its retries.
KEPT_FOR = timedelta(hours=1)

_RECORD = Statement(
    """INSERT INTO recent_requests (user_id, digest, session_key, number, is_marked, created_at)
    SELECT user_id, :digest, session_key, number, :is_marked, :received_at FROM turns
    WHERE session_key = :session AND number = (SELECT turn_count + :uncounted FROM sessions WHERE key = :session)""",
    received_at=UtcDateTime,
)
_FIND = Statement.of(
    sa.select(sessions.c.id, *recent_requests.c["number", "is_marked", "created_at", "retried_at"])
    .join_from(recent_requests, sessions)
    .where(recent_requests.c.user_id == sa.bindparam("user"), recent_requests.c.digest == sa.bindparam("digest"))
)
_FORGET = Statement(
    "DELETE FROM recent_requests WHERE user_id = :user AND digest = :digest AND created_at = :received_at",
    received_at=UtcDateTime,
)


class RecentRequest(NamedTuple):
    """An earlier request, with the session and the last turn that it stored."""

    session_id: str
    number: int
    is_marked: bool
    received_at: datetime
    retried_at: datetime | None


def record_request(attempt: Attempt, session_key: int, *, uncounted: int = 0) -> BoundStatement:
    """The statement that records a request for a session's last turn, which `turn_count` may not include yet."""
    return _RECORD.bind(
        digest=attempt.digest,
        is_marked=bool(attempt.is_marked),
        received_at=attempt.received_at,
        session=session_key,
        uncounted=uncounted,
    )


class RecentRequestStore:
    """Finds and forgets the requests."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock

    def find(self, user: str, digest: str) -> RecentRequest | None:
        """The user's last request that had this digest."""
        rows = self._database.fetch(_FIND.bind(user=user, digest=digest))
        return RecentRequest(*rows[0]) if rows else None

    def note_retry(self, user: str, retry: Attempt) -> None:
        """Record when a request was last retried."""
        change = sa.update(recent_requests).filter_by(user_id=user, digest=retry.digest)
        with self._database.write() as connection:
            connection.execute(change.values(retried_at=retry.received_at))

    def forget(self, user: str, digest: str, request: RecentRequest) -> None:
        """Free a digest for a new request, unless another has taken it since `request` was read."""
        self._database.execute_batch([_FORGET.bind(user=user, digest=digest, received_at=request.received_at)])

    def delete_expired(self) -> None:
        """Forget the requests that no client is retrying any more."""
        with self._database.write() as connection:
            connection.execute(
                sa.delete(recent_requests).where(recent_requests.c.created_at < self._clock() - KEPT_FOR)
            )
