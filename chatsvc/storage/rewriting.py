"""The writes that change a turn after it has ended, for clients that add and delete single items."""

from dataclasses import dataclass

import sqlalchemy as sa

from chatsvc.domain.errors import SessionBusy
from chatsvc.domain.parts import files_of
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import title_from
from chatsvc.domain.turns import Turn
from chatsvc.prompts.manifest import load_manifests
from chatsvc.storage.files import detach_file
from chatsvc.storage.search import index as search_index
from chatsvc.storage.search.scrubbing import mark_scrub_due
from chatsvc.storage.sessions import new_version, next_change, require_locked
from chatsvc.storage.sql.database import Conflict, Database
from chatsvc.storage.sql.schema import is_open, memories, prompt_formats, sessions, summaries, turns
from chatsvc.storage.turn_rows import dump_echoes, progress_columns, recognition_columns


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
            **progress_columns(new),
            **recognition_columns(new.message, new.reply, new.content),
            message=new.message,
            withdrawn=new.withdrawn,
            echoes=dump_echoes(new.echoes),
            revision=old.revision + 1,
            cancel_requested=True,  # a failed turn must not carry on from steps that have changed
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
        connection.execute(renewal.values(version=new_version(), rewrites=sessions.c.rewrites + 1))


def require_idle(connection: sa.Connection, session: Session, queued_turns: int) -> None:
    """Raise SessionBusy if one of a locked session's turns has not ended."""
    busy = connection.scalar(sa.select(turns.c.number).filter_by(session_key=session.key).where(is_open))
    if busy or queued_turns:
        raise SessionBusy.with_turn(session.id, busy)


class ErasureStore:
    """Erases parts of a turn, with everything that may quote them."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def erase_from_turn(self, session: Session, old: Turn, rest: Turn) -> None:
        """Leave only `rest` of a turn. The prompts from it on go too. Raises SessionBusy or Conflict."""
        rewrite = Rewrite.of(old, rest)
        with self._database.write() as connection:
            locked = require_locked(connection, session)
            require_idle(connection, session, locked.queued_turns)
            rewrite.write(connection, session, next_change(connection, session.key))
            from_here = sa.update(turns).filter_by(session_key=session.key).where(turns.c.number >= old.number)
            manifests = connection.scalar(
                sa.select(turns.c.recipes).filter_by(session_key=session.key, number=old.number)
            )
            connection.execute(from_here.where(turns.c.recipes.is_not(None)).values(recipes=None))
            for digest in {manifest.format_digest for manifest in load_manifests(manifests or "[]")}:
                _erase_format_if_unused(connection, session, digest)
            for file in set(files_of(old.content)) - set(files_of(rest.content)):
                detach_file(connection, session.key, file.file_id, old.number)
            connection.execute(sa.delete(memories).filter_by(session_key=session.key, number=old.number))
            if locked.title_by_model or (old.subject != rest.subject and locked.title == title_from(old.subject)):
                connection.execute(
                    sa.update(sessions).filter_by(key=session.key).values(title=None, title_by_model=False)
                )
                search_index.index_session(connection, session.key, None, locked.metadata)
            mark_scrub_due(connection)


def _erase_format_if_unused(connection: sa.Connection, session: Session, digest: str) -> None:
    """A prompt format holds the instructions and the tools that came with a request."""
    is_used = sa.exists().where(turns.c.session_key == session.key, turns.c.recipes.contains(digest))
    if connection.execute(
        sa.delete(prompt_formats).filter_by(session_key=session.key, digest=digest).where(~is_used)
    ).rowcount:
        connection.execute(sa.update(sessions).filter_by(key=session.key).values(frame_digest=None))
