"""The store for sessions."""

import secrets
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import NotFound
from chatsvc.domain.paging import Page, PageRequest
from chatsvc.domain.parts import load_content, subject_of
from chatsvc.domain.sessions import SESSION_ID, Session, SessionDraft, session_id_prefix
from chatsvc.domain.text import digest, title_from
from chatsvc.settings import Settings
from chatsvc.storage.search import index as search_index
from chatsvc.storage.search.matching import TextSearch
from chatsvc.storage.sql.database import Conflict, Database
from chatsvc.storage.sql.paging import fetch_page
from chatsvc.storage.sql.schema import (
    deliveries,
    files,
    holds_idempotency_key,
    is_open,
    is_queued,
    is_running,
    is_usable,
    lease_has_expired,
    memories,
    recent_requests,
    sessions,
    turns,
)
from chatsvc.storage.sql.statements import Statement

FEW_SESSIONS = 50
NO_CASE = dict.fromkeys(("follow_up", "waiting_since", "answer_by"))

_running_turn = sa.select(turns.c.number).where(turns.c.session_key == sessions.c.key, is_running, ~lease_has_expired)
HAS_OPEN_TURN = (
    sa.exists().where(turns.c.session_key == sessions.c.key, is_open).correlate_except(turns).label("has_open_turn")
)
SELECT_SESSIONS = sa.select(sessions, _running_turn.scalar_subquery().label("running_turn"), HAS_OPEN_TURN)
# Every transition of a turn takes this lock first.
LOCK_SESSION = Statement(
    """SELECT version, closed_at IS NULL AS open, deleted_at IS NOT NULL AS deleted, queued_turns, handler
    FROM sessions WHERE key = :session {lock_rows}"""
)
_BY_ID = Statement.of(SELECT_SESSIONS.where(sessions.c.id == sa.bindparam("id")))
_RAISE_COUNTER = sa.text(
    """INSERT INTO session_counters (prefix_digest, last) VALUES (:prefix, :minimum)
    ON CONFLICT (prefix_digest) DO UPDATE SET last = CASE
        WHEN session_counters.last + :step > excluded.last THEN session_counters.last + :step ELSE excluded.last END
    RETURNING last"""
)


def new_cache_token() -> str:
    """A new value for `Session.cache_token`, which is the column `version`.

    It is random, because a counter in a database that was restored from a backup would reach the token of an old hot
    copy again.
    """
    return secrets.token_hex(8)


def no_such_session() -> NotFound:
    """The error for a session that does not exist or is not the caller's."""
    return NotFound("There is no such session.")


def next_change(connection: sa.Connection, session_key: int) -> int:
    """Lock a session, and count a change that its listeners are to hear of. Changed turns get the number returned."""
    count = sa.update(sessions).filter_by(key=session_key).values(changes=sessions.c.changes + 1)
    return connection.scalar(count.returning(sessions.c.changes)) or 0


def reserve_id(connection: sa.Connection, taken_id: str) -> None:
    """Raise the counter behind session IDs, so that no new session gets the ID of one that is being restored."""
    prefix, _, count = taken_id.rpartition("_")
    connection.execute(_RAISE_COUNTER, {"prefix": digest(prefix), "minimum": int(count), "step": 0})


def set_default_title(connection: sa.Connection, session_key: int, message: str) -> None:
    """Make a title from `message`, unless that is empty or the session has one already."""
    if not message.strip():
        return
    update = sa.update(sessions).filter_by(key=session_key, title=None).values(title=title_from(message))
    if row := connection.execute(update.returning(sessions.c.title, sessions.c.metadata)).first():
        search_index.index_session(connection, session_key, row.title, row.metadata)


def update_default_title(connection: sa.Connection, session_key: int, *, replaced: int, by: int) -> None:
    """If the title was made from a first turn that another version has replaced, make it from that version."""
    of_session = sa.select(*turns.c["message", "parts", "reply"]).where(turns.c.session_key == session_key)
    if connection.scalar(of_session.where(is_usable, turns.c.number < by).limit(1)) is not None:
        return
    rows = (connection.execute(of_session.where(turns.c.number == it)).one() for it in (replaced, by))
    old, new = (subject_of(it.message, load_content(it.parts, it.reply)) for it in rows)
    is_automatic = (sessions.c.title == title_from(old)) | sessions.c.title_by_model
    cleared = (
        sa.update(sessions).filter_by(key=session_key).where(is_automatic).values(title=None, title_by_model=False)
    )
    if new.strip() and new != old and connection.execute(cleared).rowcount:
        set_default_title(connection, session_key, new)


def require_locked(connection: sa.Connection, session: Session) -> Any:
    """Lock a session's row and return it. Raises NotFound if the session has been deleted or has changed hands."""
    alive = sa.select(sessions).filter_by(key=session.key, user_id=session.user, deleted_at=None)
    if not (row := connection.execute(alive.with_for_update(key_share=True)).first()):
        raise no_such_session()
    return row


