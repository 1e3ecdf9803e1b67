"""The writes of a running turn: beginning it, renewing its lease, and finishing it.

A running turn belongs to the worker whose ID is in its row. The worker must keep renewing the turn's lease. If it stops
doing so, whoever next reads the turn marks it as interrupted.

The preconditions of each write are WHERE clauses, so its statements can be sent as one batch.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

import orjson
import sqlalchemy as sa

from chatsvc.domain.errors import InvalidRequest, StorageUnavailable
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.manifest import PromptManifest, dump_manifests
from chatsvc.storage.jobs import JobStore
from chatsvc.storage.quotas import Quota, QuotaStore
from chatsvc.storage.search import index as search_index
from chatsvc.storage.sessions import new_version, no_such_session, set_default_title, update_default_title
from chatsvc.storage.sql.database import Conflict, Database
from chatsvc.storage.sql.schema import UtcDateTime, sessions, turns
from chatsvc.storage.sql.statements import BoundStatement, Statement, execute_all

_INSERT_TURN = Statement(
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
    {lock_rows}""",
    now=UtcDateTime,
)
_COUNT_TURN = Statement(
    """UPDATE sessions SET turn_count = turn_count + 1, last_active_at = :now, closed_at = NULL, profile = :profile
    WHERE key = :session
        AND EXISTS (SELECT 1 FROM turns WHERE session_key = :session AND number = sessions.turn_count + 1)
    RETURNING turn_count, version, window_start, frame_digest, title,
        EXISTS (SELECT 1 FROM turns WHERE session_key = :session AND number = :replaces AND message = :message
            AND status <> 'failed') AS regenerates""",
    now=UtcDateTime,
)

_OUR_TURN = "session_key = :session AND number = :number AND worker = :worker"
_TURN_IS_OURS = f"EXISTS (SELECT 1 FROM turns WHERE {_OUR_TURN})"

# These three serve all of a worker's turns at once. A statement for each turn would keep them all locked for longer.
_RENEW = Statement(
    """UPDATE turns SET lease_until = {clock} + :lease_seconds
    WHERE status = 'running' AND worker = :worker AND session_key IN (SELECT session FROM {given})
    RETURNING session_key, number, cancel_requested""",
    {"session": "bigint"},
)
_SAVE_PROGRESS = Statement(
    """UPDATE turns SET reply = given.reply, recipes = COALESCE(given.manifests, recipes) FROM {given}
    WHERE session_key = given.session AND number = given.turn AND worker = :worker""",
    {"session": "bigint", "turn": "integer", "reply": "text", "manifests": "text"},
)
_ADD_FORMATS = Statement(
    """INSERT INTO frames (session_key, digest, frame) SELECT sessions.key, given.digest, given.format
    FROM {given}, sessions WHERE sessions.key = given.session {lock_rows} ON CONFLICT DO NOTHING""",
    {"session": "bigint", "digest": "text", "format": "text"},
)

# Marking a turn as interrupted takes this lock too. So while we hold it, the turn cannot stop being ours.
_LOCK_SESSION = Statement("SELECT version, closed_at IS NULL AS open FROM sessions WHERE key = :session {lock_rows}")
_UPDATE_SESSION = Statement(
    f"""UPDATE sessions SET last_active_at = :now, version = COALESCE(:version, version),
        window_start = COALESCE(:window_start, window_start), frame_digest = COALESCE(:format_digest, frame_digest)
    WHERE key = :session AND {_TURN_IS_OURS}""",
    now=UtcDateTime,
)
_SUPERSEDE = Statement(
    f"""UPDATE turns SET superseded_by = :number
    WHERE session_key = :session AND number >= :replaces AND number < :number AND superseded_by IS NULL
        AND {_TURN_IS_OURS}"""
)
_INDEX_TURN = Statement(f"INSERT INTO search_index (rowid, terms) SELECT :rowid, {{terms}} WHERE {_TURN_IS_OURS}")
_CLOSE_TURN = Statement(
    f"""UPDATE turns SET status = :status, reply = :reply, finish_reason = :finish_reason, error_code = :error_code,
        error_message = :error_message, prompt_tokens = :prompt_tokens, reply_tokens = :reply_tokens,
        cached_tokens = :cached_tokens, first_token_ms = :first_token_ms, finished_at = :now, tokens = :tokens,
        counted_by = :counted_by, recipes = :manifests, worker = NULL, lease_until = NULL
    WHERE {_OUR_TURN} RETURNING number""",
    now=UtcDateTime,
)


