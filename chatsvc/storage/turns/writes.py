"""Carries out the transitions of `domain/lifecycle.py`.

The conditions of each write are WHERE clauses, so its statements can be sent as one batch. A transition first updates
the turn's row, if its guard holds, and gives it the session's next change number. Every effect depends on finding that
number, which the session's own row gets last. So a write that is repeated, or that comes too late, does nothing.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple, NoReturn

import sqlalchemy as sa

from chatsvc.domain import lifecycle
from chatsvc.domain.approvals import STAFF, with_deadlines
from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import InvalidRequest, NotFound, QueueFull
from chatsvc.domain.lifecycle import BEGIN, CHECKPOINT, CLAIM, CLOSE, EXPIRE, FINISH, SUSPEND, Transition
from chatsvc.domain.parts import Approver, ServiceNote, TextPart, dump_content, files_of, with_calls_closed
from chatsvc.domain.requests import TurnOptions
from chatsvc.domain.retries import Attempt
from chatsvc.domain.sessions import Session
from chatsvc.domain.spending import Spending
from chatsvc.domain.text import title_from
from chatsvc.domain.turns import PastTurn, Turn
from chatsvc.domain.webhooks import WebhookEvent
from chatsvc.prompts.manifest import PromptLog
from chatsvc.reporting import report_turn
from chatsvc.storage.jobs import JobStore
from chatsvc.storage.ledger import Charges, Ledger
from chatsvc.storage.outbox import Outbox, add_delivery_if
from chatsvc.storage.quotas import Quota, QuotaStore, charge_if
from chatsvc.storage.recent_requests import record_request
from chatsvc.storage.search import index as search_index
from chatsvc.storage.sessions import LOCK_SESSION, SessionStore, new_cache_token, require_locked, update_default_title
from chatsvc.storage.sql.database import Conflict, Database
from chatsvc.storage.sql.schema import UtcDateTime, turns
from chatsvc.storage.sql.statements import BoundStatement, Statement, execute_all, given_rows
from chatsvc.storage.turns import rows
from chatsvc.storage.turns.leases import LeaseStore, store_new_formats
from chatsvc.storage.turns.reads import TurnStore

_INSERT_TURN = Statement(
    """INSERT INTO turns (session_key, number, user_id, profile, status, message, model, opening, replaces, message_id,
        idempotency_key, request_digest, created_at, worker, lease_until, parts, options, echoes, message_stays,
        history_digest, by_service, profile_version, change_number)
    SELECT key, turn_count + 1, user_id, :profile, :status, :message, :model, :opening, NULLIF(:replaces, 0),
        :message_id, :idempotency_key, :request_digest, :now, :worker, {clock} + :lease_seconds, :parts, :options,
        :echoes, :message_stays, :history_digest, :by_service, :profile_version, changes + 1
    FROM sessions
    WHERE key = :session AND user_id = :user AND deleted_at IS NULL AND :number IN (0, turn_count + 1)
        AND queued_turns <= :max_ahead AND handler = :handler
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
    """UPDATE sessions SET turn_count = turn_count + 1, last_active_at = :now, closed_at = NULL,
        profile = CASE WHEN :by_service THEN profile ELSE :profile END,
        queued_turns = queued_turns + :queued, has_documents = has_documents OR :has_documents, changes = changes + 1
    WHERE key = :session
        AND EXISTS (SELECT 1 FROM turns WHERE session_key = :session AND number = sessions.turn_count + 1)
    RETURNING turn_count, version, window_start, frame_digest, title, has_documents,
        EXISTS (SELECT 1 FROM turns WHERE session_key = :session AND number = :replaces AND message = :message
            AND status <> 'failed') AS regenerates""",
    now=UtcDateTime,
)

