"""The writes that only a turn's own worker makes: renewing its lease, and finishing it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from chatsvc.domain import Session, Turn
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.recipe import dump_recipes
from chatsvc.storage import search
from chatsvc.storage.allowances import Allowance
from chatsvc.storage.database import Database
from chatsvc.storage.portable import Step, portable
from chatsvc.storage.schema import DatabaseClock, is_running, turns
from chatsvc.storage.sessions import new_version

_OURS = "session_key = :session AND number = :number AND worker = :worker"
_IF_OURS = f"EXISTS (SELECT 1 FROM turns WHERE {_OURS})"

_RENEW = (
    sa.update(turns)
    .where(turns.c.session_key.in_(sa.bindparam("sessions", expanding=True)))
    .where(is_running, turns.c.worker == sa.bindparam("holder"))
    .values(lease_until=DatabaseClock() + sa.bindparam("lease_seconds", type_=sa.Double))
    .returning(turns.c.session_key, turns.c.number, turns.c.cancel_requested)
)
_SAVE = portable(f"UPDATE turns SET reply = :reply, recipes = COALESCE(:recipes, recipes) WHERE {_OURS}")
_ADD_FRAME = portable(
    """INSERT INTO frames (session_key, digest, frame) SELECT key, :digest, :frame FROM sessions WHERE key = :session
    {locking} ON CONFLICT DO NOTHING"""
)
# Whoever takes a turn from its worker holds this lock too, so under it the turn is ours throughout or not at all.
_LOCK_SESSION = portable("SELECT version, closed_at IS NULL AS open FROM sessions WHERE key = :session {locking}")
_ADVANCE_SESSION = portable(
    f"""UPDATE sessions SET last_active_at = :now, version = COALESCE(:version, version),
        window_start = COALESCE(:window_start, window_start), frame_digest = COALESCE(:frame_digest, frame_digest)
    WHERE key = :session AND {_IF_OURS}"""
)
_SUPERSEDE = portable(
    f"""UPDATE turns SET superseded_by = :number
    WHERE session_key = :session AND number >= :replaces AND number < :number AND superseded_by IS NULL
        AND {_IF_OURS}"""
)
_INDEX = portable(f"INSERT INTO search_index (rowid, terms) SELECT :rowid, {{terms}} WHERE {_IF_OURS}")
_CLOSE_TURN = portable(
    f"""UPDATE turns SET status = :status, reply = :reply, finish_reason = :finish_reason, error_code = :error_code,
        error_message = :error_message, prompt_tokens = :prompt_tokens, reply_tokens = :reply_tokens,
        cached_tokens = :cached_tokens, first_token_ms = :first_token_ms, finished_at = :now, tokens = :tokens,
        counted_by = :counted_by, recipes = :recipes, worker = NULL, lease_until = NULL
    WHERE {_OURS} RETURNING number"""
)


class LeaseLost(Exception):
    """The turn is no longer this worker's: it was marked as interrupted, or its session was deleted."""


@dataclass(frozen=True)
class Progress:
    """What a renewal saves. `prompts` is empty unless they have changed."""

    session: Session
    number: int
    reply: str
    prompts: Sequence[Prompt]


@dataclass(frozen=True)
class Ending:
    turn: Turn
    prompts: Sequence[Prompt]
    tokens: int | None
    counted_by: str
    window_start: int | None  # None when the turn does not enter later prompts
    quota: Allowance | None


class LeaseStore:
    """A turn names its worker for as long as it runs, and no longer."""

    def __init__(self, database: Database, worker: str, lease_seconds: float) -> None:
        self._database = database
        self.worker = worker
        self.lease_seconds = lease_seconds

    def renew(self, running: Sequence[Session], changed: Sequence[Progress]) -> dict[tuple[int, int], bool]:
        """Extends leases and saves progress. Returns the turns that are still ours, and whether each is to cancel."""
        values = {"sessions": [it.key for it in running], "holder": self.worker, "lease_seconds": self.lease_seconds}
        with self._database.write() as connection:
            held = {(key, number): cancel for key, number, cancel in connection.execute(_RENEW, values)}
        # Frames first, as a session's row is locked before its turn's.
        steps = [step for it in changed for step in _new_frame(it.session, it.prompts)]
        for it in changed:
            saved = {"reply": it.reply, "recipes": dump_recipes(it.prompts)}
            steps.append((_SAVE, {"session": it.session.key, "number": it.number, "worker": self.worker, **saved}))
        if steps:
            self._database.at_once(steps)
        return held

    def finish(self, session: Session, ending: Ending) -> str | None:
        """Stores the reply. Returns the session's new version if a hot copy may be written under it."""
        turn, version = ending.turn, None if ending.window_start is None else new_version()
        values = (
            vars(turn)
            | vars(turn.usage)
            | search.turn_entry(self._database.dialect, session.key, turn.number, turn.message, turn.reply)
        )
        values |= {
            "session": session.key,
            "now": turn.finished_at,
            "version": version,
            "window_start": ending.window_start,
            "frame_digest": ending.prompts[0].frame.digest if ending.prompts else None,
            "error_code": turn.error and turn.error.code,
            "error_message": turn.error and turn.error.message,
            "tokens": ending.tokens,
            "counted_by": None if ending.tokens is None else ending.counted_by,
            "recipes": dump_recipes(ending.prompts),
        }
        steps: list[Step] = [(_LOCK_SESSION, values), (_ADVANCE_SESSION, values), *_new_frame(session, ending.prompts)]
        if turn.replaces and turn.usable:
            steps.append((_SUPERSEDE, values))
        if ending.quota:
            # Even for a turn that is lost: deleting a session in mid-reply must not be a way round the quota.
            steps.append(ending.quota.spending(turn.usage.total))
        before, *_, closed = self._database.at_once([*steps, (_INDEX, values), (_CLOSE_TURN, values)])
        if not closed:
            raise LeaseLost
        return version if before[0].version == session.version and before[0].open else None


def _new_frame(session: Session, prompts: Sequence[Prompt]) -> Iterator[Step]:
    if prompts and (frame := prompts[0].frame).digest != session.frame_digest:
        yield _ADD_FRAME, {"session": session.key, "digest": frame.digest, "frame": frame.json}
