"""Indexes the turns that were not indexed as they were stored: those of a large import, and of an upgrade."""

import math
import time

import sqlalchemy as sa

from chatsvc.concurrency import Cancellation, pause
from chatsvc.domain.jobs import Job
from chatsvc.domain.parts import load_content
from chatsvc.storage.bulk import analyse_turns, iter_turn_rows, turn_batches
from chatsvc.storage.search import index as search_index
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import sessions, turns
from chatsvc.storage.turns.rows import recognition_columns

INDEX_JOB = "index"
# Nodes that migrate together pick at random among this many sessions, so that they seldom do the same one.
CANDIDATES = 32
_IS_MARKED = sessions.c.reindex_from.is_not(None)
_HAS_STOPPED = turns.c.status.not_in(["running", "queued"])
_IS_MISSING = _HAS_STOPPED & ~search_index.is_indexed()
_NEWEST_MARKED = sa.select(*sessions.c["key", "reindex_from"]).where(_IS_MARKED).order_by(sessions.c.key.desc())
_NEXT_MARKED = sa.select(_NEWEST_MARKED.limit(CANDIDATES).subquery()).order_by(sa.func.random())


class Indexer:
    """Works in short transactions. Many processes may run it at once."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def run_job(self, job: Job, cancellation: Cancellation) -> None:
        """Index whatever an import has left unindexed."""
        first: int | None = 1
        while first := self.index_session(job.session_key, first or 1, time.monotonic() + 1):
            cancellation.check()

    def index_session(self, key: int, first: int, deadline: float = math.inf) -> int | None:
        """Index a session's missing turns from a number on. If the deadline comes first, return where to go on."""
        for batch in turn_batches(row._mapping for row in iter_turn_rows(self._database, key, _IS_MISSING, first)):
            analyses = analyse_turns(batch)
            with self._database.write() as connection:
                # Under the session's lock, look again: the turns may have been indexed or erased in the meantime.
                connection.execute(sa.select(sessions.c.key).filter_by(key=key).with_for_update(key_share=True))
                wanted = sa.select(turns.c.number).filter_by(session_key=key)
                numbers = connection.scalars(wanted.where(turns.c.number.in_(analyses), _IS_MISSING)).all()
                search_index.replace_entries(connection, key, {number: analyses[number] for number in numbers})
            pause()
            if time.monotonic() > deadline:
                return int(batch[-1]["number"]) + 1
        return None

    def sessions_left(self) -> int:
        """How many of the sessions that a migration has marked are still to be indexed."""
        with self._database.read() as connection:
            return connection.execute(sa.select(sa.func.count()).where(_IS_MARKED)).scalar_one()

    def rebuild(self, seconds: float) -> None:
        """Index the marked sessions, for about this long. Each keeps its mark until all of its turns are done."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with self._database.read() as connection:
                if not (marked := connection.execute(_NEXT_MARKED).first()):
                    return
            self._add_digests(marked.key, marked.reindex_from)
            go_on_from = self.index_session(marked.key, marked.reindex_from, deadline)
            progress = sa.update(sessions).filter_by(key=marked.key).where(_IS_MARKED).values(reindex_from=go_on_from)
            with self._database.write() as connection:
                if row := connection.execute(progress.returning(*sessions.c["title", "metadata"])).first():
                    search_index.index_session(connection, marked.key, row.title, row.metadata)

    def _add_digests(self, key: int, first: int) -> None:
        """Without its digests, a turn is not recognised when a client sends it again."""
        rows = iter_turn_rows(self._database, key, _HAS_STOPPED & turns.c.text_digest.is_(None), first)
        change = sa.update(turns).filter_by(session_key=key, number=sa.bindparam("turn"))
        for batch in turn_batches(row._mapping for row in rows):
            digests = [
                {"turn": it["number"], **recognition_columns(it["message"], it["reply"], load_content(it["parts"], ""))}
                for it in batch
            ]
            with self._database.write() as connection:
                connection.execute(change, digests)
