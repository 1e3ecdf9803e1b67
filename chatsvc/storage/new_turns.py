"""The write that begins a turn: it stores the message, with its files and the session's title, in one transaction.

The preconditions are WHERE clauses, so the statements can be sent as one batch.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

import sqlalchemy as sa

from chatsvc.domain.errors import InvalidRequest, QueueFull
from chatsvc.domain.parts import dump_content, files_of
from chatsvc.domain.requests import TurnOptions
from chatsvc.domain.retries import Attempt
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import title_from
from chatsvc.domain.turns import PastTurn, Turn
from chatsvc.storage.leases import LeaseStore
from chatsvc.storage.quotas import Quota, QuotaStore
from chatsvc.storage.recent_requests import record_request
from chatsvc.storage.search import index as search_index
from chatsvc.storage.sessions import no_such_session
from chatsvc.storage.sql.database import Conflict, Database
from chatsvc.storage.sql.schema import UtcDateTime, sessions, turns
from chatsvc.storage.sql.statements import BoundStatement, Statement, given_rows
from chatsvc.storage.turn_rows import dump_echoes, dump_options, history_digest

_INSERT_TURN = Statement(
    """INSERT INTO turns (session_key, number, user_id, profile, status, message, model, opening, replaces, message_id,
        idempotency_key, request_digest, created_at, worker, lease_until, parts, options, echoes,
        history_digest, change_number)
    SELECT key, turn_count + 1, user_id, :profile, :status, :message, :model, :opening, NULLIF(:replaces, 0),
        :message_id, :idempotency_key, :request_digest, :now, :worker, {clock} + :lease_seconds, :parts, :options,
        :echoes, :history_digest, changes + 1
    FROM sessions
    WHERE key = :session AND user_id = :user AND deleted_at IS NULL AND :number IN (0, turn_count + 1)
        AND queued_turns <= :max_ahead AND handler = 'bot'
        AND (:replaces = 0 OR EXISTS (
            SELECT 1 FROM turns WHERE session_key = :session AND number = :replaces AND superseded_by IS NULL))
        AND NOT EXISTS (SELECT 1 FROM allowances WHERE digest = :rate AND used > :rate_limit)
        AND NOT EXISTS (SELECT 1 FROM allowances WHERE digest = :quota AND used >= :quota_limit AND resets_at > :epoch)
    {lock_rows}""",
    now=UtcDateTime,
)
_ATTACH_FILES = Statement(
    """INSERT INTO attachments (session_key, number, file_id)
    SELECT turns.session_key, turns.number, given.file FROM {given}, sessions, turns
    WHERE sessions.key = :session AND turns.session_key = :session AND turns.number = sessions.turn_count + 1""",
    {"file": "text"},
)
_KEEP_FILES = Statement(
    """UPDATE files SET expires_at = NULL
    WHERE id IN (SELECT file FROM {given}) AND EXISTS (SELECT 1 FROM attachments WHERE file_id = files.id)""",
    {"file": "text"},
)
# If the metadata has changed since it was read, its search terms would be stale. The next turn sets the title then.
_NEEDS_TITLE = """EXISTS (SELECT 1 FROM sessions JOIN turns ON session_key = key AND number = turn_count + 1
    WHERE key = :session AND title IS NULL AND CAST(metadata AS text) = :metadata)"""
_SET_TITLE = [
    Statement(f"DELETE FROM search_index WHERE rowid = :rowid AND {_NEEDS_TITLE}"),
    Statement(f"INSERT INTO search_index (rowid, terms) SELECT :rowid, {{terms}} WHERE {_NEEDS_TITLE}"),
    Statement(f"UPDATE sessions SET title = :title WHERE key = :session AND {_NEEDS_TITLE}"),
]
_COUNT_TURN = Statement(
    """UPDATE sessions SET turn_count = turn_count + 1, last_active_at = :now, closed_at = NULL, profile = :profile,
        queued_turns = queued_turns + :queued, has_documents = has_documents OR :has_documents, changes = changes + 1
    WHERE key = :session
        AND EXISTS (SELECT 1 FROM turns WHERE session_key = :session AND number = sessions.turn_count + 1)
    RETURNING turn_count, version, window_start, frame_digest, title, has_documents,
        EXISTS (SELECT 1 FROM turns WHERE session_key = :session AND number = :replaces AND message = :message
            AND status <> 'failed') AS regenerates""",
    now=UtcDateTime,
)


class IdempotencyKey(NamedTuple):
    """A client's idempotency key, and the fingerprint of the request that came with it."""

    key: str
    fingerprint: str