def _free_keys_of_both(connection: sa.Connection, from_user: str, to_user: str) -> None:
    """A request can still be repeated by its new owner, unless they have used its key or sent its like themselves."""
    own_keys = sa.select(turns.c.idempotency_key).filter_by(user_id=to_user).where(holds_idempotency_key)
    its_turns = sa.update(turns).filter_by(user_id=from_user)
    connection.execute(
        its_turns.where(turns.c.idempotency_key.in_(own_keys.correlate(None))).values(idempotency_key=None)
    )
    own_digests = sa.select(recent_requests.c.digest).filter_by(user_id=to_user).correlate(None)
    its_requests = sa.delete(recent_requests).filter_by(user_id=from_user)
    connection.execute(its_requests.where(recent_requests.c.digest.in_(own_digests)))


class SessionStore:
    """Creates, reads and changes sessions."""

    def __init__(self, database: Database, settings: Settings, clock: Clock) -> None:
        self._database = database
        self._timezone = settings.timezone
        self._profile_name, self.profile_names = settings.profile_name, settings.profile_names
        self._archive_after = timedelta(days=settings.sessions.archive_after_days)
        self._clock = clock

    def create(self, connection: sa.Connection, draft: SessionDraft) -> Session:
        """Insert a session under its user's next ID for today, within the caller's transaction.

        Raises Conflict if another of the user's sessions has its `client_id`.
        """
        now = self._clock()
        prefix = session_id_prefix(draft.user, now.astimezone(self._timezone).date())
        count = connection.execute(_RAISE_COUNTER, {"prefix": digest(prefix), "minimum": 1, "step": 1}).scalar_one()
        values = {
            "id": f"{prefix}_{count:03}",
            "user_id": draft.user,
            "profile": draft.profile,
            "title": draft.title,
            "metadata": draft.metadata,
            "backend_metadata": draft.backend_metadata or None,
            "title_by_model": draft.title_by_model,
            "origin": draft.origin,
            "client_id": draft.client_id,
            "language": draft.language,
            "created_at": draft.created_at or now,
            "last_active_at": draft.last_active_at or now,
            "version": new_cache_token(),
        }
        try:
            row = connection.execute(sa.insert(sessions).returning(sessions), values).one()
        except sa.exc.IntegrityError:
            raise Conflict from None
        search_index.index_session(connection, row.key, draft.title, draft.metadata)
        return self.from_row(row)

    def get(self, session_id: str) -> Session:
        """The session with this ID, whoever owns it and even if its user has deleted it. Raises NotFound."""
        if SESSION_ID.fullmatch(session_id) and (rows := self._database.fetch(_BY_ID.bind(id=session_id))):
            return self.from_row(rows[0])
        raise no_such_session()

    def get_undeleted(self, session_id: str) -> Session:
        """The session with this ID, whoever owns it, unless its user has deleted it."""
        if (session := self.get(session_id)).deleted_at:
            raise no_such_session()
        return session

    def get_owned(self, user: str, session_id: str) -> Session:
        """One of the user's own sessions. Another user's raises the same NotFound as one that does not exist."""
        if (session := self.get_undeleted(session_id)).user != user:
            raise no_such_session()
        return session

    def find_by_client_id(self, user: str, client_id: str) -> Session | None:
        """The user's session that a client has given this name, if there is one."""
        query = SELECT_SESSIONS.where(sessions.c.user_id == user, sessions.c.client_id == client_id)
        with self._database.read() as connection:
            row = connection.execute(query.where(sessions.c.deleted_at.is_(None))).first()
        return self.from_row(row) if row else None

    def list_for_user(self, user: str, text: str | None, profile: str | None, request: PageRequest) -> Page[Session]:
        """A page of the user's sessions by last activity; with `text` or `profile`, only those that match.

        Those that have the words of `text` exactly come first.
        """
        query = SELECT_SESSIONS.where(sessions.c.user_id == user, sessions.c.deleted_at.is_(None))
        if profile:
            query = query.where(sessions.c.profile.in_(self.profile_names(profile)))
        with self._database.snapshot() if text else self._database.read() as connection:
            ranks = self._ranks(connection, user, text) if text else ()
            order = [sessions.c.last_active_at, sessions.c.key]
            return fetch_page(connection, query, order, request, self.from_row, ranks)

    def _ranks(self, connection: sa.Connection, user: str, text: str) -> Sequence[sa.ColumnElement[bool]]:
        search = TextSearch(connection.dialect.name, text)
        if self._database.is_postgresql:
            return search.ranks(search.in_own_entries)
        # FTS5 looks each term up afresh for each session. For prefixes or many sessions, one search is faster.
        beyond_few = sa.select(sessions.c.key).filter_by(user_id=user).offset(FEW_SESSIONS).limit(1)
        exact = search.in_current_turns if connection.scalar(beyond_few) else search.in_own_entries
        return [exact(search.exact), search.in_current_turns(search.loose) & ~exact(search.exact)]

    def update(self, session: Session, **values: Any) -> None:
        """Set columns of a session, and keep its search entry in step."""
        with self._database.write() as connection:
            change = sa.update(sessions).filter_by(key=session.key).values(changes=sessions.c.changes + 1, **values)
            change = change.values(title_by_model=False) if "title" in values else change
            if not (row := connection.execute(change.returning(sessions)).first()):
                raise no_such_session()
            if "title" in values or "metadata" in values:
                search_index.index_session(connection, session.key, row.title, row.metadata)

    def set_model_title(self, session: Session, title: str) -> None:
        """Store a model's title, unless the title or one of the ended turns has changed since `session` was read."""
        change = sa.update(sessions).filter_by(key=session.key, title=session.title, rewrites=session.rewrites)
        change = change.values(title=title, title_by_model=True, changes=sessions.c.changes + 1)
        with self._database.write() as connection:
            if row := connection.execute(change.returning(sessions.c.metadata)).first():
                search_index.index_session(connection, session.key, title, row.metadata)

    def soft_delete(self, connection: sa.Connection, session: Session) -> None:
        """Hide a session from its user, and flag its running turn as cancelled. Admins can still read it."""
        hide = sa.update(sessions).filter_by(key=session.key)
        connection.execute(hide.values(deleted_at=self._clock(), client_id=None, handler="bot", **NO_CASE))
        connection.execute(sa.delete(deliveries).filter_by(session_key=session.key))
        its_turns = sa.update(turns).filter_by(session_key=session.key)
        connection.execute(its_turns.where(is_running).values(cancel_requested=True))
        connection.execute(its_turns.where(turns.c.idempotency_key.is_not(None)).values(idempotency_key=None))

    def with_stalled_queues(self, limit: int) -> list[Session]:
        """Sessions that have a queued turn, and no running one whose worker would start it."""
        queued = sa.select(turns.c.session_key).where(is_queued)
        query = sa.select(sessions).where(sessions.c.key.in_(queued), sessions.c.deleted_at.is_(None))
        with self._database.read() as connection:
            return list(map(self.from_row, connection.execute(query.where(~_running_turn.exists()).limit(limit))))

    def transfer(self, from_user: str, to_user: str) -> int:
        """Give a user's sessions, files and memories to another, under the same IDs, and count the sessions."""
        with self._database.write() as connection:
            theirs, own = sa.update(sessions).filter_by(user_id=from_user), sessions.alias("own")
            is_taken = sa.exists().where(own.c.user_id == to_user, own.c.client_id == sessions.c.client_id)
            connection.execute(theirs.where(is_taken).values(client_id=None))
            moved = connection.execute(theirs.values(user_id=to_user, changes=sessions.c.changes + 1)).rowcount
            _free_keys_of_both(connection, from_user, to_user)
            for table in (turns, recent_requests, files, memories):
                connection.execute(sa.update(table).filter_by(user_id=from_user).values(user_id=to_user))
            return moved

    def is_archived(self) -> sa.ColumnElement[bool]:
        """A condition on `sessions`: it is closed, deleted, or has been idle for long enough."""
        ended = sessions.c.closed_at.is_not(None) | sessions.c.deleted_at.is_not(None)
        return ended | (sessions.c.last_active_at <= self._clock() - self._archive_after)

    def from_row(self, row: Any) -> Session:
        """Build a Session from a row of `SELECT_SESSIONS` or of the bare table."""
        archived = row.closed_at or row.deleted_at or row.last_active_at <= self._clock() - self._archive_after
        return Session(
            key=row.key,
            id=row.id,
            user=row.user_id,
            profile=self._profile_name(row.profile),
            title=row.title,
            metadata=row.metadata,
            status="archived" if archived else "active",
            turn_count=row.turn_count,
            running_turn=getattr(row, "running_turn", None),
            queued_turns=row.queued_turns,
            has_documents=row.has_documents,
            created_at=row.created_at,
            last_active_at=row.last_active_at,
            deleted_at=row.deleted_at,
            cache_token=row.version,
            window_start=row.window_start,
            format_digest=row.frame_digest,
            is_hidden=row.erasing,
            origin=row.origin,
            rewrites=row.rewrites,
            changes=row.changes,
            handler=row.handler,
            assignee=row.assignee,
            handover_reason=row.handover_reason,
            handed_over_at=row.handed_over_at,
            backend_metadata=row.backend_metadata or {},
            title_by_model=row.title_by_model,
            has_open_turn=bool(getattr(row, "has_open_turn", False)),
            follow_up=row.follow_up,
            waiting_since=row.waiting_since,
            contact=row.contact,
            language=row.language,
        )
