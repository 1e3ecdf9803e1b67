"""Finds sessions and turns over all users."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, Literal, get_args
from zoneinfo import ZoneInfo

import sqlalchemy as sa
from pydantic import AfterValidator

from chatsvc.domain.lifecycle import TurnStatus
from chatsvc.domain.paging import Page, PageRequest
from chatsvc.domain.sessions import Handler, Match, Session
from chatsvc.domain.text import excerpt
from chatsvc.domain.turns import FinishReason, Rating, Turn
from chatsvc.domain.validation import DateOrTime, FilterModel, Name, Query, Text
from chatsvc.storage.search.matching import TextSearch, has_any_word, has_metadata
from chatsvc.storage.sessions import SELECT_SESSIONS, SessionStore
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.paging import fetch_page
from chatsvc.storage.sql.schema import DatabaseClock, files, ledger, memories, sessions, turns
from chatsvc.storage.turns.reads import SELECT_TURNS, TurnStore

Conditions = list[sa.ColumnElement[bool]]
_CALLS_TOOL = {
    "postgresql": """CAST(parts AS jsonb) @> jsonb_build_array(
        jsonb_build_object('type', 'tool_call', 'name', CAST(:tool AS text)))""",
    "sqlite": """EXISTS (SELECT 1 FROM json_each(parts)
        WHERE json_extract(value, '$.type') = 'tool_call' AND json_extract(value, '$.name') = :tool)""",
}


def _require_pair(text: str) -> str:
    if "=" not in text:
        raise ValueError("should be a name and a value, as in shop=north")
    return text


class Filters(FilterModel):
    """What admins can select by. The routes and the commands both take their options from this class."""

    q: Query | None = None
    """Words that one turn must all hold. If only a session's title does, all of its turns are selected."""
    user: Name | None = None
    """The owner's whole `sub`."""
    profile: Name | None = None
    """A profile's name."""
    status: Literal["active", "archived", "deleted", TurnStatus] | None = None
    """A session's status or a turn's. Either kind applies to either list."""
    rating: Rating | None = None
    """A turn's rating, or a session with such a turn."""
    since: DateOrTime | None = None
    """Created at or after this. A bare date is read in `timezone`."""
    until: DateOrTime | None = None
    """Created before this."""
    active_since: DateOrTime | None = None
    """A turn that was created at or after this, or a session with such a turn."""
    active_until: DateOrTime | None = None
    """A turn that was created before this, or a session with such a turn."""
    comment: Query | None = None
    """A turn whose feedback's comment has this text in it, or a session with such a turn."""
    session_id: Name | None = None
    """A session's whole ID."""
    metadata: Annotated[Text, AfterValidator(_require_pair)] | None = None
    """NAME=VALUE, for a top-level entry of a session's metadata."""
    handler: Handler | None = None
    """Who answers in the session: `bot` or `human`."""
    assignee: Name | None = None
    """The member of staff who has the session."""
    assigned: bool | None = None
    """Whether a member of staff has it. With `handler` set to `human`, false gives the sessions that wait for one."""
    awaits_staff: bool | None = None
    """A turn with an open request for an approval by staff, or a session with such a turn."""
    needs_follow_up: bool | None = None
    """Whether the user has asked for a person, and staff have not closed the case."""

    model: Name | None = None
    """A turn that the model of this name answered, or a session with such a turn, as for the next five."""
    profile_version: Name | None = None
    """A turn's `profile_version`."""
    tool: Name | None = None
    """A tool that a turn called."""
    error: Name | None = None
    """The code of a turn's error, such as `model_timeout`."""
    finish_reason: FinishReason | None = None
    """Why a turn's reply ended: `stop`, `length` or `content_filter`."""
    handed_over: bool | None = None
    """Whether a person had the session at a turn, or was given it by that turn."""

    @property
    def given(self) -> set[str]:
        """The names of the filters that are set."""
        return {name for name in Filters.model_fields if getattr(self, name) is not None}


