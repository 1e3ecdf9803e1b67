"""The three writes in a turn's life: claim, renew and finish."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from chatsvc.domain import Session, Turn
from chatsvc.errors import InvalidRequest
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.recipe import dump_recipes
from chatsvc.storage import search
from chatsvc.storage.allowances import Allowance
from chatsvc.storage.database import Database
from chatsvc.storage.schema import DatabaseClock, is_running, sessions, turns
from chatsvc.storage.sessions import SessionStore, new_version, no_such_session
from chatsvc.text import title_from

_lease_end = DatabaseClock() + sa.bindparam("lease_seconds", type_=sa.Double)
_this_session = sessions.c.key == sa.bindparam("session")
_our_turns = is_running & (turns.c.worker == sa.bindparam("holder"))
_our_turn = (turns.c.session_key == sa.bindparam("session")) & (turns.c.number == sa.bindparam("turn")) & _our_turns

_TAKE_NUMBER = (
    sa.update(sessions)
    .where(_this_session, sessions.c.user_id == sa.bindparam("owner"), sessions.c.deleted_at.is_(None))
    .values(turn_count=sessions.c.turn_count + 1, closed_at=sa.null())
    .returning(sessions)
)
_INSERT_TURN = sa.insert(turns).values(lease_until=_lease_end)
_RENEW = (
    sa.update(turns)
    .where(turns.c.session_key.in_(sa.bindparam("sessions", expanding=True)), _our_turns)
    .values(lease_until=_lease_end)
    .returning(turns.c.session_key, turns.c.number, turns.c.cancel_requested)
)
_UPDATE_OUR_TURN = sa.update(turns).where(_our_turn)
_UPDATE_SESSION = sa.update(sessions).where(_this_session)
_LOCK_SESSION = _UPDATE_SESSION.returning(sessions.c.closed_at)
_ADVANCE_SESSION = _LOCK_SESSION.where(sessions.c.version == sa.bindparam("claimed_version"))
_ADD_FRAME = sa.text(
    """INSERT INTO frames (session_key, digest, frame) SELECT key, :digest, :frame FROM sessions WHERE key = :session
    ON CONFLICT DO NOTHING"""
)


class ClaimConflict(Exception):
    """The session has a running turn or has moved on, or the idempotency key is taken."""


class LeaseLost(Exception):
    """The turn is no longer this worker's: it was marked as interrupted, or its session was deleted."""


@dataclass(frozen=True)
class Progress:
    """What a renewal saves, where it has changed."""

    session: Session
    number: int
    reply: str | None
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
    def __init__(self, database: Database, session_store: SessionStore, worker: str, lease_seconds: float) -> None:
        self._database = database
        self._sessions = session_store
        self._lease = {"lease_seconds": lease_seconds}
        self.worker = worker
        self.lease_seconds = lease_seconds

    def claim(
        self,
        session: Session,
        draft: Turn,
        idempotency: tuple[str, str] | None,
        draws: Sequence[tuple[Allowance, int]],
    ) -> tuple[Session, Turn]:
        """Stores `draft` as the session's running turn, and returns both as they now are.

        A draft that has a number must get that number.
        """
        key, request_digest = idempotency or (None, None)
        with self._database.write() as connection:
            values = {"session": session.key, "owner": session.user, "last_active_at": draft.created_at}
            if not (row := connection.execute(_TAKE_NUMBER, values).first()):
                raise no_such_session()
            if draft.number not in (0, row.turn_count):
                raise ClaimConflict
            session, turn = self._sessions.from_row(row), replace(draft, number=row.turn_count, worker=self.worker)
            if turn.replaces:
                _require_replaceable(connection, session, turn.replaces)
            for allowance, amount in draws:
                allowance.draw(connection, amount)
            try:
                keys = {"idempotency_key": key, "request_digest": request_digest}
                connection.execute(_INSERT_TURN, _opening_columns(session, turn) | keys | self._lease)
            except sa.exc.IntegrityError:
                raise ClaimConflict from None
            if session.title is None:
                name_after(connection, session, turn.message)
        return session, turn

    def renew(self, running: Sequence[Progress]) -> dict[tuple[int, int], bool]:
        """Extends leases and saves progress. Returns the turns that are still ours, and whether each is to cancel."""
        with self._database.write() as connection:
            # Frames first: their foreign key locks the session's row, and that must come before its turn's.
            for progress in running:
                if progress.prompts:
                    _keep_frame(connection, progress.session, progress.prompts[0])
            values = {"sessions": [p.session.key for p in running], "holder": self.worker, **self._lease}
            held = {(key, number): cancel for key, number, cancel in connection.execute(_RENEW, values)}
            if replies := [self._ours(p.session, p.number) | {"reply": p.reply} for p in running if p.reply]:
                connection.execute(_UPDATE_OUR_TURN, replies)
            prompted = [p for p in running if p.prompts]
            if recipes := [self._ours(p.session, p.number) | {"recipes": dump_recipes(p.prompts)} for p in prompted]:
                connection.execute(_UPDATE_OUR_TURN, recipes)
        return held

    def finish(self, session: Session, ending: Ending) -> str | None:
        """Stores the reply. Returns the session's new version if a hot copy may be written under it."""
        turn = ending.turn
        with self._database.write() as connection:
            version = _advance(connection, session, ending)
            values = self._ours(session, turn.number) | _closing_columns(ending)
            if not connection.execute(_UPDATE_OUR_TURN, values).rowcount:
                connection.rollback()
                if ending.quota and not connection.scalar(sa.select(sa.exists().where(sessions.c.key == session.key))):
                    # Deleting a session in mid-reply must not be a way round the quota.
                    ending.quota.spend(connection, turn.usage.total)
                raise LeaseLost
            if ending.prompts:
                _keep_frame(connection, session, ending.prompts[0])
            if turn.replaces and turn.usable:
                _supersede(connection, session, turn.replaces, turn.number)
            search.index_turns(connection, session.key, [(turn.number, turn.message, turn.reply)])
            if ending.quota:
                ending.quota.spend(connection, turn.usage.total)
        return version

    def _ours(self, session: Session, number: int) -> dict[str, object]:
        return {"session": session.key, "turn": number, "holder": self.worker}


