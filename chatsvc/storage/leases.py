"""The writes of a running turn: renewing its lease, committing its tool calls, and finishing it.

A running turn belongs to the worker whose ID is in its row. The worker must keep renewing the turn's lease. If it stops
doing so, whoever next reads the turn marks it as interrupted.

The preconditions of each write are WHERE clauses, so its statements can be sent as one batch.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import StorageUnavailable
from chatsvc.domain.parts import Content, dump_content, reply_of
from chatsvc.domain.requests import TurnOptions
from chatsvc.domain.sessions import Session
from chatsvc.domain.spending import Spending
from chatsvc.domain.turns import Turn
from chatsvc.domain.webhooks import WebhookEvent
from chatsvc.prompts.manifest import PromptLog
from chatsvc.storage.jobs import JobStore
from chatsvc.storage.ledger import Ledger, add_entry_if
from chatsvc.storage.outbox import Outbox, add_delivery_if
from chatsvc.storage.quotas import QuotaStore
from chatsvc.storage.search import index as search_index
from chatsvc.storage.sessions import new_version, update_default_title
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import UtcDateTime
from chatsvc.storage.sql.statements import BoundStatement, Statement, execute_all, given_rows
from chatsvc.storage.turn_rows import dump_options, progress_columns, recognition_columns

# The revision may be one ahead of ours, if a write was committed without our hearing of it. A turn that was taken from
# us and then given to this worker again is at least two ahead.
_OUR_TURN = "session_key = :session AND number = :number AND worker = :worker AND revision - :revision IN (0, 1)"
_TURN_IS_OURS = f"EXISTS (SELECT 1 FROM turns WHERE {_OUR_TURN})"

# These three serve all of a worker's turns at once. A statement for each turn would keep them all locked for longer.
_RENEW = Statement(
    """UPDATE turns SET lease_until = {clock} + :lease_seconds
    WHERE status = 'running' AND worker = :worker AND session_key IN (SELECT session FROM {given})
    RETURNING session_key, number, cancel_requested""",
    {"session": "bigint"},
)
_SAVE_PROGRESS = Statement(
    """UPDATE turns SET reply = given.reply, parts = given.parts, recipes = COALESCE(given.manifests, recipes)
    FROM {given}
    WHERE session_key = given.session AND number = given.turn AND worker = :worker AND revision = given.of_revision""",
    {"session": "bigint", "turn": "int", "of_revision": "int", "reply": "text", "parts": "text", "manifests": "text"},
)
_ADD_FORMATS = Statement(
    """INSERT INTO frames (session_key, digest, frame) SELECT sessions.key, given.digest, given.format
    FROM {given}, sessions WHERE sessions.key = given.session {lock_rows} ON CONFLICT DO NOTHING""",
    {"session": "bigint", "digest": "text", "format": "text"},
)

_IS_WANTED = Statement(
    """SELECT 1 FROM turns JOIN sessions ON key = session_key
    WHERE session_key = :session AND number = :number AND worker = :worker AND NOT cancel_requested
        AND deleted_at IS NULL"""
)

# Marking a turn as interrupted takes this lock too. So while we hold it, the turn cannot stop being ours.
LOCK_SESSION = Statement(
    """SELECT version, closed_at IS NULL AS open, deleted_at IS NOT NULL AS deleted, queued_turns, handler
    FROM sessions WHERE key = :session {lock_rows}"""
)
_UPDATE_SESSION = Statement(
    f"""UPDATE sessions SET last_active_at = :now, version = COALESCE(:version, version), changes = changes + 1,
        window_start = COALESCE(:window_start, window_start), frame_digest = COALESCE(:format_digest, frame_digest)
    WHERE key = :session AND {_TURN_IS_OURS}""",
    now=UtcDateTime,
)
_THIS_CHANGE = "change_number = (SELECT changes FROM sessions WHERE key = :session)"
_SUPERSEDE = Statement(
    f"""UPDATE turns SET superseded_by = :number, {_THIS_CHANGE}
    WHERE session_key = :session AND number >= :replaces AND number < :number AND superseded_by IS NULL
        AND {_TURN_IS_OURS}"""
)
_UNINDEX_TURN = [
    Statement(f"DELETE FROM search_index WHERE rowid = :rowid AND {_TURN_IS_OURS}"),
    Statement(f"DELETE FROM passages WHERE session_key = :session AND number = :number AND {_TURN_IS_OURS}"),
]
_INDEX_TURN = [
    Statement(f"INSERT INTO search_index (rowid, terms) SELECT :rowid, {{terms}} WHERE {_TURN_IS_OURS}"),
    Statement(f"INSERT INTO passages SELECT session_key, number, :passages FROM turns WHERE {_OUR_TURN}"),
]
_CHARGE_ONCE = add_entry_if(f"EXISTS (SELECT 1 FROM turns WHERE {_OUR_TURN} AND revision = :revision)")
_ADD_DELIVERY = add_delivery_if(_TURN_IS_OURS)
_PROGRESS = f"""reply = :reply, parts = :parts, steps = :steps, used_tools = used_tools OR :used_tools,
    prompt_tokens = :prompt_tokens, reply_tokens = :reply_tokens, cached_tokens = :cached_tokens,
    reasoning_tokens = :reasoning_tokens, first_token_ms = :first_token_ms, recipes = :manifests, options = :options,
    model = :model, handed_over = :handed_over, awaits_staff = :awaits_staff, revision = :revision + 1,
    cache_write_tokens = :cache_write_tokens, omitted = :omitted, {_THIS_CHANGE}"""
_CHECKPOINT = Statement(f"UPDATE turns SET {_PROGRESS} WHERE {_OUR_TURN} RETURNING cancel_requested")
# A turn that has come to wait has stopped anyway. The flag would keep anyone from ever resuming it.
_CLOSE_TURN = Statement(
    f"""UPDATE turns SET {_PROGRESS}, status = :status, finish_reason = :finish_reason, error_code = :error_code,
        error_message = :error_message, withdrawn = :withdrawn, finished_at = :finished_at, tokens = :tokens,
        counted_by = :counted_by, text_digest = :text_digest, first_call_id = :first_call_id, worker = NULL,
        lease_until = NULL, cancel_requested = cancel_requested AND :status <> 'waiting'
    WHERE {_OUR_TURN} RETURNING cancel_requested""",
    finished_at=UtcDateTime,
)


class LeaseLost(Exception):
    """The turn is no longer this worker's: it was marked as interrupted, or its session was deleted."""


