"""What recall reads: the passages of turns, to build its index, and then the text of the few turns that it quotes."""

from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively
from chatsvc.domain.lifecycle import HAS_QUOTABLE_REPLY, IS_QUOTABLE
from chatsvc.domain.parts import for_prompts, load_content
from chatsvc.prompts.inputs import HistoryTurn
from chatsvc.storage.search.index import analyse_turn
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import UtcDateTime, is_quotable, sessions, turns
from chatsvc.storage.sql.statements import Statement, given_rows

MAX_SESSIONS = 5000
# Only this much of a message is read to judge its passages. The rest ranks with code.
JUDGED_CHARS = 4000

_SESSIONS = Statement.of(
    sa.select(*sessions.c["key", "version", "turn_count", "rewrites", "profile"])
    .filter_by(user_id=sa.bindparam("user"), deleted_at=None)
    .order_by(sessions.c.last_active_at.desc(), sessions.c.key.desc())
    .limit(MAX_SESSIONS)
)
# CROSS JOIN makes SQLite start from the given rows.
_PASSAGES = Statement(
    f"""SELECT turns.session_key, turns.number, revision, created_at,
        substr(message, 1, {JUDGED_CHARS}) AS said, (
        SELECT data FROM passages WHERE passages.session_key = turns.session_key AND passages.number = turns.number)
    FROM {{given}} CROSS JOIN turns
    WHERE turns.session_key = given.session AND turns.number BETWEEN given.low AND given.high AND {IS_QUOTABLE}""",
    {"session": "bigint", "low": "int", "high": "int"},
).returning(created_at=UtcDateTime)
# This decides what may be quoted. An index in a worker may be out of date, and only ever suggests.
_QUOTABLE = Statement(
    f"""SELECT session_key, number, sessions.id, revision,
        CASE WHEN given.chars = 0 THEN message ELSE substr(message, 1, given.chars) END AS message,
        CASE WHEN given.chars = 0 AND {HAS_QUOTABLE_REPLY} THEN reply ELSE '' END AS reply,
        CASE WHEN given.chars = 0 AND {HAS_QUOTABLE_REPLY} THEN parts END AS parts
    FROM {{given}} CROSS JOIN turns CROSS JOIN sessions
    WHERE session_key = given.session AND number = given.turn AND {IS_QUOTABLE}
        AND sessions.key = session_key AND sessions.user_id = :user AND sessions.deleted_at IS NULL""",
    {"session": "bigint", "turn": "int", "chars": "int"},
)

TurnId = tuple[int, int]  # a session's key and a turn's number


class SessionState(NamedTuple):
    """What shows whether a session has changed since it was indexed; see `Session`."""

    key: int
    version: str
    turn_count: int
    rewrites: int


class TurnRange(NamedTuple):
    """Some of a session's turns, by their first and last number."""

    session: int
    low: int
    high: int


class PackedTurn(NamedTuple):
    """A usable turn's passages, as `pack_turn` wrote them."""

    session_key: int
    number: int
    revision: int
    created_at: datetime
    said: str  # the start of its message, or else of what staff wrote
    passages: bytes
    is_by_staff: bool = False


class QuotableTurn(NamedTuple):
    """A turn's text."""

    session_id: str
    revision: int
    turn: HistoryTurn


class RecallStore:
    """Reads only turns that are part of their conversation."""

    def __init__(self, database: Database, profile_name: Callable[[str], str]) -> None:
        self._database, self._profile_name = database, profile_name

    def sessions_of(self, user: str, profiles: Collection[str] | None = None) -> list[SessionState]:
        """The user's sessions that are not deleted, from the last used. With `profiles`, only those of them."""
        rows = self._database.fetch(_SESSIONS.bind(user=user))
        return [SessionState(*row[:-1]) for row in rows if profiles is None or self._profile_name(row[-1]) in profiles]

    def profiles_of(self, user: str) -> dict[str, str]:
        """The profile of each of the user's sessions that are not deleted, by its ID."""
        query = sa.select(*sessions.c["id", "profile"]).filter_by(user_id=user, deleted_at=None)
        with self._database.read() as connection:
            return {row.id: self._profile_name(row.profile) for row in connection.execute(query)}

    def revisions(self, session_key: int) -> dict[int, int]:
        """The revision of each of a session's turns, by its number."""
        query = sa.select(turns.c.number, turns.c.revision).filter_by(session_key=session_key).where(is_quotable)
        with self._database.read() as connection:
            return {row[0]: row[1] for row in cooperatively(connection.execute(query))}

    def passages(self, user: str, ranges: Iterable[TurnRange]) -> list[PackedTurn]:
        """The passages of the turns in these ranges, in no order. A turn that is not indexed yet is analysed now."""
        rows = self._database.fetch(_PASSAGES.bind(rows=given_rows(it._asdict() for it in ranges)))
        found = [PackedTurn(*row) for row in rows if row.said and row[-1] is not None]
        # A turn with no message may be by staff.
        others = {(row.session_key, row.number): row for row in rows if not row.said or row[-1] is None}
        for turn_id, (_, revision, turn) in cooperatively(self.quotable(user, others).items()):
            row, said = others[turn_id], turn.reply if turn.is_by_staff else turn.message
            packed = row[-1] if row[-1] and row.revision == revision else None
            packed = packed or analyse_turn(turn.message, turn.reply, turn.content).passages
            found.append(PackedTurn(*turn_id, revision, row.created_at, said[:JUDGED_CHARS], packed, turn.is_by_staff))
        return found

    def quotable(
        self, user: str, wanted: Collection[TurnId], message_chars: Mapping[TurnId, int] = {}
    ) -> dict[TurnId, QuotableTurn]:
        """Those of these turns that are the user's own, and are not deleted, edited away or forgotten.

        Of those in `message_chars`, only so much of the message is read, and nothing else.
        """
        if not wanted:
            return {}
        given = given_rows({"session": it[0], "turn": it[1], "chars": message_chars.get(it, 0)} for it in wanted)
        rows = self._database.fetch(_QUOTABLE.bind(rows=given, user=user))
        return {
            (key, number): QuotableTurn(session_id, revision, history_turn(number, message, reply, parts))
            for key, number, session_id, revision, message, reply, parts in rows
        }


def history_turn(number: int, message: str, reply: str, parts: str | None) -> HistoryTurn:
    """A turn to quote from, given these columns of its row."""
    return HistoryTurn(number, message, reply, False, 0, for_prompts(load_content(parts, reply)) if parts else ())
