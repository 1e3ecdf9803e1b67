"""What prompts are made from: a session's turns and summaries, and the manifests of its past prompts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively
from chatsvc.domain.errors import NotFound
from chatsvc.domain.lifecycle import IS_IN_PROMPTS, IS_USABLE
from chatsvc.domain.parts import calls_of, files_of, for_prompts, load_content
from chatsvc.domain.sessions import Session, Summary
from chatsvc.domain.turns import MAX_OMITTED_FILES, MAX_TURN_NUMBER, Omitted, Turn, Usage
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.format import PromptFormat
from chatsvc.prompts.inputs import HistoryTurn, PromptStart
from chatsvc.prompts.manifest import PromptManifest, load_manifests
from chatsvc.storage.files import FileStore
from chatsvc.storage.quotes import QuoteStore
from chatsvc.storage.sessions import LOCK_SESSION, new_cache_token, no_such_session
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import (
    UtcDateTime,
    prompt_formats,
    summaries,
    took_effect,
    turns,
)
from chatsvc.storage.sql.statements import Statement

BATCH = 32
TURN_COLUMNS = turns.c["number", "message", "reply", "opening", "tokens", "counted_by", "created_at", "parts", "status"]
_OF_SESSION = sa.select(*TURN_COLUMNS).where(turns.c.session_key == sa.bindparam("key"))
_RANGE = _OF_SESSION.where(turns.c.number.between(sa.bindparam("first"), sa.bindparam("last"))).limit(BATCH)
_RANGES = {
    (which, backwards): Statement.of(
        _RANGE.where(sa.text(which)).order_by(turns.c.number.desc() if backwards else turns.c.number)
    )
    for which in (IS_USABLE, IS_IN_PROMPTS)
    for backwards in (False, True)
}
_BY_NUMBERS = _OF_SESSION.where(turns.c.number.in_(sa.bindparam("numbers", expanding=True)))

_BEFORE = f"session_key = :session AND number < :before AND {IS_IN_PROMPTS}"
_LAST_MANIFESTS = Statement(
    f"""SELECT recipes FROM turns WHERE session_key = :session AND number < :before AND {IS_USABLE}
    AND recipes IS NOT NULL ORDER BY number DESC LIMIT 1"""
)
_COUNT_BEFORE = Statement(f"SELECT count(*) AS turns FROM turns WHERE {_BEFORE}")
_FILES_BEFORE = Statement(
    f"""SELECT file_id FROM attachments JOIN turns USING (session_key, number) WHERE {_BEFORE}
    ORDER BY number DESC, file_id DESC LIMIT {MAX_OMITTED_FILES}"""
)

# An edit supersedes every turn from some number on. So a summary is valid as long as its last turn is not superseded.
_VALID_SUMMARIES = """FROM summaries WHERE session_key = :session AND through < :before
    AND (SELECT superseded_by FROM turns WHERE turns.session_key = :session AND number = through) IS NULL
    ORDER BY through DESC LIMIT 1"""
_NEWEST_SUMMARY = Statement(f"SELECT through, text {_VALID_SUMMARIES}")
_VERSION_FOR_SUMMARY = Statement(
    f"""UPDATE sessions SET version = :version
    WHERE key = :session AND rewrites = :rewrites AND COALESCE((SELECT through {_VALID_SUMMARIES}), 0) = :base
        AND EXISTS (SELECT 1 FROM turns WHERE session_key = :session AND number = :through AND {IS_IN_PROMPTS})"""
)
_ADD_SUMMARY = Statement(
    """INSERT INTO summaries (session_key, through, text, model, prompt_tokens, reply_tokens, cached_tokens, created_at)
    SELECT key, :through, :text, :model, :prompt_tokens, :reply_tokens, :cached_tokens, :created_at
    FROM sessions WHERE key = :session AND version = :version RETURNING through""",
    created_at=UtcDateTime,
)


@dataclass(frozen=True)
class StoredTurn:
    """A turn for a prompt, with its date and the name of the counter that its token count came from."""

    turn: HistoryTurn
    counted_by: str | None
    created_at: datetime
    is_completed: bool


@dataclass(frozen=True)
class NewSummary:
    """A summary to store, with the model that wrote it and what that cost."""

    summary: Summary
    model: str
    usage: Usage
    created_at: datetime


class WrittenSummary(NamedTuple):
    """A stored summary, as its user is given it."""

    session_id: str
    through: int
    text: str
    created_at: datetime


class CacheTokenChange(NamedTuple):
    """A session's cache token before and after a write."""

    old: str
    new: str


