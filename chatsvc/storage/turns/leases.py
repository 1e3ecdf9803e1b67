"""Keeps running turns alive. A turn belongs to the worker whose ID is in its row, until its lease runs out."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from chatsvc.domain.errors import StorageUnavailable
from chatsvc.domain.parts import Content, reply_of
from chatsvc.domain.sessions import Session
from chatsvc.prompts.manifest import PromptLog
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.statements import BoundStatement, Statement, given_rows
from chatsvc.storage.turns.rows import dump_parts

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
_HOLDS_LEASE = Statement(
    """SELECT 1 FROM turns JOIN sessions ON key = session_key
    WHERE session_key = :session AND number = :number AND worker = :worker AND NOT cancel_requested
        AND deleted_at IS NULL"""
)


@dataclass(frozen=True)
class TurnProgress:
    """A running turn's parts so far. `prompts` is None unless they have changed since they were last saved."""

    session: Session
    number: int
    revision: int
    content: Content
    prompts: PromptLog | None


@dataclass(frozen=True)
class LeaseStore:
    """One worker's leases."""

    database: Database
    worker_id: str
    lease_seconds: float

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
                    "parts": dump_parts(it.content, apart=bool(it.revision)),
                    "manifests": it.prompts and it.prompts.json,
                }
                for it in changed
            )
            # Formats go first, because a session's row must be locked before its turn's.
            formats = store_new_formats((it.session, it.prompts) for it in changed if it.prompts)
            self.database.execute_batch([*formats, _SAVE_PROGRESS.bind(rows=progress, worker=self.worker_id)])
        return {(row.session_key, row.number) for row in renewed if not row.cancel_requested}

    def holds_lease(self, session: Session, number: int) -> bool:
        """Whether a turn is still ours, and not cancelled or being erased. If SQL does not answer, it counts as so."""
        with suppress(StorageUnavailable):
            query = _HOLDS_LEASE.bind(session=session.key, number=number, worker=self.worker_id)
            return bool(self.database.fetch(query))
        return True


def store_new_formats(used: Iterable[tuple[Session, PromptLog]]) -> list[BoundStatement]:
    """What stores the formats of these prompts. One turn's prompts have a format for each model that answered."""
    formats = {
        (session.key, prompt.format.digest): prompt.format
        for session, prompts in used
        for prompt in prompts.new
        if prompt.format.digest != session.format_digest
    }
    rows = [{"session": key, "digest": digest, "format": it.json} for (key, digest), it in formats.items()]
    return [_ADD_FORMATS.bind(rows=given_rows(rows))] if rows else []
