"""The writes that change a turn after it has ended, for clients that add and delete single items."""

from dataclasses import dataclass

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively
from chatsvc.domain.errors import SessionBusy
from chatsvc.domain.parts import calls_of, files_of
from chatsvc.domain.sessions import DELETED_FROM, HAND_OVER, Session
from chatsvc.domain.text import title_from
from chatsvc.domain.turns import Turn
from chatsvc.prompts.manifest import load_manifests
from chatsvc.storage.files import detach_file
from chatsvc.storage.search import index as search_index
from chatsvc.storage.search.matching import has_metadata
from chatsvc.storage.search.scrubbing import mark_scrub_due
from chatsvc.storage.sessions import SessionStore, new_cache_token, next_change, require_locked
from chatsvc.storage.sql.database import Conflict, Database
from chatsvc.storage.sql.schema import (
    cases,
    is_open,
    memories,
    prompt_formats,
    recent_requests,
    replay_formats,
    replay_results,
    sessions,
    summaries,
    turns,
)
from chatsvc.storage.turns.rows import recognition_columns, state_columns


@dataclass(frozen=True)
class Rewrite:
    """A turn as it was read and as it is to be, with the analysis of the latter."""

    old: Turn
    new: Turn
    analysis: search_index.Analysis

    @classmethod
    def of(cls, old: Turn, new: Turn) -> "Rewrite":
        """The analysis can be slow, so call this outside any transaction."""
        return cls(old, new, search_index.analyse_turn(new.message, new.reply, new.content))

    def write(self, connection: sa.Connection, session: Session, change_number: int) -> None:
        """Store the turn in a session that is locked and idle. Raises Conflict if it has changed since it was read.

        Summaries that cover it are deleted, and are written again after the session's next turn.
        """
        old, new = self.old, self.new
        change = sa.update(turns).filter_by(session_key=session.key, number=old.number, revision=old.revision)
        change = change.values(
            **state_columns(new),
            used_tools=new.used_tools,
            **recognition_columns(new.message, new.reply, new.content),
            message=new.message,
            revision=old.revision + 1,
            cancel_requested=True,  # a failed turn must not be retried from steps that have changed
            options=None,
            tokens=None,
            counted_by=None,
            change_number=change_number,
        )
        if not connection.execute(change).rowcount:
            raise Conflict
        covering = (summaries.c.session_key == session.key) & (summaries.c.through >= old.number)
        connection.execute(sa.delete(summaries).where(covering))
        search_index.replace_entries(connection, session.key, {old.number: self.analysis})
        renewal = sa.update(sessions).filter_by(key=session.key)
        connection.execute(renewal.values(version=new_cache_token(), rewrites=sessions.c.rewrites + 1))


def require_idle(connection: sa.Connection, session: Session, queued_turns: int) -> None:
    """Raise SessionBusy if one of a locked session's turns has not ended."""
    busy = connection.scalar(sa.select(turns.c.number).filter_by(session_key=session.key).where(is_open))
    if busy or queued_turns:
        raise SessionBusy.with_turn(session.id, busy)


class ErasureStore:
    """Erases parts of a turn, with everything that may quote them."""

    def __init__(self, database: Database, session_store: SessionStore) -> None:
        self._database = database
        self._sessions = session_store

    def copies_of(self, session: Session) -> list[Session]:
        """The hidden sessions that `keep_deleted` has made of this one's deleted items."""
        has_own_turn = sa.exists().where(turns.c.session_key == sessions.c.key, ~turns.c.imported)
        is_copy = has_metadata(self._database.engine.name, DELETED_FROM, session.id) & ~has_own_turn
        query = sa.select(sessions).where(
            is_copy, sessions.c.user_id == session.user, sessions.c.deleted_at.is_not(None)
        )
        with self._database.read() as connection:
            return list(map(self._sessions.from_row, connection.execute(query)))

    def erase_from_turn(self, session: Session, old: Turn, rest: Turn) -> None:
        """Leave only `rest` of a turn. The prompts from it on go too, and so do its comment, its cases and any replays.

        Raises SessionBusy or Conflict.
        """
        rewrite = Rewrite.of(old, rest)
        with self._database.write() as connection:
            locked = require_locked(connection, session)
            require_idle(connection, session, locked.queued_turns)
            rewrite.write(connection, session, next_change(connection, session.key))
            its_turns, this_turn = sa.update(turns).filter_by(session_key=session.key), {"number": old.number}
            connection.execute(its_turns.filter_by(**this_turn).values(comment=None))
            connection.execute(sa.delete(recent_requests).filter_by(session_key=session.key, **this_turn))
            later_prompts = its_turns.where(turns.c.number >= old.number, turns.c.recipes.is_not(None))
            if connection.execute(later_prompts.values(recipes=None)).rowcount:
                _erase_unused_formats(connection, session)
            if _asks_for_person(old) and not _asks_for_person(rest):
                connection.execute(sa.update(sessions).filter_by(key=session.key).values(handover_reason=None))
            for file in set(files_of(old.content)) - set(files_of(rest.content)):
                detach_file(connection, session.key, file.file_id, old.number)
            connection.execute(sa.delete(memories).filter_by(session_key=session.key, number=old.number))
            connection.execute(sa.delete(cases).filter_by(session_key=session.key, **this_turn))
            for table in (replay_results, replay_formats):
                connection.execute(sa.delete(table).filter_by(session_key=session.key))
            if locked.title_by_model or (old.subject != rest.subject and locked.title == title_from(old.subject)):
                connection.execute(
                    sa.update(sessions).filter_by(key=session.key).values(title=None, title_by_model=False)
                )
                search_index.index_session(connection, session.key, None, locked.metadata)
            mark_scrub_due(connection)


def _asks_for_person(turn: Turn) -> bool:
    return any(call.name == HAND_OVER for call in calls_of(turn.content))


def _erase_unused_formats(connection: sa.Connection, session: Session) -> None:
    """A prompt format holds the instructions and the tools that came with a request."""
    recipes = sa.select(turns.c.recipes).filter_by(session_key=session.key).where(turns.c.recipes.is_not(None))
    used = {
        it.format_digest for text in cooperatively(connection.scalars(recipes)) for it in load_manifests(text or "")
    }
    stored = connection.scalars(sa.select(prompt_formats.c.digest).filter_by(session_key=session.key))
    if unused := [{"unused": digest} for digest in stored if digest not in used]:
        erase = sa.delete(prompt_formats).filter_by(session_key=session.key, digest=sa.bindparam("unused"))
        connection.execute(erase, unused)
        connection.execute(sa.update(sessions).filter_by(key=session.key).values(frame_digest=None))