@dataclass(frozen=True)
class TurnProgress:
    """A running turn's parts so far. `prompts` is None unless they have changed since they were last saved."""

    session: Session
    number: int
    revision: int
    content: Content
    prompts: PromptLog | None


@dataclass(frozen=True)
class TurnState:
    """What is stored of a running turn at a checkpoint, or when it stops."""

    turn: Turn
    prompts: PromptLog
    options: TurnOptions | None  # set as long as the turn could be taken further
    window_start: int | None = None  # where the next prompt's window begins, if the turn changes that
    tokens: int | None = None  # the size of the turn in later prompts
    counted_by: str | None = None  # the name of the counter that gave `tokens`
    jobs: Sequence[str] = ()  # the kinds of background job that the turn makes necessary
    spent: Sequence[Spending] = ()  # since its last write


class Committed(NamedTuple):
    """The session after a write of its running turn."""

    # Its new version, under which a hot copy may be written. It is None if the write left the version as it was, or if
    # the session was changed or closed while the turn ran.
    version: str | None
    has_queue: bool
    is_wanted: bool  # nobody has cancelled the turn or deleted its session
    is_handed_over: bool = False  # a human has the session


@dataclass(frozen=True)
class LeaseStore:
    """Makes one worker's writes to its running turns."""

    database: Database
    quotas: QuotaStore
    jobs: JobStore
    ledger: Ledger
    outbox: Outbox
    worker_id: str
    lease_seconds: float
    clock: Clock

    def renew(self, running: Sequence[Session], changed: Sequence[TurnProgress]) -> set[tuple[int, int]]:
        """Extend the leases of this worker's turns in these sessions, and save their progress.

        Returns the session key and number of each turn that may go on: it is still ours, and nobody has cancelled it.
        """
        keys = given_rows({"session": session.key} for session in running)
        renewal = _RENEW.bind(rows=keys, worker=self.worker_id, lease_seconds=self.lease_seconds)
        [renewed] = self.database.execute_batch([renewal])
        if changed:
            progress = given_rows(
                {
                    "session": it.session.key,
                    "turn": it.number,
                    "of_revision": it.revision,
                    "reply": reply_of(it.content),
                    "parts": dump_content(it.content),
                    "manifests": it.prompts and it.prompts.json,
                }
                for it in changed
            )
            # Formats go first, because a session's row must be locked before its turn's.
            formats = _store_new_formats((it.session, it.prompts) for it in changed if it.prompts)
            self.database.execute_batch([*formats, _SAVE_PROGRESS.bind(rows=progress, worker=self.worker_id)])
        return {(row.session_key, row.number) for row in renewed if not row.cancel_requested}

    def may_go_on(self, session: Session, number: int) -> bool:
        """Whether a turn is still ours, and not cancelled or being erased. If SQL does not answer, it may go on."""
        with suppress(StorageUnavailable):
            return bool(self.database.fetch(_IS_WANTED.bind(session=session.key, number=number, worker=self.worker_id)))
        return True

    def checkpoint(self, session: Session, state: TurnState) -> Committed:
        """Commit a running turn's tool calls or results, and raise its revision. It is safe to repeat.

        From its first call on, a turn counts whatever becomes of it. So an edit takes effect here, and any hot copy is
        made stale. Raises LeaseLost if the turn is no longer ours.
        """
        ours = self._ours(session, state.turn)
        charges = self.ledger.statements(session.user, session.key, state.spent, _CHARGE_ONCE, **ours)
        return self._write(
            session, state, new_version(), [*charges, _CHECKPOINT.bind(**self._progress(session, state))]
        )

    def finish(self, session: Session, state: TurnState, tokens_used: int) -> Committed:
        """Store a turn that has ended or is waiting, and release its lease. Raises LeaseLost if it is not ours."""
        turn, ours, statements = state.turn, self._ours(session, state.turn), list[BoundStatement]()
        if quota := self.quotas.daily_tokens(turn.user):
            # Charged even if the lease is lost, or deleting a session in mid-reply would be a way round the quota.
            statements.append(quota.charge(tokens_used))
        if turn.error and turn.error.code == StorageUnavailable.code:
            # A checkpoint may have charged these tokens without our hearing of it.
            statements += self.ledger.statements(turn.user, session.key, state.spent, _CHARGE_ONCE, **ours)
        else:
            statements += self.ledger.statements(turn.user, session.key, state.spent)
        event = WebhookEvent.of_turn(turn)
        statements += self.outbox.statements(session.key, event, _ADD_DELIVERY, **ours)
        statements += [self.jobs.enqueue(session, kind) for kind in state.jobs]
        analysis = search_index.analyse_turn(turn.message, turn.reply, turn.content)
        entry = search_index.turn_entry(self.database.engine.name, session.key, turn.number, analysis)
        entry |= {"passages": analysis.passages, **ours}
        may_have_stopped_before = bool(turn.revision)
        statements += [it.bind(**entry) for it in (_UNINDEX_TURN if may_have_stopped_before else []) + _INDEX_TURN]
        close = _CLOSE_TURN.bind(
            **self._progress(session, state),
            **recognition_columns(turn.message, turn.reply, turn.content),
            status=turn.status,
            finish_reason=turn.finish_reason,
            error_code=turn.error and turn.error.code,
            error_message=turn.error and turn.error.message,
            withdrawn=turn.withdrawn,
            finished_at=turn.finished_at,
            tokens=state.tokens,
            counted_by=state.counted_by,
        )
        version = new_version() if turn.usable else None
        return self._write(session, state, version, [*statements, close])

    def _write(
        self, session: Session, state: TurnState, version: str | None, own: Sequence[BoundStatement]
    ) -> Committed:
        """Update the session, and run `own` in the same transaction. Its last statement must return the turn's row."""
        turn, ours, prompts = state.turn, self._ours(session, state.turn), state.prompts
        statements = [
            LOCK_SESSION.bind(session=session.key),
            _UPDATE_SESSION.bind(
                **ours,
                now=turn.finished_at or self.clock(),
                version=version,
                window_start=state.window_start,
                format_digest=prompts.new[-1].format.digest if prompts.new else None,
            ),
            *_store_new_formats([(session, prompts)]),
        ]
        if turn.replaces and version:
            with self.database.write() as connection:
                supersede = _SUPERSEDE.bind(**ours, replaces=turn.replaces)
                locked, *_, written = execute_all(connection, [*statements, supersede, *own])
                if written:
                    update_default_title(connection, session.key, replaced=turn.replaces, by=turn.number)
        else:
            locked, *_, written = self.database.execute_batch([*statements, *own])
        if not written:
            raise LeaseLost
        [row] = locked
        is_ours_alone = row.version == session.version and row.open
        is_wanted = not (row.deleted or written[0].cancel_requested)
        return Committed(version if is_ours_alone else None, bool(row.queued_turns), is_wanted, row.handler == "human")

    def _ours(self, session: Session, turn: Turn) -> dict[str, object]:
        return {"session": session.key, "number": turn.number, "worker": self.worker_id, "revision": turn.revision}

    def _progress(self, session: Session, state: TurnState) -> dict[str, object]:
        stored = {"manifests": state.prompts.json, "options": dump_options(state.options)}
        return {**self._ours(session, state.turn), **progress_columns(state.turn), **stored}


def _store_new_formats(used: Iterable[tuple[Session, PromptLog]]) -> list[BoundStatement]:
    """The new prompts of one turn have one format for each model that answered."""
    formats = {
        (session.key, prompt.format.digest): prompt.format
        for session, prompts in used
        for prompt in prompts.new
        if prompt.format.digest != session.format_digest
    }
    rows = [{"session": key, "digest": digest, "format": it.json} for (key, digest), it in formats.items()]
    return [_ADD_FORMATS.bind(rows=given_rows(rows))] if rows else []