class NewTurnStore:
    """Stores new turns, either under this worker's lease or in their session's queue."""

    def __init__(self, database: Database, quotas: QuotaStore, leases: LeaseStore, max_queued: int) -> None:
        self._database = database
        self._quotas = quotas
        self._leases = leases
        self._max_queued = max_queued

    def begin(
        self,
        session: Session,
        draft: Turn,
        idempotency: IdempotencyKey | None,
        options: TurnOptions,
        history: Sequence[PastTurn],
        attempt: Attempt | None,
    ) -> tuple[Session, Turn]:
        """Store `draft`, which is running or queued, and return the updated session and the numbered turn.

        A draft numbered 0 takes the next number; any other must get exactly its own. Raises Conflict if it cannot, if
        another turn is in its way, if a human has the session, or if the idempotency key or the attempt's
        digest is taken. Also raises RateLimited, QuotaExceeded and QueueFull. `history` is the earlier turns that the
        client sent, by which it will be recognised.
        """
        is_queued, attached = draft.status == "queued", files_of(draft.content)
        worker_id = None if is_queued else self._leases.worker_id
        rate, quota = self._quotas.turn_rate(session.user), self._quotas.daily_tokens(session.user)
        insert = _INSERT_TURN.bind(
            session=session.key,
            user=draft.user,
            number=draft.number,
            profile=draft.profile,
            message=draft.message,
            model=draft.model,
            opening=draft.opening,
            replaces=draft.replaces or 0,
            message_id=draft.message_id,
            idempotency_key=idempotency and idempotency.key,
            request_digest=idempotency and idempotency.fingerprint,
            now=draft.created_at,
            epoch=draft.created_at.timestamp(),
            status=draft.status,
            parts=dump_content(draft.content),
            options=dump_options(options if is_queued else None),
            echoes=dump_echoes(draft.echoes),
            history_digest=history_digest(history) if history or not session.turn_count else None,
            max_ahead=self._max_queued - 1 if is_queued else 0,
            worker=worker_id,
            lease_seconds=None if is_queued else self._leases.lease_seconds,
            rate=rate and rate.digest,
            rate_limit=rate and rate.limit,
            quota=quota and quota.digest,
            quota_limit=quota and quota.limit,
        )
        count_turn = _COUNT_TURN.bind(
            session=session.key,
            now=draft.created_at,
            profile=draft.profile,
            replaces=draft.replaces or 0,
            message=draft.message if draft.replaces else "",
            queued=int(is_queued),
            has_documents=any(not file.is_image for file in attached),
        )
        statements = [*([rate.charge(1)] if rate else []), insert]
        if attempt:
            statements.append(record_request(attempt, session.key, uncounted=1))
        if attached:
            ids = given_rows({"file": file.file_id} for file in attached)
            statements += [_ATTACH_FILES.bind(rows=ids, session=session.key), _KEEP_FILES.bind(rows=ids)]
        if session.title is None and draft.subject:
            statements += _set_title(session, title_from(draft.subject))
        if not (rows := self._database.execute_batch([*statements, count_turn])[-1]):
            self._raise_why_not_begun(session, draft, filter(None, (rate, quota)))
        [row] = rows
        updated = replace(
            session,
            turn_count=row.turn_count,
            version=row.version,
            window_start=row.window_start,
            format_digest=row.frame_digest,
            title=row.title,
            has_documents=bool(row.has_documents),
            profile=draft.profile,
        )
        return updated, replace(
            draft, number=row.turn_count, worker_id=worker_id, withdraw_if_unanswered=bool(row.regenerates)
        )

    def _raise_why_not_begun(self, session: Session, draft: Turn, quotas: Iterable[Quota]) -> NoReturn:
        """The insert matched no row, so find the precondition that did not hold."""
        owned = sa.select(sessions).filter_by(key=session.key, user_id=session.user, deleted_at=None)
        replaceable = sa.select(turns.c.number).filter_by(
            session_key=session.key, number=draft.replaces, superseded_by=None
        )
        with self._database.write() as connection:
            if not (row := connection.execute(owned).first()):
                raise no_such_session()
            if row.handler == "human":
                raise Conflict
            if draft.replaces and not connection.scalar(replaceable):
                raise InvalidRequest(
                    f"replaces: this session has no turn {draft.replaces}, or it was replaced already."
                )
            if draft.status == "queued" and row.queued_turns >= self._max_queued:
                message = f"This session has {row.queued_turns} queued messages, which is the limit."
                raise QueueFull(message, session_id=session.id)
            if draft.number in (0, row.turn_count + 1):
                for quota in quotas:
                    quota.enforce(connection)
        raise Conflict


def _set_title(session: Session, title: str) -> list[BoundStatement]:
    entry = search_index.session_entry(session.key, title, session.metadata)
    values = {"session": session.key, "title": title, "metadata": json.dumps(session.metadata), **entry}
    return [statement.bind(**values) for statement in _SET_TITLE]
