"""The store for writes of many turns at once: import, fork and erase. Each is done in short transactions."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import chain
from typing import Any

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively, pause
from chatsvc.domain.approvals import for_copy
from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import StorageUnavailable
from chatsvc.domain.lifecycle import Forgotten
from chatsvc.domain.parts import calls_of, dump_content, files_of, is_by_service, with_calls_closed
from chatsvc.domain.retries import Attempt
from chatsvc.domain.sessions import Erased, Origin, Session, SessionDraft
from chatsvc.domain.turns import PastTurn
from chatsvc.storage.bulk import Row, Write, analyse_turns, batches_of, insert_rows, iter_turn_rows, turn_batches
from chatsvc.storage.files import attach_files, detach_one_file
from chatsvc.storage.indexing import INDEX_JOB, Indexer
from chatsvc.storage.jobs import JobStore
from chatsvc.storage.recent_requests import record_request
from chatsvc.storage.rewriting import Rewrite, require_idle
from chatsvc.storage.search import index as search_index
from chatsvc.storage.search.scrubbing import mark_scrub_due
from chatsvc.storage.sessions import SessionStore, new_cache_token, no_such_session, set_default_title
from chatsvc.storage.sql.database import Conflict, Database
from chatsvc.storage.sql.schema import DatabaseClock, memories, sessions, summaries, turns, was_in_prompts
from chatsvc.storage.turns.rows import history_digest, load_parts, recognition_columns
from chatsvc.storage.vectors import VectorStore

# A session that is being written counts as abandoned if nothing is added to it for this long.
STAGING_SECONDS = 60
# An erasure deletes this many turns at a time, and commits once it has worked for this long.
ERASE_TURNS, ERASE_SECONDS = 4, 0.03


@dataclass(frozen=True)
class CountedTurn:
    """A turn to import, with its token count and the name of the counter, if those are known."""

    turn: PastTurn
    tokens: int | None = None
    counted_by: str | None = None
    forgotten: Forgotten | None = None


class TranscriptStore:
    """Creates, extends, copies and erases whole conversations."""

    def __init__(
        self, database: Database, session_store: SessionStore, jobs: JobStore, vectors: VectorStore, clock: Clock
    ) -> None:
        self._vectors = vectors
        self._indexer = Indexer(database)
        self._database = database
        self._sessions = session_store
        self._jobs = jobs
        self._clock = clock

    def create(self, draft: SessionDraft, past: Iterable[CountedTurn] = (), attempt: Attempt | None = None) -> Session:
        """Create a session with these turns, whole or not at all. Raises Conflict if the attempt's digest is taken."""
        return self._create(draft, past, [partial(_record, attempt)] if attempt else ())

    def fork(self, source: Session, branch: Sequence[int], origin: Origin | None = None) -> Session:
        """Copy the turns of one branch that took effect, with their summaries.

        Copies are numbered from 1. In that of a waiting turn, the open calls are closed as unanswered. A failed
        message that stays in prompts is copied with no reply.
        """
        through = max(branch, default=0)
        numbers: dict[int, int] = {}  # from each turn's number in the source to its number in the fork

        unchanged: dict[int, int] = {}  # the other way round, for the copies whose search entries are the same

        def copies() -> Iterator[CountedTurn]:
            for row in self._branch(source, branch):
                numbers[row.number] = len(numbers) + 1
                content = with_calls_closed(load_parts(row) if row.parts else ())
                past = PastTurn(row.message, row.reply, row.created_at, row.opening, content)
                if row.status == "failed" and not row.used_tools:
                    past = replace(past, reply="", content=tuple(files_of(content)))
                if row.status == "completed" and not any(call.is_deferred for call in calls_of(content)):
                    unchanged[numbers[row.number]] = row.number
                yield CountedTurn(past, row.tokens, row.counted_by, row.forgotten)

        def analyse(batch: Sequence[Row]) -> Mapping[int, search_index.Analysis]:
            wanted = {unchanged[row["number"]] for row in batch if row["number"] in unchanged}
            with self._database.read() as connection:
                stored = {numbers[n]: it for n, it in search_index.read_entries(connection, source.key, wanted).items()}
            return stored | analyse_turns(row for row in batch if row["number"] not in stored)

        def set_window(connection: sa.Connection, key: int) -> None:
            # If the source was erased during the copy, turns may be missing, and the rest must not outlive it.
            alive = sa.select(sessions.c.window_start).filter_by(key=source.key, deleted_at=None)
            if (window_start := connection.scalar(alive.with_for_update(key_share=True))) is None:
                raise no_such_session()
            if window_start <= through:
                start = 1 + sum(number < window_start for number in numbers)
                connection.execute(sa.update(sessions).filter_by(key=key).values(window_start=start))

        def summaries_and_window() -> Iterator[Write]:
            with self._database.read() as connection:
                found = connection.execute(sa.select(summaries).filter_by(session_key=source.key)).all()
            rows = (
                {"through": numbers[row.through], "text": row.text, "created_at": row.created_at}
                for row in found
                if row.through in numbers
            )
            yield from (
                partial(insert_rows, summaries, batch) for batch in batches_of(rows, lambda it: len(it["text"]))
            )
            yield set_window

        draft = SessionDraft(
            source.user,
            source.profile,
            source.title,
            source.metadata,
            origin,
            backend_metadata=source.backend_metadata,
            title_by_model=source.title_by_model,
            language=source.language,
        )
        return self._create(draft, copies(), summaries_and_window(), analyse)

    def write_session(
        self, insert: Callable[[sa.Connection], int], parts: Iterable[Write], deleted_at: datetime | None = None
    ) -> Session:
        """Write a new session: `insert` adds its row and returns its key, and each of `parts` adds some more.

        If there are several parts, each is a transaction, and the session is hidden as if it were being erased until
        the last. So if the process dies halfway, the service erases what there is of it.
        """
        remaining = iter(parts)
        part, following = next(remaining, None), next(remaining, None)
        with self._database.write() as connection:
            key = insert(connection)
            session = self._write_part(connection, key, part, deleted_at, is_last=not following)
        try:
            while following:
                pause()
                part, following = following, next(remaining, None)
                with self._database.write() as connection:
                    staged = sa.select(sessions.c.staged_until).filter_by(key=key).with_for_update(key_share=True)
                    if connection.scalar(staged) is None:
                        raise no_such_session()  # its user was erased in the meantime
                    session = self._write_part(connection, key, part, deleted_at, is_last=not following)
        except Exception:
            with suppress(StorageUnavailable):
                self._erase(key, sessions.c.erasing)
            raise
        return session

    def append(
        self,
        session: Session,
        past: Sequence[CountedTurn],
        *,
        if_unchanged: bool = False,
        last_turn: Rewrite | None = None,
        attempt: Attempt | None = None,
    ) -> Session:
        """Add turns at the end of a session, in one transaction. Raises SessionBusy if one of its turns has not ended.

        With `if_unchanged`, it raises Conflict if the session has grown since it was read. `last_turn` extends the turn
        before the new ones. Conflict is also raised if the attempt's digest is taken.
        """
        # A small import is indexed in its own transaction. A large one is indexed afterwards.
        batches = list(turn_batches(self._turn_rows(session.user, session.profile, past)))
        is_small = len(batches) <= 1
        terms = list(analyse_turns(chain(*batches)).values()) if is_small else []
        grow = sa.update(sessions).filter_by(key=session.key, user_id=session.user, deleted_at=None)
        grow = grow.values(
            turn_count=sessions.c.turn_count + len(past),
            version=new_cache_token(),
            last_active_at=self._clock(),
            closed_at=None,
            changes=sessions.c.changes + 1,
        )
        with self._database.write() as connection:
            if not (row := connection.execute(grow.returning(sessions)).first()):
                raise no_such_session()
            first = row.turn_count - len(past) + 1
            if if_unchanged and first != session.turn_count + 1:
                raise Conflict
            require_idle(connection, session, row.queued_turns)
            if last_turn:
                last_turn.write(connection, session, row.changes)
            for batch in cooperatively(batches):
                unknown = {"history_digest": None} if first > 1 else {}
                numbered = [
                    {**it, "number": it["number"] + first - 1, "change_number": row.changes, **unknown} for it in batch
                ]
                insert_rows(turns, numbered, connection, session.key)
                attach_files(connection, session.key, numbered)
            search_index.add_entries(connection, session.key, dict(enumerate(terms, first)))
            if attempt:
                _record(attempt, connection, session.key)
            if not is_small:
                # The job only matters if this process dies before it has indexed the turns itself.
                self._jobs.enqueue(session, INDEX_JOB, STAGING_SECONDS).execute(connection)
            self._vectors.request(connection, session)
            if row.title is None:
                set_default_title(connection, session.key, _first_message(chain(*batches)))
        if not is_small:
            with suppress(StorageUnavailable):  # the turns are stored, so nothing may fail the import now
                self._indexer.index_session(session.key, first)
        return self._sessions.from_row(row)

    def hide(self, session: Session, idle_since: datetime | None = None) -> bool:
        """Begin a session's erasure, which the service completes if need be. Returns False if it is gone already.

        With `idle_since`, a session that has been used after that time is left alone, and False is returned too.
        """
        is_idle = sessions.c.erasing | (sessions.c.last_active_at <= idle_since) if idle_since else sa.true()
        with self._database.write() as connection:
            return bool(connection.execute(self._hiding(session.key).where(is_idle)).rowcount)

    def erase(self, session: Session) -> Erased:
        """Hide a session at once, and then delete it in short transactions. If that is cut short, run it again."""
        return self._erase(session.key, sa.true())

    def _hiding(self, key: int) -> sa.Update:
        hide = sa.update(sessions).filter_by(key=key)
        return hide.values(deleted_at=self._clock(), erasing=True, staged_until=None, client_id=None)

    def _write_part(
        self, connection: sa.Connection, key: int, part: Write | None, deleted_at: datetime | None, *, is_last: bool
    ) -> Session:
        if part:
            part(connection, key)
        update = sa.update(sessions).filter_by(key=key).returning(sessions)
        if is_last:
            update = update.values(erasing=False, deleted_at=deleted_at, staged_until=None)
        else:
            update = update.values(
                erasing=True, deleted_at=self._clock(), staged_until=DatabaseClock() + STAGING_SECONDS
            )
        session = self._sessions.from_row(connection.execute(update).one())
        if is_last and session.turn_count:
            self._vectors.request(connection, session)
        return session

    def _create(
        self,
        draft: SessionDraft,
        past: Iterable[CountedTurn],
        later_parts: Iterable[Write],
        analyse: Callable[[Sequence[Row]], Mapping[int, search_index.Analysis]] = analyse_turns,
    ) -> Session:
        def add_turns(
            batch: Sequence[Row], terms: Mapping[int, search_index.Analysis], connection: sa.Connection, key: int
        ) -> None:
            connection.execute(sa.update(sessions).filter_by(key=key).values(turn_count=batch[-1]["number"]))
            insert_rows(turns, batch, connection, key)
            attach_files(connection, key, batch)
            search_index.add_entries(connection, key, terms)
            set_default_title(connection, key, _first_message(batch))

        batches = turn_batches(self._turn_rows(draft.user, draft.profile, past))
        return self.write_session(
            lambda connection: self._sessions.create(connection, draft).key,
            chain((partial(add_turns, batch, analyse(batch)) for batch in batches), later_parts),
            draft.deleted_at,
        )

    def _turn_rows(self, user: str, profile: str, past: Iterable[CountedTurn]) -> Iterator[Row]:
        now, before = self._clock(), 0
        for number, it in enumerate(past, 1):
            yield {
                "number": number,
                "user_id": user,
                "profile": profile,
                "status": "completed",
                "imported": True,
                "message": it.turn.message,
                "reply": it.turn.reply,
                "parts": dump_content(for_copy(it.turn.content)),
                "by_service": is_by_service(it.turn.content),
                "used_tools": bool(calls_of(it.turn.content)),
                **recognition_columns(it.turn.message, it.turn.reply, it.turn.content),
                "opening": it.turn.opening,
                "tokens": it.tokens,
                "counted_by": it.counted_by,
                "forgotten": it.forgotten,
                "created_at": it.turn.created_at or now,
                "finished_at": it.turn.created_at or now,
                "history_digest": before,
            }
            before = history_digest([it.turn], before)

    def _branch(self, session: Session, numbers: Sequence[int]) -> Iterator[Any]:
        wanted = set(numbers)
        counts = was_in_prompts | (turns.c.status == "waiting")
        rows = iter_turn_rows(self._database, session.key, counts & (turns.c.number <= max(wanted, default=0)), 1)
        return (row for row in cooperatively(rows) if row.number in wanted)

    def _erase(self, key: int, condition: sa.ColumnElement[bool]) -> Erased:
        hide, erased = self._hiding(key).where(condition), Erased()
        while True:
            with self._database.write() as connection:
                if not connection.execute(hide).rowcount:
                    return erased
                commit_at = time.monotonic() + ERASE_SECONDS
                erased += _erase_newest(connection, key)
                while not erased.sessions and time.monotonic() < commit_at:
                    erased += _erase_newest(connection, key)
                mark_scrub_due(connection)
            if erased.sessions:
                return erased
            time.sleep(0.005)  # long enough for another process to get SQLite's lock


