"""Session rows."""

import secrets
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from chatsvc.domain import SESSION_ID, Page, Session, digest, session_id, user_label
from chatsvc.errors import NotFound
from chatsvc.settings import Settings
from chatsvc.storage import search
from chatsvc.storage.database import Database
from chatsvc.storage.paging import PageRequest, fetch_page
from chatsvc.storage.portable import everywhere
from chatsvc.storage.schema import is_lapsed, is_running, sessions, turns
from chatsvc.text import title_from

Clock = Callable[[], datetime]

_running_turn = sa.select(turns.c.number).where(turns.c.session_key == sessions.c.key, is_running, ~is_lapsed)
SELECT_SESSIONS = sa.select(sessions, _running_turn.scalar_subquery().label("running_turn"))
_BY_ID = everywhere(SELECT_SESSIONS.where(sessions.c.id == sa.bindparam("id")))
_RAISE_COUNTER = sa.text(
    """INSERT INTO session_counters (prefix_digest, last) VALUES (:prefix, :least)
    ON CONFLICT (prefix_digest) DO UPDATE SET last = CASE
        WHEN session_counters.last + :step > excluded.last THEN session_counters.last + :step ELSE excluded.last END
    RETURNING last"""
)


def new_version() -> str:
    """Random, not counted: a database restored from a backup would count up to an old hot copy again."""
    return secrets.token_hex(8)


def no_such_session() -> NotFound:
    return NotFound("There is no such session.")


def reserve_id(connection: sa.Connection, taken_id: str) -> None:
    """Makes sure that no new session gets an ID that came from elsewhere."""
    prefix, _, count = taken_id.rpartition("_")
    connection.execute(_RAISE_COUNTER, {"prefix": digest(prefix), "least": int(count), "step": 0})


def name_after(connection: sa.Connection, session: Session, message: str) -> None:
    """Unless it has a title by now."""
    naming = sa.update(sessions).filter_by(key=session.key, title=None).values(title=title_from(message))
    if row := connection.execute(naming.returning(sessions.c.title, sessions.c.metadata)).first():
        search.index_session(connection, session.key, row.title, row.metadata)


class SessionStore:
    def __init__(self, database: Database, settings: Settings, clock: Clock) -> None:
        self._database = database
        self._timezone = settings.timezone
        self._archive_after = timedelta(days=settings.sessions.archive_after_days)
        self._clock = clock

    def create(
        self, connection: sa.Connection, user: str, profile: str, title: str | None, metadata: Mapping[str, Any]
    ) -> Session:
        now = self._clock()
        label, day = user_label(user), now.astimezone(self._timezone).date()
        prefix = session_id(label, day, 0).rpartition("_")[0]
        count = connection.execute(_RAISE_COUNTER, {"prefix": digest(prefix), "least": 1, "step": 1}).scalar_one()
        values = {
            "id": session_id(label, day, count),
            "user_id": user,
            "profile": profile,
            "title": title,
            "metadata": metadata,
            "created_at": now,
            "last_active_at": now,
            "version": new_version(),
        }
        row = connection.execute(sa.insert(sessions).returning(sessions), values).one()
        search.index_session(connection, row.key, title, metadata)
        return self.from_row(row)

    def any(self, session_id: str) -> Session:
        """Whoever owns it, and even if its user has deleted it."""
        if SESSION_ID.fullmatch(session_id) and (row := self._database.first(_BY_ID, id=session_id)):
            return self.from_row(row)
        raise no_such_session()

    def owned(self, user: str, session_id: str) -> Session:
        """Another user's session is not told apart from none."""
        session = self.any(session_id)
        if session.user != user or session.deleted_at:
            raise no_such_session()
        return session

    def of_user(self, user: str, text: str | None, request: PageRequest) -> Page[Session]:
        query = SELECT_SESSIONS.where(sessions.c.user_id == user, sessions.c.deleted_at.is_(None))
        if text:
            query = query.where(search.session_has(self._database, search.search_terms(text)))
        with self._database.read() as connection:
            return fetch_page(connection, query, [sessions.c.last_active_at, sessions.c.key], request, self.from_row)

    def update(self, session: Session, **values: Any) -> None:
        with self._database.write() as connection:
            change = sa.update(sessions).where(sessions.c.key == session.key).values(values).returning(sessions)
            if not (row := connection.execute(change).first()):
                raise no_such_session()
            if "title" in values or "metadata" in values:
                search.index_session(connection, session.key, row.title, row.metadata)

    def hide(self, session: Session) -> None:
        """Takes the session from its user, and leaves it to the admin routes."""
        with self._database.write() as connection:
            connection.execute(sa.update(sessions).filter_by(key=session.key).values(deleted_at=self._clock()))
            its_turns = sa.update(turns).filter_by(session_key=session.key)
            connection.execute(its_turns.where(is_running).values(cancel_requested=True))
            connection.execute(its_turns.where(turns.c.idempotency_key.is_not(None)).values(idempotency_key=None))

    def transfer(self, from_user: str, to_user: str) -> int:
        """Gives all of one user's sessions to another, under the IDs that they have."""
        with self._database.write() as connection:
            moved = connection.execute(
                sa.update(sessions).where(sessions.c.user_id == from_user).values(user_id=to_user)
            ).rowcount
            # The keys are dropped, as the new owner may have used the same ones.
            connection.execute(
                sa.update(turns).where(turns.c.user_id == from_user).values(user_id=to_user, idempotency_key=None)
            )
            return moved

    def is_archived(self) -> sa.ColumnElement[bool]:
        ended = sessions.c.closed_at.is_not(None) | sessions.c.deleted_at.is_not(None)
        return ended | (sessions.c.last_active_at <= self._clock() - self._archive_after)

    def from_row(self, row: Any) -> Session:
        archived = row.closed_at or row.deleted_at or row.last_active_at <= self._clock() - self._archive_after
        return Session(
            key=row.key,
            id=row.id,
            user=row.user_id,
            profile=row.profile,
            title=row.title,
            metadata=row.metadata,
            status="archived" if archived else "active",
            turn_count=row.turn_count,
            running_turn=getattr(row, "running_turn", None),
            created_at=row.created_at,
            last_active_at=row.last_active_at,
            deleted_at=row.deleted_at,
            version=row.version,
            window_start=row.window_start,
            frame_digest=row.frame_digest,
        )
