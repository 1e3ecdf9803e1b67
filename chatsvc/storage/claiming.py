"""The first write in a turn's life. Its conditions are in the statements, so that they can be sent all at once."""

from contextlib import suppress
from dataclasses import replace

import sqlalchemy as sa

from chatsvc.domain import Session, Turn
from chatsvc.errors import InvalidRequest, StorageUnavailable
from chatsvc.storage.allowances import Allowance
from chatsvc.storage.database import Conflict, Database
from chatsvc.storage.portable import portable
from chatsvc.storage.schema import sessions, turns
from chatsvc.storage.sessions import name_after, no_such_session

_INSERT_TURN = portable(
    """INSERT INTO turns (session_key, number, user_id, profile, status, message, model, opening, replaces, message_id,
        idempotency_key, request_digest, created_at, worker, lease_until)
    SELECT key, turn_count + 1, user_id, :profile, 'running', :message, :model, :opening, NULLIF(:replaces, 0),
        :message_id, :idempotency_key, :request_digest, :now, :worker, {clock} + :lease_seconds
    FROM sessions
    WHERE key = :session AND user_id = :user AND deleted_at IS NULL AND :number IN (0, turn_count + 1)
        AND (:replaces = 0 OR EXISTS (
            SELECT 1 FROM turns WHERE session_key = :session AND number = :replaces AND superseded_by IS NULL))
        AND NOT EXISTS (SELECT 1 FROM allowances WHERE digest = :rate AND used > :rate_limit)
        AND NOT EXISTS (SELECT 1 FROM allowances WHERE digest = :quota AND used >= :quota_limit AND resets_at > :epoch)
    {locking}"""
)
_COUNT_TURN = portable(
    """UPDATE sessions SET turn_count = turn_count + 1, last_active_at = :now, closed_at = NULL, profile = :profile
    WHERE key = :session
        AND EXISTS (SELECT 1 FROM turns WHERE session_key = :session AND number = sessions.turn_count + 1)
    RETURNING turn_count, version, window_start, frame_digest, title, profile"""
)


def claim_turn(
    database: Database,
    session: Session,
    draft: Turn,
    lease_seconds: float,
    idempotency: tuple[str, str] | None,
    rate: Allowance | None,
    quota: Allowance | None,
) -> tuple[Session, Turn]:
    """Stores `draft` as the session's running turn, and returns both as they now are.

    Raises Conflict if a turn is running, the idempotency key is taken, or a draft with a number cannot get it.
    """
    key, request_digest = idempotency or (None, None)
    values = vars(draft) | {
        "session": session.key,
        "replaces": draft.replaces or 0,
        "idempotency_key": key,
        "request_digest": request_digest,
        "now": draft.created_at,
        "epoch": draft.created_at.timestamp(),
        "lease_seconds": lease_seconds,
        "rate": rate and rate.digest,
        "rate_limit": rate and rate.limit,
        "quota": quota and quota.digest,
        "quota_limit": quota and quota.limit,
    }
    spending = [rate.spending(1)] if rate else []
    if not (counted := database.at_once([*spending, (_INSERT_TURN, values), (_COUNT_TURN, values)])[-1]):
        raise _refusal(database, session, draft, [it for it in (quota, rate) if it])
    if counted[0].title is None:
        # The turn is stored, so nothing may fail it now. The next one would name the session instead.
        with suppress(StorageUnavailable), database.write() as connection:
            name_after(connection, session, draft.message)
    return replace(session, **counted[0]._asdict()), replace(draft, number=counted[0].turn_count)


def _refusal(database: Database, session: Session, draft: Turn, allowances: list[Allowance]) -> Exception:
    """Finds out which condition did not hold."""
    owned = sa.select(sessions.c.turn_count).filter_by(key=session.key, user_id=session.user, deleted_at=None)
    replaceable = sa.select(turns.c.number).filter_by(
        session_key=session.key, number=draft.replaces, superseded_by=None
    )
    with database.write() as connection:
        if (turn_count := connection.scalar(owned)) is None:
            return no_such_session()
        if draft.replaces and not connection.scalar(replaceable):
            return InvalidRequest(f"replaces: this session has no turn {draft.replaces}, or it was replaced already.")
        if draft.number in (0, turn_count + 1):
            for allowance in allowances:
                allowance.draw(connection, 0)
    return Conflict()