# A turn that has come to wait has stopped anyway. The flag `cancel_requested` would keep anyone from resuming it.
_UPDATE_TURN = Statement(
    f"""UPDATE turns SET {", ".join(f"{name} = :{name}" for name in rows.STATE_COLUMNS)},
        used_tools = used_tools OR :used_tools, recipes = COALESCE(:manifests, recipes),
        options = CASE WHEN :keeps_options THEN COALESCE(:options, options) END,
        text_digest = COALESCE(:text_digest, text_digest), first_call_id = COALESCE(:first_call_id, first_call_id),
        tokens = :tokens, counted_by = :counted_by, cancel_requested = cancel_requested AND NOT :is_waiting,
        lease_until = {{clock}} + :lease_seconds, revision = revision + 1,
        change_number = (SELECT changes + 1 FROM sessions WHERE key = :session)
    WHERE session_key = :session AND number = :number AND revision = :revision AND status = :status_before
        AND (NOT :only_if_expired OR lease_until < {{clock}})
        AND EXISTS (SELECT 1 FROM sessions WHERE key = :session AND NOT erasing)
    RETURNING cancel_requested""",
    finished_at=UtcDateTime,
)
_IT_WAS_WRITTEN = """EXISTS (SELECT 1 FROM sessions AS s JOIN turns AS t ON t.session_key = s.key
    WHERE s.key = :session AND t.number = :number AND t.change_number > s.changes)"""
_SUPERSEDE = Statement(
    f"""UPDATE turns SET superseded_by = :number,
        change_number = (SELECT changes + 1 FROM sessions WHERE key = :session)
    WHERE session_key = :session AND number >= :replaces AND number < :number AND superseded_by IS NULL
        AND {_IT_WAS_WRITTEN}"""
)
_INHERIT_FORGETTING = Statement(
    """UPDATE turns SET forgotten = (SELECT old.forgotten FROM turns AS old
        WHERE old.session_key = :session AND old.number = turns.replaces AND old.message = turns.message)
    WHERE session_key = :session AND number = (SELECT turn_count + 1 FROM sessions WHERE key = :session)"""
)
_DROP_FAILED_MESSAGE = Statement(
    f"UPDATE turns SET message_stays = false WHERE session_key = :session AND number = :retried AND {_IT_WAS_WRITTEN}"
)
_STORE_LARGE_PART = Statement(
    f"INSERT INTO large_parts SELECT :session, :number, :position, :part WHERE {_IT_WAS_WRITTEN} ON CONFLICT DO NOTHING"
)
_DROP_LARGE_PARTS = Statement(
    f"DELETE FROM large_parts WHERE session_key = :session AND number = :number AND {_IT_WAS_WRITTEN}"
)
_UNINDEX = [
    Statement(f"DELETE FROM search_index WHERE rowid = :rowid AND {_IT_WAS_WRITTEN}"),
    Statement(f"DELETE FROM passages WHERE session_key = :session AND number = :number AND {_IT_WAS_WRITTEN}"),
]
_INDEX = [
    Statement(f"INSERT INTO search_index (rowid, terms) SELECT :rowid, {{terms}} WHERE {_IT_WAS_WRITTEN}"),
    Statement(f"INSERT INTO passages SELECT :session, :number, :passages WHERE {_IT_WAS_WRITTEN}"),
]
_CHARGE_QUOTA, _ADD_DELIVERY = charge_if(_IT_WAS_WRITTEN), add_delivery_if(_IT_WAS_WRITTEN)
_CHARGE_LEDGER = Charges.made_if(_IT_WAS_WRITTEN, "(SELECT user_id FROM sessions WHERE key = :session)")
_UPDATE_SESSION = Statement(
    f"""UPDATE sessions SET changes = changes + 1, last_active_at = COALESCE(:now, last_active_at),
        version = COALESCE(:cache_token, version), queued_turns = queued_turns - :unqueued,
        window_start = COALESCE(:window_start, window_start), frame_digest = COALESCE(:format_digest, frame_digest)
    WHERE key = :session AND {_IT_WAS_WRITTEN}""",
    now=UtcDateTime,
)


class LeaseLost(Exception):
    """The turn's row is no longer as its worker left it."""


class IdempotencyKey(NamedTuple):
    """A client's idempotency key, and the fingerprint of the request that came with it."""

    key: str
    fingerprint: str


@dataclass(frozen=True)
class NewTurn:
    """A turn to begin. A draft numbered 0 takes the session's next number, and any other must get exactly its own."""

    draft: Turn
    options: TurnOptions | None = None  # for a queued turn
    key: IdempotencyKey | None = None
    attempt: Attempt | None = None
    sent_history: Sequence[PastTurn] = ()  # the earlier turns that the client sent, by which it will be recognised

    @classmethod
    def notice(cls, session: Session, text: str, note: str, now: datetime) -> "NewTurn":
        """A turn in which the service shows the user `text`. Later prompts hold `note` in its place."""
        draft = Turn(session.id, 0, session.user, session.profile, "", now, status="completed")
        return cls(draft.with_content((ServiceNote(note), TextPart(text, role="service"))))


