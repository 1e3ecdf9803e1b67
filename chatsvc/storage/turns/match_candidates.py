"""Finds a user's turns that look like one that a client has sent again. Its time does not grow with the archive."""

from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively
from chatsvc.domain.parts import calls_of, load_content, outputs_of
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import PastTurn, Turn
from chatsvc.storage.sessions import HAS_OPEN_TURN, SessionStore
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import sessions, turns
from chatsvc.storage.turns.reads import SELECT_TURNS
from chatsvc.storage.turns.rows import history_digest, recognition_columns, turn_from_row

MAX_CANDIDATES = 16
MAX_STAFF_MESSAGES = 500

_SESSION_COLUMNS = [*sessions.c, HAS_OPEN_TURN]
_OF_USER = SELECT_TURNS.where(turns.c.user_id == sa.bindparam("user"), sessions.c.deleted_at.is_(None))
_OF_USER = _OF_USER.add_columns(*(it.label(f"its_{it.name}") for it in _SESSION_COLUMNS)).limit(MAX_CANDIDATES)
_NEWEST = turns.c.created_at.desc()
_LATEST = _OF_USER.order_by(_NEWEST)
_BY_CALL = _OF_USER.where(turns.c.first_call_id == sa.bindparam("first_call_id")).order_by(_NEWEST)
_BY_TEXT = _OF_USER.where(turns.c.text_digest == sa.bindparam("text_digest"))
_BY_HISTORY = _BY_TEXT.where(turns.c.history_digest == sa.bindparam("history_digest")).order_by(_NEWEST)
_FROM_STAFF = (
    sa.select(turns.c.reply)
    .where(turns.c.user_id == sa.bindparam("user"), turns.c.message == "", turns.c.reply != "")
    .where(sa.text("(handed_over OR by_service)"))  # written as in its partial index
    .order_by(_NEWEST)
    .limit(MAX_STAFF_MESSAGES)
)


class MatchCandidate(NamedTuple):
    """A stored turn, with its session."""

    session: Session
    turn: Turn


class MatchCandidateStore:
    """Looks turns up by their `recognition_columns`."""

    def __init__(self, database: Database, session_store: SessionStore) -> None:
        self._database = database
        self._sessions = session_store

    def find(
        self, user: str, earlier: Sequence[PastTurn], sent: PastTurn, *, or_latest: bool
    ) -> Iterator[list[MatchCandidate]]:
        """Yield the candidates of a turn by ever weaker signs: its first call, its text after the same `earlier`
        turns, and its text alone. With `or_latest`, the user's latest turns come last, as its text may differ.
        """
        values = recognition_columns(sent.message, sent.reply, sent.content)
        values |= {"user": user, "history_digest": history_digest(earlier)}
        for query in (*[_BY_CALL] * bool(values["first_call_id"]), _BY_HISTORY, _BY_TEXT, *[_LATEST] * or_latest):
            yield self._read(query, values)

    def not_on_record(self, user: str, profile: str | None, sent: Sequence[PastTurn]) -> set[str]:
        """The messages of those turns that the user does not have, word for word, under this profile or under any."""
        digests = {
            recognition_columns(it.message, it.reply, it.content)["text_digest"]: it for it in cooperatively(sent)
        }
        query = sa.select(turns.c.text_digest).filter_by(user_id=user).distinct()
        query = query.filter_by(profile=profile) if profile else query
        with self._database.read() as connection:
            known = set(connection.scalars(query.where(turns.c.text_digest.in_(digests))))
        return {turn.message for text_digest, turn in digests.items() if text_digest not in known}

    def recorded_outputs(self, user: str, sent: Sequence[PastTurn]) -> set[tuple[str, str]]:
        """Each call's ID with its output, from the user's turns that begin with the same call as one of these."""
        if not (first_calls := {calls[0].id for it in sent if (calls := calls_of(it.content))}):
            return set()
        query = sa.select(turns.c.parts).filter_by(user_id=user).where(turns.c.first_call_id.in_(first_calls))
        with self._database.read() as connection:
            stored = connection.scalars(query).all()
        return {it for parts in cooperatively(stored) for it in outputs_of(load_content(parts, "")).items()}

    def staff_messages(self, user: str) -> list[str]:
        """The texts that the user has lately been sent unasked: by staff, or in a turn that the service began."""
        with self._database.read() as connection:
            return list(connection.scalars(_FROM_STAFF, {"user": user}))

    def latest(self, user: str) -> list[MatchCandidate]:
        """The user's newest turns, in whichever session."""
        return self._read(_LATEST, {"user": user})

    def _read(self, query: sa.Select[*tuple[Any, ...]], values: Mapping[str, object]) -> list[MatchCandidate]:
        with self._database.read() as connection:
            rows = connection.execute(query, values).all()
        return [MatchCandidate(self._sessions.from_row(_session_row(row)), turn_from_row(row)) for row in rows]


def _session_row(row: sa.Row[*tuple[Any, ...]]) -> SimpleNamespace:
    return SimpleNamespace(**{column.name: getattr(row, f"its_{column.name}") for column in _SESSION_COLUMNS})