def name_after(connection: sa.Connection, session: Session, message: str) -> None:
    title = title_from(message)
    connection.execute(_UPDATE_SESSION, {"session": session.key, "title": title})
    search.index_session(connection, session.key, title, session.metadata)


def _require_replaceable(connection: sa.Connection, session: Session, number: int) -> None:
    current = (turns.c.session_key == session.key) & (turns.c.number == number) & turns.c.superseded_by.is_(None)
    if not connection.scalar(sa.select(sa.exists().where(current))):
        raise InvalidRequest(f"replaces: this session has no turn {number}, or it was replaced already.")


def _advance(connection: sa.Connection, session: Session, ending: Ending) -> str | None:
    values: dict[str, object] = {"session": session.key, "last_active_at": ending.turn.finished_at}
    if ending.prompts:
        values["frame_digest"] = ending.prompts[0].frame.digest
    if ending.window_start is not None:
        version = new_version()
        values |= {"version": version, "window_start": ending.window_start}
        if row := connection.execute(_ADVANCE_SESSION, values | {"claimed_version": session.version}).first():
            return None if row.closed_at else version
    connection.execute(_LOCK_SESSION, values)
    return None


def _keep_frame(connection: sa.Connection, session: Session, prompt: Prompt) -> None:
    frame = prompt.frame
    if frame.digest != session.frame_digest:
        connection.execute(_ADD_FRAME, {"session": session.key, "digest": frame.digest, "frame": frame.json})


def _supersede(connection: sa.Connection, session: Session, first: int, by: int) -> None:
    replaced = turns.c.number.between(first, by - 1) & turns.c.superseded_by.is_(None)
    connection.execute(sa.update(turns).where(turns.c.session_key == session.key, replaced).values(superseded_by=by))


def _opening_columns(session: Session, turn: Turn) -> dict[str, object]:
    return {
        "session_key": session.key,
        "number": turn.number,
        "user_id": session.user,
        "profile": session.profile,
        "status": turn.status,
        "message": turn.message,
        "model": turn.model,
        "opening": turn.opening,
        "replaces": turn.replaces,
        "created_at": turn.created_at,
        "message_id": turn.message_id,
        "worker": turn.worker,
    }


def _closing_columns(ending: Ending) -> dict[str, object]:
    turn = ending.turn
    return {
        "status": turn.status,
        "reply": turn.reply,
        "finish_reason": turn.finish_reason,
        "error_code": turn.error and turn.error.code,
        "error_message": turn.error and turn.error.message,
        "prompt_tokens": turn.usage.prompt_tokens,
        "reply_tokens": turn.usage.reply_tokens,
        "cached_tokens": turn.usage.cached_tokens,
        "first_token_ms": turn.first_token_ms,
        "finished_at": turn.finished_at,
        "tokens": ending.tokens,
        "counted_by": None if ending.tokens is None else ending.counted_by,
        "recipes": dump_recipes(ending.prompts),
        "worker": None,
        "lease_until": None,
    }