class ArchiveQueries:
    """Turns filters into SQL, and runs it."""

    def __init__(
        self, database: Database, session_store: SessionStore, turn_store: TurnStore, timezone: ZoneInfo
    ) -> None:
        self._database = database
        self._sessions = session_store
        self._turns = turn_store
        self.timezone = timezone

    def sessions(self, filters: Filters, request: PageRequest) -> Page[Session]:
        """A page of the sessions that `filters` select, by creation time. Exact matches of a search come first."""
        query = SELECT_SESSIONS.where(*self.owner_and_date_conditions(sessions, filters), *self._session_state(filters))
        state = self._turn_state(filters)

        def has_turn(*others: sa.ColumnElement[bool]) -> sa.ColumnElement[bool]:
            return sessions.c.key.in_(sa.select(turns.c.session_key).where(*state, *others))

        with self._database.snapshot() as connection:
            search, ranks = filters.q and self._search(filters.q), Conditions()
            if search:
                # One turn must meet all the filters on turns, so that these are the sessions of what `turns` gives.
                ranks = search.ranks(
                    (lambda form: has_turn(search.selects_turn(form))) if state else search.in_any_entry
                )
            elif state:
                query = query.where(has_turn())
            order = [sessions.c.created_at, sessions.c.key]
            page = fetch_page(connection, query, order, request, self._sessions.from_row, ranks)
        return self.with_matches(page, filters.q)

    def with_matches(self, page: Page[Session], text: str | None) -> Page[Session]:
        """The sessions that a search has found, each with the first turn that has its words."""
        if not (text and page.items):
            return page
        first = sa.select(sessions.c.key, self._search(text).first_turn())
        with self._database.snapshot() as connection:
            places = connection.execute(first.where(sessions.c.key.in_([it.key for it in page.items]))).all()
            said = sa.select(*turns.c["session_key", "number", "message", "reply"])
            wanted = sa.tuple_(turns.c.session_key, turns.c.number).in_([tuple(it) for it in places if it[1]])
            found = {
                key: Match(number, excerpt(texts, text))
                for key, number, *texts in connection.execute(said.where(wanted))
            }
        return replace(page, items=[replace(it, match=found.get(it.key)) for it in page.items])

    def holdings(self, user: str) -> dict[str, int]:
        """How many rows of each kind name this user."""
        tables = {"sessions": sessions, "turns": turns, "files": files, "memories": memories, "usage_entries": ledger}
        counts = (sa.select(sa.func.count()).where(it.c.user_id == user).scalar_subquery() for it in tables.values())
        with self._database.snapshot() as connection:
            return dict(zip(tables, connection.execute(sa.select(*counts)).one(), strict=True))

    def turns(self, filters: Filters, request: PageRequest) -> Page[Turn]:
        """A page of the turns that `filters` select, by creation time. Exact matches of a search come first."""
        query = SELECT_TURNS.where(*self.turn_conditions(filters.model_copy(update={"q": None})))
        search = filters.q and self._search(filters.q)
        order = [turns.c.created_at, turns.c.session_key, turns.c.number]
        return self._turns.page(query, order, request, search.turn_ranks() if search else ())

    def turns_with_any(self, user: str, words: Iterable[str], request: PageRequest) -> Page[Turn]:
        """A page of the user's turns that have one of these words."""
        query = SELECT_TURNS.where(turns.c.user_id == user, has_any_word(self._database.engine.name, words))
        return self._turns.page(query, [turns.c.created_at, turns.c.session_key, turns.c.number], request, ())

    def longest_waiting(self, limit: int, filters: Filters) -> list[Session]:
        """The sessions that were handed over first, among those that `filters` select. Waiting users come first."""
        state, since = self._session_state(filters), sessions.c.waiting_since
        query = SELECT_SESSIONS.where(*state, sessions.c.deleted_at.is_(None))
        query = query.order_by(since.is_(None), since, sessions.c.handed_over_at)
        with self._database.read() as connection:
            return [self._sessions.from_row(row) for row in connection.execute(query.limit(limit))]

    def awaiting_staff(self, limit: int) -> list[tuple[Session, datetime]]:
        """The sessions whose turns have awaited an approval by staff for longest, each with when that turn began."""
        state = self._turn_state(Filters(awaits_staff=True))
        waiting = sa.select(turns.c.session_key, turns.c.created_at.label("since")).where(*state).subquery()
        query = SELECT_SESSIONS.add_columns(waiting.c.since).join(waiting, waiting.c.session_key == sessions.c.key)
        query = query.where(sessions.c.deleted_at.is_(None))
        with self._database.read() as connection:
            rows = connection.execute(query.order_by(waiting.c.since).limit(limit))
            return [(self._sessions.from_row(row), row.since) for row in rows]

    def idle_sessions(self, since: datetime, request: PageRequest) -> Page[Session]:
        """A page of the sessions that have not been used after `since`."""
        with self._database.snapshot() as connection:
            query, order = (
                SELECT_SESSIONS.where(sessions.c.last_active_at <= since, sessions.c.staged_until.is_(None)),
                sessions.c["last_active_at", "key"],
            )
            return fetch_page(connection, query, list(order), request, self._sessions.from_row)

    def partly_erased_sessions(self, limit: int) -> list[Session]:
        """Sessions whose erasure was started and not completed, or whose writing was abandoned."""
        erasing = sa.literal_column("erasing", sa.Boolean)  # written as in its partial index
        return self._first_sessions(erasing & (sa.func.coalesce(sessions.c.staged_until, 0) < DatabaseClock()), limit)

    def sessions_of(self, user: str, limit: int) -> list[Session]:
        """Some of a user's sessions, including deleted and partly erased ones."""
        return self._first_sessions(sessions.c.user_id == user, limit)

    def turn_conditions(self, filters: Filters) -> Conditions:
        """All of `filters`, as conditions for a query that joins turns to their sessions."""
        conditions = [
            *self.owner_and_date_conditions(turns, filters),
            *self._session_state(filters),
            *self._turn_state(filters),
        ]
        if filters.q:
            search = self._search(filters.q)
            conditions.append(search.selects_turn(search.loose))
        return conditions

    def owner_and_date_conditions(self, table: sa.Table, filters: Filters, dated: sa.Table | None = None) -> Conditions:
        """The filters on user, profile and date, as conditions on `table`. With `dated`, that table's date is used."""
        created_at, conditions = (table if dated is None else dated).c.created_at, []
        if filters.user:
            conditions.append(table.c.user_id == filters.user)
        if filters.profile:
            names = self._sessions.profile_names(filters.profile) if table is sessions else [filters.profile]
            conditions.append(table.c.profile.in_(names))
        if filters.since:
            conditions.append(created_at >= self._with_timezone(filters.since))
        if filters.until:
            conditions.append(created_at < self._with_timezone(filters.until))
        return conditions

    def activity_conditions(self, table: sa.Table, filters: Filters) -> Conditions:
        """The filters on activity, as conditions on when the rows of `table` were created."""
        since, until = filters.active_since, filters.active_until
        return [
            *([table.c.created_at >= self._with_timezone(since)] if since else []),
            *([table.c.created_at < self._with_timezone(until)] if until else []),
        ]

    def _session_state(self, filters: Filters) -> Conditions:
        conditions: Conditions = [~sessions.c.erasing]
        archived = self._sessions.is_archived()
        by_status = {"active": ~archived, "archived": archived, "deleted": sessions.c.deleted_at.is_not(None)}
        if filters.status in by_status:
            conditions.append(by_status[filters.status])
        if filters.session_id:
            conditions.append(sessions.c.id == filters.session_id)
        if filters.metadata:
            name, _, value = filters.metadata.partition("=")
            conditions.append(has_metadata(self._database.engine.name, name, value))
        if filters.handler:
            conditions.append(sessions.c.handler == _literal(filters.handler))
        if filters.assignee:
            conditions += [sessions.c.handler == _literal("human"), sessions.c.assignee == filters.assignee]
        if filters.assigned is not None:
            conditions.append(sessions.c.assignee.is_not(None) if filters.assigned else sessions.c.assignee.is_(None))
        if filters.needs_follow_up is not None:
            case = sessions.c.follow_up
            conditions.append(case.is_not(None) if filters.needs_follow_up else case.is_(None))
        return conditions

    def _turn_state(self, filters: Filters) -> Conditions:
        conditions: Conditions = []
        if filters.status and filters.status in get_args(TurnStatus):
            conditions.append(turns.c.status == _literal(filters.status))
        if filters.status in ("cancelled", "failed"):
            # SQLite uses a partial index only if the query repeats its condition.
            conditions.append(turns.c.status.in_([_literal("cancelled"), _literal("failed")]))
        if filters.rating:
            conditions.append(turns.c.rating == _literal(filters.rating))
        if filters.comment:
            conditions += [turns.c.comment.is_not(None), turns.c.comment.icontains(filters.comment, autoescape=True)]
        columns = {name: turns.c[name] for name in ("model", "profile_version", "finish_reason", "handed_over")}
        for name, column in (columns | {"error": turns.c.error_code}).items():
            if (value := getattr(filters, name)) is not None:
                conditions.append(column == value)
        if filters.tool:
            calls = sa.text(_CALLS_TOOL[self._database.engine.name]).bindparams(tool=filters.tool)
            conditions.append(sa.and_(turns.c.used_tools, calls))
        conditions += self.activity_conditions(turns, filters)
        if filters.awaits_staff is not None:
            is_kept = "EXISTS (SELECT 1 FROM sessions AS its WHERE its.key = session_key AND its.deleted_at IS NULL)"
            awaits = sa.literal_column(f"(awaits_staff AND superseded_by IS NULL AND {is_kept})", sa.Boolean)
            conditions.append(awaits if filters.awaits_staff else ~awaits)
        return conditions

    def _search(self, text: str) -> TextSearch:
        return TextSearch(self._database.engine.name, text)

    def _first_sessions(self, condition: sa.ColumnElement[bool], limit: int) -> list[Session]:
        with self._database.snapshot() as connection:
            rows = connection.execute(SELECT_SESSIONS.where(condition).limit(limit))
            return [self._sessions.from_row(row) for row in rows]

    def _with_timezone(self, moment: datetime) -> datetime:
        return moment if moment.tzinfo else moment.replace(tzinfo=self.timezone)


def _literal(word: str) -> sa.ColumnElement[Any]:
    """A status or rating as a literal, so that the planner can use a partial index. Never pass a user's text."""
    return sa.literal(word, literal_execute=True)