def _record(attempt: Attempt, connection: sa.Connection, key: int) -> None:
    try:
        record_request(attempt, key).execute(connection)
    except sa.exc.IntegrityError:
        raise Conflict from None


def _first_message(rows: Iterable[Row]) -> str:
    return next((row["message"] for row in rows if row["message"].strip()), "")


def _erase_newest(connection: sa.Connection, key: int) -> Erased:
    """Delete the newest turns, so that a running turn goes first. After the last of them, its files and the session."""
    of_session = turns.c.session_key == key
    newest = connection.scalar(sa.select(sa.func.max(turns.c.number)).where(of_session)) or 0
    first = max(0, newest - ERASE_TURNS + 1)
    saved_there = sa.delete(memories).filter_by(session_key=key).where(memories.c.number >= first)
    erased = Erased(
        memories=connection.execute(saved_there).rowcount,
        turns=connection.execute(sa.delete(turns).where(of_session, turns.c.number >= first)).rowcount,
        search_entries=search_index.remove_entries(connection, key, first),
    )
    if first:
        return erased
    if file := detach_one_file(connection, key):
        return erased + file
    summary_count = connection.execute(sa.delete(summaries).filter_by(session_key=key)).rowcount
    return erased + Erased(
        sessions=connection.execute(sa.delete(sessions).filter_by(key=key)).rowcount, summaries=summary_count
    )