class HistoryStore:
    """Reads history for prompts, stores summaries, and rebuilds past prompts."""

    def __init__(self, database: Database, file_store: FileStore, quotes: QuoteStore) -> None:
        self._quotes = quotes
        self._database = database
        self._files = file_store

    def iter_turns(
        self, session: Session, first: int, last: int, *, backwards: bool = False, which: str = IS_USABLE
    ) -> Iterator[StoredTurn]:
        """Yield the turns in a range of numbers. They are read in batches, and no connection is held between."""
        query = _RANGES[which, backwards]
        while first <= last:
            rows = self._database.fetch(query.bind(key=session.key, first=first, last=last))
            yield from map(stored_turn, rows)
            if len(rows) < BATCH:
                return
            first, last = (first, rows[-1].number - 1) if backwards else (rows[-1].number + 1, last)

    def iter_branch(self, session: Session, numbers: Sequence[int]) -> Iterator[StoredTurn]:
        """Yield the turns among these that took effect, newest first, whether or not they have been superseded."""
        for end in range(len(numbers), 0, -BATCH):
            with self._database.read() as connection:
                values = {"key": session.key, "numbers": list(numbers[max(0, end - BATCH) : end])}
                rows = connection.execute(_BY_NUMBERS.where(took_effect).order_by(turns.c.number.desc()), values).all()
            yield from map(stored_turn, rows)

    def latest_summary(self, session: Session, before: int = MAX_TURN_NUMBER) -> Summary | None:
        """The newest valid summary that ends before turn number `before`."""
        rows = self._database.fetch(_NEWEST_SUMMARY.bind(session=session.key, before=before))
        return Summary(*rows[0]) if rows else None

    def iter_summaries(self, session: Session) -> Iterator[WrittenSummary]:
        """Yield all that have been written of a session, oldest first."""
        query = sa.select(*summaries.c["through", "text", "created_at"]).filter_by(session_key=session.key)
        query, last = query.order_by(summaries.c.through).limit(BATCH), 0
        while True:
            with self._database.read() as connection:
                if not (rows := connection.execute(query.where(summaries.c.through > last)).all()):
                    return
            yield from (WrittenSummary(session.id, *row) for row in rows)
            last = rows[-1].through

    def previous_prompt(self, session: Session, before: int) -> PromptStart | None:
        """How the prompt of the last usable turn below number `before` began, among those that have one."""
        rows = self._database.fetch(_LAST_MANIFESTS.bind(session=session.key, before=before))
        return load_manifests(rows[0].recipes)[0].start if rows else None

    def all_before(self, session: Session, before: int) -> Omitted:
        """The turns below number `before` that prompts may hold, and their files."""
        [count], files = (
            self._database.fetch(it.bind(session=session.key, before=before)) for it in (_COUNT_BEFORE, _FILES_BEFORE)
        )
        return Omitted(count.turns, tuple(dict.fromkeys(row.file_id for row in reversed(files))))

    def add_summary(self, session: Session, base: Summary | None, new: NewSummary) -> CacheTokenChange | None:
        """Store a summary that extends `base`.

        Returns None, having stored nothing, if `base` is no longer the latest summary or the turns have been edited.
        """
        values = {"session": session.key, "through": new.summary.through, "version": (version := new_cache_token())}
        locked, _, added = self._database.execute_batch(
            [
                LOCK_SESSION.bind(session=session.key),
                _VERSION_FOR_SUMMARY.bind(
                    **values, rewrites=session.rewrites, before=MAX_TURN_NUMBER, base=base.through if base else 0
                ),
                _ADD_SUMMARY.bind(
                    **values,
                    text=new.summary.text,
                    model=new.model,
                    prompt_tokens=new.usage.prompt_tokens,
                    reply_tokens=new.usage.reply_tokens,
                    cached_tokens=new.usage.cached_tokens,
                    created_at=new.created_at,
                ),
            ]
        )
        return CacheTokenChange(locked[0].version, version) if added else None

    def manifests(self, session: Session, number: int) -> list[PromptManifest]:
        """One manifest for each model request that a turn made."""
        with self._database.read() as connection:
            text = connection.scalar(sa.select(turns.c.recipes).filter_by(session_key=session.key, number=number))
        return load_manifests(text) if text else []

    def format_json(self, session: Session, manifest: PromptManifest) -> str | None:
        """The format of one of the session's prompts, unless it has been erased."""
        query = sa.select(prompt_formats.c.frame).filter_by(session_key=session.key, digest=manifest.format_digest)
        with self._database.read() as connection:
            frame: str | None = connection.scalar(query)
        return frame

    def prompts(self, session: Session, turn: Turn) -> list[Prompt]:
        """Rebuild exactly the prompt of each model request that a turn made. Raises NotFound if it made none."""
        if manifests := self.manifests(session, turn.number):
            return self.rebuild(session, turn, manifests)
        why = "it was imported" if turn.imported else "none has been recorded"
        if session.rewrites and turn.steps:
            why = "it was erased together with an item of this turn or an earlier one"
        raise NotFound(f"Turn {turn.number} has no prompt: {why}.")

    def rebuild(
        self, session: Session, turn: Turn, manifests: Sequence[PromptManifest], formats: Mapping[str, str] = {}
    ) -> list[Prompt]:
        """The prompts that some of a turn's manifests describe. `formats` has any that the session lacks, by digest."""
        # A running turn may have stored a manifest since it was read, for parts that this copy of it lacks.
        known = (manifest for manifest in manifests if manifest.parts <= len(turn.content))
        recording = {it.digest_turn for it in manifests if it.digest_turn}
        listing = [*manifests, *(it for number in recording for it in self.manifests(session, number))]
        return [self._rebuild(session, turn, it.with_digest_of(listing), formats) for it in cooperatively(known)]

    def _rebuild(self, session: Session, turn: Turn, manifest: PromptManifest, formats: Mapping[str, str]) -> Prompt:
        numbers = manifest.turn_numbers
        with self._database.read() as connection:
            rows = connection.execute(_BY_NUMBERS, {"key": session.key, "numbers": list(numbers)})
            used_turns = {row.number: stored_turn(row).turn for row in rows}
            summary_text = connection.scalar(
                sa.select(summaries.c.text).filter_by(session_key=session.key, through=manifest.summary or 0)
            )
        format_json = formats.get(manifest.format_digest) or self.format_json(session, manifest)
        if not format_json or used_turns.keys() != numbers:
            raise no_such_session()  # it is being erased
        memory_ids = [it[0] for it in manifest.memories]
        quoted = self._quotes.read(session.user, manifest.references(turn.content), memory_ids, own=session.id)
        summary = Summary(manifest.summary, summary_text) if manifest.summary and summary_text else None
        prompt_format = PromptFormat.from_json(format_json)
        return manifest.rebuild(turn, prompt_format, summary, used_turns, self._files.for_model, quoted)


def read_latest_summary(connection: sa.Connection, session: Session, before: int) -> Summary | None:
    """The newest valid summary that ends before turn number `before`, read within the caller's transaction."""
    row = _NEWEST_SUMMARY.bind(session=session.key, before=before).execute(connection).first()
    return Summary(row.through, row.text) if row else None


def stored_turn(row: Any) -> StoredTurn:
    """Build a turn from a row that begins with `TURN_COLUMNS`."""
    number, message, reply, opening, tokens, counted_by, created_at, parts, status, *_ = row
    content = for_prompts(load_content(parts, reply)) if parts else ()
    if is_unanswered := status == "failed" and not calls_of(content):
        reply, content = "", tuple(files_of(content))
    return StoredTurn(
        HistoryTurn(number, message, reply, opening, tokens or 0, content, is_unanswered=is_unanswered),
        counted_by,
        created_at,
        status == "completed",
    )
