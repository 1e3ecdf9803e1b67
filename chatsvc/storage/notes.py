"""The store for staff's notes on sessions. No prompt, search or route for users reads it."""

import sqlalchemy as sa

from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.sessions import Note, Session
from chatsvc.storage.sessions import next_change, require_locked
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import notes

MAX_NOTES = 500


class NoteStore:
    """Notes go when their session does."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock

    def of_session(self, session: Session) -> list[Note]:
        """Oldest first."""
        with self._database.read() as connection:
            return _read(connection, session)

    def add(self, session: Session, author: str, text: str) -> Note:
        """Add a note, unless it repeats the last one, as a request that is retried does."""
        with self._database.write() as connection:
            require_locked(connection, session)
            if (earlier := _read(connection, session)) and (earlier[-1].author, earlier[-1].text) == (author, text):
                return earlier[-1]
            if len(earlier) >= MAX_NOTES:
                raise InvalidRequest(f"This session has {MAX_NOTES} notes, which is the limit.")
            note = Note(earlier[-1].number + 1 if earlier else 1, author, text, self._clock())
            connection.execute(sa.insert(notes).values(session_key=session.key, **vars(note)))
            next_change(connection, session.key)
            return note


def _read(connection: sa.Connection, session: Session) -> list[Note]:
    query = sa.select(*notes.c["number", "author", "text", "created_at"]).filter_by(session_key=session.key)
    return [Note(*row) for row in connection.execute(query.order_by(notes.c.number))]