@dataclass(frozen=True)
class TurnWrite:
    """A turn as it is to be stored, still with the revision that was read, and what goes with it."""

    turn: Turn
    prompts: PromptLog = field(default_factory=PromptLog)
    options: TurnOptions | None = None
    spent: Sequence[Spending] = ()  # since its last write
    window_start: int | None = None  # where the next prompt's window begins, if the turn changes that
    tokens: int | None = None  # the size of the turn in later prompts
    counted_by: str | None = None  # the name of the counter that gave `tokens`
    jobs: Sequence[str] = ()  # the kinds of background job that the turn makes necessary
    retried: Sequence[int] = ()  # failed turns with the same message, which prompts need no longer


class Committed(NamedTuple):
    """The session after a write of its running turn."""

    # A hot copy may be written under this. It is None if the write did not change the session's cache token, or if the
    # session was changed or closed while the turn ran.
    cache_token: str | None = None
    has_queue: bool = False
    is_wanted: bool = True  # nobody has cancelled the turn or deleted its session
    is_handed_over: bool = False  # a human has the session


@dataclass(frozen=True)
class Transaction:
    """A transaction of several writes, with the turns that have ended in it."""

    connection: sa.Connection
    ended: list[Turn] = field(default_factory=list)


@dataclass(frozen=True)
class TurnWriter:
    """Makes one worker's writes to turns."""

    database: Database
    sessions: SessionStore
    reads: TurnStore
    leases: LeaseStore
    quotas: QuotaStore
    ledger: Ledger
    jobs: JobStore
    outbox: Outbox
    clock: Clock
    max_queued: int
    approval_time: timedelta

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """Open a transaction for several transitions. Raises Conflict if one violates a unique index."""
        try:
            with self.database.write() as connection:
                yield (transaction := Transaction(connection))
        except sa.exc.IntegrityError:
            raise Conflict from None
        for turn in transaction.ended:
            report_turn(turn)

    def begin(self, session: Session, new: NewTurn, within: Transaction | None = None) -> tuple[Session, Turn]:
        """none -> running or queued. Returns the updated session and the numbered turn.

        Raises Conflict if the session is no longer as it was read, or if the key or the attempt's digest is taken. Also
        raises RateLimited, QuotaExceeded and QueueFull. In each case nothing is stored or counted.
        """
        draft = new.draft
        BEGIN.require(None, draft.status)
        rate = self.quotas.turn_rate(session.user) if _counts_towards_rate(draft) else None
        statements = self._beginning(session, new, rate)
        results = self._execute([rate.charge(1), *statements] if rate else statements, within)
        if not results[-1]:
            if rate:
                self._execute([rate.charge(-1)], within)
            with nullcontext(within.connection) if within else self.database.write() as connection:
                self._raise_why_not_begun(connection, session, draft)
        [row] = results[-1]
        updated = replace(
            session,
            turn_count=row.turn_count,
            cache_token=row.version,
            window_start=row.window_start,
            format_digest=row.frame_digest,
            title=row.title,
            has_documents=bool(row.has_documents),
            profile=session.profile if draft.by_service else draft.profile,
        )
        worker_id = self.leases.worker_id if draft.status == "running" else None
        return updated, replace(
            draft, number=row.turn_count, worker_id=worker_id, withdraw_if_unanswered=bool(row.regenerates)
        )

    def begin_after_closing(self, session: Session, new: NewTurn, waiting: Turn, closed: Turn) -> tuple[Session, Turn]:
        """Close a waiting turn and begin another, or else do neither."""
        with self.transaction() as transaction:
            self.quotas.lock_rate(transaction.connection, session.user)
            self.close(session, waiting, closed, transaction)
            return self.begin(session, new, transaction)

    def claim(self, session: Session, read: Turn, changed: Turn) -> tuple[Session, Turn]:
        """queued, waiting or failed -> running. Returns the session and the turn as they now are.

        Raises Conflict if the turn is no longer as it was `read`, or may not go on. A failed turn can be tried again
        without end, so that counts as a new turn towards the user's limits. A queued one has been counted, but the
        turns ahead of it may have used up the quota.
        """
        running = replace(changed, status="running", error=None, finished_at=None, worker_id=self.leases.worker_id)
        with self.transaction() as transaction:
            connection = transaction.connection
            if read.status == "failed" and (rate := self.quotas.turn_rate(session.user)):
                rate.enforce(connection, 1)
            session = self.sessions.from_row(require_locked(connection, session))
            if not (
                self.reads.may_claim(session, read, connection)
                and self._write(CLAIM, session, read, TurnWrite(running), transaction)
            ):
                raise Conflict
            if read.status != "waiting" and (quota := self.quotas.daily_tokens(session.user)):
                quota.enforce(connection)
            return self.sessions.from_row(require_locked(connection, session)), replace(
                running, revision=read.revision + 1
            )

    def save(self, session: Session, before: Turn, write: TurnWrite, within: Transaction | None = None) -> Committed:
        """running -> any but queued: a checkpoint, a suspension or the finish. Raises LeaseLost."""
        transition = {"running": CHECKPOINT, "waiting": SUSPEND}.get(write.turn.status, FINISH)
        if not (write.turn.replaces and _takes_effect(transition, write.turn)):
            committed = self._write(transition, session, before, write, within)
        else:
            with self.transaction() as transaction:
                if committed := self._write(transition, session, before, write, transaction):
                    connection, turn = transaction.connection, write.turn
                    update_default_title(connection, session.key, replaced=turn.replaces or 0, by=turn.number)
        if not committed:
            raise LeaseLost
        return committed

    def close(self, session: Session, read: Turn, ended: Turn, within: Transaction | None = None) -> Turn | None:
        """queued or waiting -> ended, with its open calls closed. Returns None if it has changed since it was read."""
        ended = replace(ended.with_content(with_calls_closed(ended.content)), finished_at=self.clock())
        ended = self.with_deadlines(ended)
        is_written = self._write(CLOSE, session, read, TurnWrite(ended), within)
        return replace(ended, revision=read.revision + 1) if is_written else None

    def add_completed(self, session: Session, new: NewTurn, within: Transaction) -> Turn:
        """Store a turn that no model is to answer."""
        _, queued = self.begin(session, replace(new, draft=replace(new.draft, status="queued")), within)
        return self.close(session, queued, completed := replace(queued, status="completed"), within) or completed

    def approval_deadline(self) -> datetime:
        """When a request for approval expires, if its time starts now."""
        return self.clock() + self.approval_time

    def with_deadlines(self, turn: Turn) -> Turn:
        """A turn that stops running, with a time at which each of its open requests expires."""
        return replace(turn, content=with_deadlines(turn.status, turn.content, self.approval_deadline()))

    def cancel(self, session: Session, turn: Turn, within: Transaction | None = None) -> None:
        """Close a waiting turn, or withdraw a queued one."""
        ended = replace(turn, status="cancelled", withdraw_if_unanswered=turn.status == "queued")
        self.close(session, turn, ended, within)

    def make_idle(self, session: Session, before: int | None = None, keep: Collection[Approver] = STAFF) -> None:
        """End the session's waiting turn, if it has one below this number, and expire one whose worker has died.

        Its requests to the approvers in `keep` stay open.
        """
        if (turn := self.reads.open(session)) and turn.has_expired:
            self.expire()
        elif turn and turn.status == "waiting" and (before is None or turn.number < before):
            self.close(session, turn, turn.set_aside(keep))

    def expire(self) -> None:
        """running -> failed, for each turn whose lease has run out. It keeps the parts that it last saved."""
        for turn in self.reads.expired():
            with suppress(NotFound):
                failed = TurnWrite(replace(self.with_deadlines(turn), finished_at=self.clock(), worker_id=None))
                self._write(EXPIRE, self.sessions.get(turn.session_id), replace(turn, status="running"), failed)

    def request_cancel(self, session: Session, number: int) -> None:
        """Flag a turn as cancelled. Its worker sees the flag when it next writes, and no worker claims it again."""
        could_go_on = (turns.c.status == "running") | ((turns.c.status == "failed") & turns.c.used_tools)
        change = sa.update(turns).filter_by(session_key=session.key, number=number).where(could_go_on)
        with self.database.write() as connection:
            connection.execute(change.values(cancel_requested=True))

    def _write(
        self,
        transition: Transition,
        session: Session,
        before: Turn,
        write: TurnWrite,
        within: Transaction | None = None,
    ) -> Committed | None:
        """Every transition but `begin` is this write. Returns None if its guard did not hold."""
        turn, prompts = write.turn, write.prompts
        transition.require(before.status, turn.status)
        its = {"session": session.key, "number": turn.number}
        changes_prompts = transition is CHECKPOINT or lifecycle.is_in_prompts(before) or lifecycle.is_in_prompts(turn)
        cache_token = new_cache_token() if changes_prompts else None
        statements = [
            LOCK_SESSION.bind(session=session.key),
            self._update_turn(transition, before, write, its),
            *self._effects(transition, session, before, write, its),
            _UPDATE_SESSION.bind(
                **its,
                now=None if transition is EXPIRE else turn.finished_at or self.clock(),
                cache_token=cache_token,
                unqueued=int(before.status == "queued"),
                window_start=write.window_start,
                format_digest=prompts.new[-1].format.digest if prompts.new else None,
            ),
        ]
        results = self._execute(statements, within)
        if not results[1]:
            return None
        if turn.status != "running":
            (within.ended.append if within else report_turn)(turn)
        [locked], [written] = results[:2]
        is_ours_alone = locked.version == session.cache_token and locked.open
        is_wanted = not (locked.deleted or written.cancel_requested)
        has_queue, is_handed_over = bool(locked.queued_turns), locked.handler == "human"
        return Committed(cache_token if is_ours_alone else None, has_queue, is_wanted, is_handed_over)

    def _execute(self, statements: Sequence[BoundStatement], within: Transaction | None) -> list[list[Any]]:
        return execute_all(within.connection, statements) if within else self.database.execute_batch(statements)

    def _update_turn(
        self, transition: Transition, before: Turn, write: TurnWrite, its: Mapping[str, int]
    ) -> BoundStatement:
        turn, is_running = write.turn, write.turn.status == "running"
        keeps_options = lifecycle.keeps_options(turn)
        return _UPDATE_TURN.bind(
            **its,
            **rows.state_columns(turn),
            **(_NO_DIGESTS if is_running else rows.recognition_columns(turn.message, turn.reply, turn.content)),
            # Steps that came with the request count only once a worker has committed them.
            used_tools=turn.used_tools and transition is not EXPIRE,
            manifests=write.prompts.json,
            keeps_options=keeps_options,
            options=rows.dump_options(write.options if keeps_options else None),
            tokens=write.tokens,
            counted_by=write.counted_by,
            is_waiting=turn.status == "waiting",
            lease_seconds=self.leases.lease_seconds if is_running else None,
            revision=before.revision,
            status_before=before.status,
            only_if_expired=transition is EXPIRE,
        )

    def _effects(
        self, transition: Transition, session: Session, before: Turn, write: TurnWrite, its: Mapping[str, int]
    ) -> Iterator[BoundStatement]:
        turn = write.turn
        yield from store_new_formats([(session, write.prompts)])
        if turn.replaces and _takes_effect(transition, turn):
            yield _SUPERSEDE.bind(**its, replaces=turn.replaces)
        yield from (_DROP_FAILED_MESSAGE.bind(**its, retried=number) for number in write.retried)
        if rows.keeps_parts_apart(turn):
            # A turn that was begun or restored with steps has them all in its own row, until a worker has written it.
            is_apart = before.revision and before.status == "running" and before.used_tools
            known = len(before.content) if is_apart else 0
            for position, part in rows.large_parts(turn.content, known).items():
                yield _STORE_LARGE_PART.bind(**its, position=position, part=part)
        elif rows.keeps_parts_apart(before):
            yield _DROP_LARGE_PARTS.bind(**its)
        if (tokens := sum(it.usage.total for it in write.spent)) and (quota := self.quotas.daily_tokens(turn.user)):
            yield quota.charge(tokens, _CHARGE_QUOTA, **its)
        yield from self.ledger.statements(turn.user, session.key, write.spent, _CHARGE_LEDGER, **its)
        if turn.status == "running":
            return
        yield from self.outbox.statements(session.key, WebhookEvent.of_turn(turn), _ADD_DELIVERY, **its)
        yield from (self.jobs.enqueue(session, kind) for kind in write.jobs)
        analysis = search_index.analyse_turn(turn.message, turn.reply, turn.content)
        entry = search_index.turn_entry(self.database.engine.name, session.key, turn.number, analysis)
        may_have_stopped_before = bool(before.revision)
        for statement in (*_UNINDEX, *_INDEX) if may_have_stopped_before else _INDEX:
            yield statement.bind(**entry, **its, passages=analysis.passages)

    def _beginning(self, session: Session, new: NewTurn, rate: Quota | None) -> list[BoundStatement]:
        draft, is_queued, attached = new.draft, new.draft.status == "queued", files_of(new.draft.content)
        quota = self.quotas.daily_tokens(session.user) if _needs_quota(draft) else None
        is_recognisable = bool(new.sent_history or not (session.turn_count or draft.handed_over))
        shared = {
            "session": session.key,
            "now": draft.created_at,
            "profile": draft.profile,
            "by_service": draft.by_service,
        }
        statements = [
            _INSERT_TURN.bind(
                **shared,
                user=draft.user,
                number=draft.number,
                message=draft.message,
                model=draft.model,
                profile_version=draft.profile_version,
                opening=draft.opening,
                replaces=draft.replaces or 0,
                message_id=draft.message_id,
                idempotency_key=new.key and new.key.key,
                request_digest=new.key and new.key.fingerprint,
                epoch=draft.created_at.timestamp(),
                status=draft.status,
                parts=dump_content(draft.content),
                options=rows.dump_options(new.options if is_queued else None),
                echoes=rows.dump_response_fields(draft.response_fields),
                message_stays=draft.message_stays,
                history_digest=rows.history_digest(new.sent_history) if is_recognisable else None,
                max_ahead=self.max_queued - 1 if is_queued else 0,
                handler="human" if draft.handed_over else "bot",
                worker=None if is_queued else self.leases.worker_id,
                lease_seconds=None if is_queued else self.leases.lease_seconds,
                rate=rate and rate.digest,
                rate_limit=rate and rate.limit,
                quota=quota and quota.digest,
                quota_limit=quota and quota.limit,
            )
        ]
        if draft.replaces:
            statements.append(_INHERIT_FORGETTING.bind(session=session.key))
        if new.attempt:
            statements.append(record_request(new.attempt, session.key, uncounted=1))
        if attached:
            ids = given_rows({"file": file.file_id} for file in attached)
            statements += [_ATTACH_FILES.bind(rows=ids, session=session.key), _KEEP_FILES.bind(rows=ids)]
        if session.title is None and draft.subject:
            title = title_from(draft.subject)
            values = search_index.session_entry(session.key, title, session.metadata)
            values |= {"session": session.key, "title": title, "metadata": json.dumps(session.metadata)}
            statements += [statement.bind(**values) for statement in _SET_TITLE]
        count = _COUNT_TURN.bind(
            **shared,
            replaces=draft.replaces or 0,
            message=draft.message if draft.replaces else "",
            queued=int(is_queued),
            has_documents=any(not file.is_image for file in attached),
        )
        return [*statements, count]

    def _raise_why_not_begun(self, connection: sa.Connection, session: Session, draft: Turn) -> NoReturn:
        """The insert matched no row, so find the condition that did not hold."""
        if _counts_towards_rate(draft):  # any other's transaction has the session locked, which must come second
            self.quotas.lock_rate(connection, session.user)
        row = require_locked(connection, session)
        if (row.handler == "human") != draft.handed_over or draft.number not in (0, row.turn_count + 1):
            raise Conflict
        replaceable = sa.select(turns.c.number).filter_by(session_key=session.key, superseded_by=None)
        if draft.replaces and not connection.scalar(replaceable.filter_by(number=draft.replaces)):
            raise InvalidRequest.not_replaceable(draft.replaces)
        if draft.status == "queued" and row.queued_turns >= self.max_queued:
            message = f"This session has {row.queued_turns} queued messages, which is the limit."
            raise QueueFull(message, session_id=session.id)
        if _counts_towards_rate(draft):
            self.quotas.enforce_limits(connection, session.user, with_tokens=_needs_quota(draft))
        raise Conflict


_NO_DIGESTS: dict[str, Any] = {"text_digest": None, "first_call_id": None}


def _counts_towards_rate(draft: Turn) -> bool:
    return not (draft.author or draft.by_service)


def _needs_quota(draft: Turn) -> bool:
    """A person costs no tokens, and a decision that has been made is carried out."""
    return not (draft.handed_over or draft.by_service)


def _takes_effect(transition: Transition, turn: Turn) -> bool:
    """An edit takes the place of what it replaces with its first call, or else when it has ended well."""
    return transition in (CHECKPOINT, SUSPEND) or (transition is FINISH and turn.usable)
