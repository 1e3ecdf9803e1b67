"""The store for the vectors of turns' passages. Each model's are kept apart, under its name."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import sqlalchemy as sa

from chatsvc.domain.sessions import Session
from chatsvc.settings import Settings
from chatsvc.storage.jobs import JobStore
from chatsvc.storage.recall import TurnId
from chatsvc.storage.sql.database import Conflict, Database
from chatsvc.storage.sql.schema import is_quotable, passages, sessions, turns, vectors
from chatsvc.storage.sql.statements import Statement, given_rows

EMBEDDING_JOB = "embedding"

_READ = Statement(
    """SELECT session_key, number, data FROM {given} CROSS JOIN vectors
    WHERE session_key = given.session AND number = given.turn AND model = :model""",
    {"session": "bigint", "turn": "int"},
)
# The turn may have changed while the model worked, and then its vectors must not be stored.
_ADD = Statement(
    """INSERT INTO vectors (session_key, number, model, data) SELECT session_key, number, :model, :vectors FROM passages
    WHERE session_key = :session AND number = :number AND data = :passages ON CONFLICT DO NOTHING"""
)


class Unembedded(NamedTuple):
    """A turn that has no vectors yet. `passages` is None until it has been indexed."""

    session_key: int
    number: int
    passages: bytes | None


class VectorStore:
    """Finds the turns that lack vectors, and stores and reads them."""

    def __init__(self, database: Database, jobs: JobStore, settings: Settings) -> None:
        self._database = database
        self._jobs = jobs
        self._profiles = {name for name, it in settings.profiles.items() if it.recall and it.embedding_model}

    def request(self, connection: sa.Connection, session: Session) -> None:
        """Within the transaction that adds turns to a session, ask for their vectors if its profile uses any."""
        if session.profile in self._profiles:
            self._jobs.enqueue(session, EMBEDDING_JOB).execute(connection)

    def missing(self, session: Session, model: str, limit: int, *, of_all_sessions: bool) -> list[Unembedded]:
        """The newest quotable turns with no vectors, in this session or in all of its user's."""
        its_own = [
            (it.c.session_key == turns.c.session_key) & (it.c.number == turns.c.number) for it in (passages, vectors)
        ]
        query = sa.select(
            turns.c.session_key, turns.c.number, sa.select(passages.c.data).where(its_own[0]).scalar_subquery()
        )
        query = query.join_from(turns, sessions).where(
            sessions.c.user_id == session.user if of_all_sessions else sessions.c.key == session.key,
            sessions.c.deleted_at.is_(None),
            is_quotable,
            ~sa.exists().where(its_own[1], vectors.c.model == model),
        )
        with self._database.snapshot() as connection:
            newest = query.order_by(turns.c.session_key.desc(), turns.c.number.desc()).limit(limit)
            return list(map(Unembedded._make, connection.execute(newest)))

    def add(self, model: str, embedded: Iterable[tuple[Unembedded, bytes]]) -> None:
        """Store the vectors of turns. If one of them is being erased, none is stored, and the rest stay missing."""
        statements = [
            _ADD.bind(session=turn.session_key, number=turn.number, passages=turn.passages, model=model, vectors=data)
            for turn, data in embedded
        ]
        with suppress(Conflict):
            self._database.execute_batch(statements)

    def read(self, model: str, wanted: Collection[TurnId]) -> dict[TurnId, bytes]:
        """The vectors of those of these turns that have any."""
        given = given_rows({"session": key, "turn": number} for key, number in wanted)
        with self._database.read() as connection:
            return {
                (key, number): data for key, number, data in _READ.bind(rows=given, model=model).execute(connection)
            }