class LeaseLost(Exception):
    """The turn is no longer this worker's: it was marked as interrupted, or its session was deleted."""


class IdempotencyKey(NamedTuple):
    """A client's idempotency key, and the fingerprint of the request that came with it."""

    key: str
    fingerprint: str


@dataclass(frozen=True)
class TurnProgress:
    """A running turn's reply so far. `prompts` is empty unless they have changed since they were last saved."""

    session: Session
    number: int
    reply: str
    prompts: Sequence[Prompt]


@dataclass(frozen=True)
class TurnResult:
    """Everything that is stored when a turn ends. The later fields are set only if the turn is usable."""

    turn: Turn
    prompts: Sequence[Prompt]
    tokens: int | None = None  # the size of the turn's message and reply in later prompts
    counted_by: str | None = None  # the name of the counter that gave `tokens`
    window_start: int | None = None  # where the next prompt's window begins
    jobs: Sequence[str] = ()  # the kinds of background job that the turn makes necessary


class LeaseStore:
    """Makes one worker's writes to its running turns."""

    def __init__(
        self, database: Database, quotas: QuotaStore, jobs: JobStore, worker_id: str, lease_seconds: float
    ) -> None:
        self._database = database
        self._quotas = quotas
        self._jobs = jobs
        self.worker_id = worker_id
        self.lease_seconds = lease_seconds

    def begin(self, session: Session, draft: Turn, idempotency: IdempotencyKey | None) -> tuple[Session, Turn]:
        """Store `draft` as the session's running turn, and return the updated session and the numbered turn.

        A draft numbered 0 takes the next number; any other must get exactly its own. Raises Conflict if it cannot, if
        another turn is running, or if the idempotency key is taken. Also raises RateLimited and QuotaExceeded.
        """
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
            worker=self.worker_id,
            lease_seconds=self.lease_seconds,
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
        )
        if not (rows := self._database.execute_batch([*([rate.charge(1)] if rate else []), insert, count_turn])[-1]):
            self._raise_why_not_begun(session, draft, filter(None, (quota, rate)))
        [row] = rows
        if row.title is None:
            # The turn is stored, so nothing may fail it now. If this write fails, the next turn sets the title.
            with suppress(StorageUnavailable), self._database.write() as connection:
                set_default_title(connection, session.key, draft.message)
        updated = replace(
            session,
            turn_count=row.turn_count,
            version=row.version,
            window_start=row.window_start,
            format_digest=row.frame_digest,
            title=row.title,
            profile=draft.profile,
        )
        return updated, replace(
            draft, number=row.turn_count, worker_id=self.worker_id, needs_reply=bool(row.regenerates)
        )

    def renew(self, running: Sequence[Session], changed: Sequence[TurnProgress]) -> set[tuple[int, int]]:
        """Extend the leases of this worker's turns in these sessions, and save their progress.

        Returns the session key and number of each turn that may go on: it is still ours, and nobody has cancelled it.
        """
        keys = _as_json({"session": session.key} for session in running)
        renewal = _RENEW.bind(rows=keys, worker=self.worker_id, lease_seconds=self.lease_seconds)
        [renewed] = self._database.execute_batch([renewal])
        if changed:
            progress = _as_json(
                {"session": it.session.key, "turn": it.number, "reply": it.reply, "manifests": _manifests(it.prompts)}
                for it in changed
            )
            # Formats go first, because a session's row must be locked before its turn's.
            formats = _store_new_formats((it.session, it.prompts) for it in changed)
            self._database.execute_batch([*formats, _SAVE_PROGRESS.bind(rows=progress, worker=self.worker_id)])
        return {(row.session_key, row.number) for row in renewed if not row.cancel_requested}

    def may_go_on(self, session: Session, number: int) -> bool:
        """Whether a turn is still ours, and not cancelled or being erased. If SQL does not answer, it may go on."""
        ours = sa.select(turns.c.number).filter_by(session_key=session.key, number=number, worker=self.worker_id)
        wanted = ours.where(~turns.c.cancel_requested).join_from(turns, sessions).where(sessions.c.deleted_at.is_(None))
        with suppress(StorageUnavailable), self._database.read() as connection:
            return connection.scalar(wanted) is not None
        return True

    def finish(self, session: Session, result: TurnResult) -> str | None:
        """Store the reply and release the lease, in one transaction. Raises LeaseLost if the turn is no longer ours.

        Returns the session's new version, under which a hot copy may be written. It is None if the turn is not usable,
        or if the session was changed or closed while the turn ran.
        """
        turn, ours = result.turn, self._ours(session, result.turn.number)
        version = None if result.window_start is None else new_version()
        statements = [
            _LOCK_SESSION.bind(session=session.key),
            _UPDATE_SESSION.bind(
                **ours,
                now=turn.finished_at,
                version=version,
                window_start=result.window_start,
                format_digest=result.prompts[0].format.digest if result.prompts else None,
            ),
            *_store_new_formats([(session, result.prompts)]),
        ]
        if turn.replaces and turn.usable:
            statements.append(_SUPERSEDE.bind(**ours, replaces=turn.replaces))
        if quota := self._quotas.daily_tokens(turn.user):
            # Charged even if the lease is lost, or deleting a session in mid-reply would be a way round the quota.
            statements.append(quota.charge(turn.usage.total))
        entry = search_index.turn_entry(
            self._database.engine.name, session.key, turn.number, search_index.turn_terms(turn.message, turn.reply)
        )
        close = _CLOSE_TURN.bind(
            **ours,
            status=turn.status,
            reply=turn.reply,
            finish_reason=turn.finish_reason,
            error_code=turn.error and turn.error.code,
            error_message=turn.error and turn.error.message,
            prompt_tokens=turn.usage.prompt_tokens,
            reply_tokens=turn.usage.reply_tokens,
            cached_tokens=turn.usage.cached_tokens,
            first_token_ms=turn.first_token_ms,
            now=turn.finished_at,
            tokens=result.tokens,
            counted_by=result.counted_by,
            manifests=_manifests(result.prompts),
        )
        statements += [self._jobs.enqueue(session, kind) for kind in result.jobs]
        statements += [_INDEX_TURN.bind(**ours, **entry), close]
        if turn.replaces and turn.usable:
            with self._database.write() as connection:
                locked, *_, closed = execute_all(connection, statements)
                if closed:
                    update_default_title(connection, session, turn)
        else:
            locked, *_, closed = self._database.execute_batch(statements)
        if not closed:
            raise LeaseLost
        return version if locked[0].version == session.version and locked[0].open else None

    def _ours(self, session: Session, number: int) -> dict[str, object]:
        return {"session": session.key, "number": number, "worker": self.worker_id}

    def _raise_why_not_begun(self, session: Session, draft: Turn, quotas: Iterable[Quota]) -> NoReturn:
        """The insert matched no row, so find the precondition that did not hold."""
        owned = sa.select(sessions.c.turn_count).filter_by(key=session.key, user_id=session.user, deleted_at=None)
        replaceable = sa.select(turns.c.number).filter_by(
            session_key=session.key, number=draft.replaces, superseded_by=None
        )
        with self._database.write() as connection:
            if (turn_count := connection.scalar(owned)) is None:
                raise no_such_session()
            if draft.replaces and not connection.scalar(replaceable):
                raise InvalidRequest(
                    f"replaces: this session has no turn {draft.replaces}, or it was replaced already."
                )
            if draft.number in (0, turn_count + 1):
                for quota in quotas:
                    quota.enforce(connection)
        raise Conflict


def _manifests(prompts: Sequence[Prompt]) -> str | None:
    return dump_manifests(map(PromptManifest.from_prompt, prompts))


def _store_new_formats(used: Iterable[tuple[Session, Sequence[Prompt]]]) -> list[BoundStatement]:
    rows = [
        {"session": session.key, "digest": prompts[0].format.digest, "format": prompts[0].format.json}
        for session, prompts in used
        if prompts and prompts[0].format.digest != session.format_digest
    ]
    return [_ADD_FORMATS.bind(rows=_as_json(rows))] if rows else []


def _as_json(rows: Iterable[dict[str, object]]) -> str:
    return orjson.dumps(list(rows)).decode()
