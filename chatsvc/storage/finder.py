"""Finds sessions and turns over all users."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from chatsvc.domain import Page, Session, Turn
from chatsvc.storage import search
from chatsvc.storage.database import Database
from chatsvc.storage.filters import Filters
from chatsvc.storage.paging import PageRequest, fetch_page
from chatsvc.storage.schema import sessions, turns
from chatsvc.storage.sessions import SELECT_SESSIONS, SessionStore
from chatsvc.storage.turns import SELECT_TURNS, TurnStore

Conditions = list[sa.ColumnElement[bool]]


class Finder:
    def __init__(self, database: Database, session_store: SessionStore, turn_store: TurnStore, zone: ZoneInfo) -> None:
        self._database = database
        self._sessions = session_store
        self._turns = turn_store
        self._zone = zone

    def sessions(self, filters: Filters, request: PageRequest) -> Page[Session]:
        query = SELECT_SESSIONS.where(*self.owner_and_date(sessions, filters), *self._session_state(filters))
        if state := self._turn_state(filters):
            query = query.where(sessions.c.key.in_(sa.select(turns.c.session_key).where(*state)))
        if filters.q:
            query = query.where(self._has_entry(search.search_terms(filters.q)))
        with self._database.read() as connection:
            order = [sessions.c.created_at, sessions.c.key]
            return fetch_page(connection, query, order, request, self._sessions.from_row)

    def turns(self, filters: Filters, request: PageRequest) -> Page[Turn]:
        order = [turns.c.created_at, turns.c.session_key, turns.c.number]
        return self._turns.page(SELECT_TURNS.where(*self.turn_conditions(filters)), order, request)

    def idle(self, since: datetime, request: PageRequest) -> Page[Session]:
        with self._database.read() as connection:
            query, order = (
                SELECT_SESSIONS.where(sessions.c.last_active_at <= since),
                sessions.c["last_active_at", "key"],
            )
            return fetch_page(connection, query, list(order), request, self._sessions.from_row)

    def half_erased(self, most: int) -> list[Session]:
        return self._some(sa.literal_column("erasing"), most)  # spelled as in its partial index

    def owned_by(self, user: str, most: int) -> list[Session]:
        """In whatever state they are."""
        return self._some(sessions.c.user_id == user, most)

    def turn_conditions(self, filters: Filters) -> Conditions:
        """For a query that joins turns to their sessions."""
        conditions = [*self.owner_and_date(turns, filters), *self._session_state(filters), *self._turn_state(filters)]
        if filters.q:
            hits = search.entries_with(self._database, search.search_terms(filters.q))
            conditions.append(sa.tuple_(turns.c.session_key, turns.c.number).in_(sa.select(hits)))
        return conditions

    def owner_and_date(self, table: sa.Table, filters: Filters, dated: sa.Table | None = None) -> Conditions:
        created_at, conditions = (table if dated is None else dated).c.created_at, []
        if filters.user:
            conditions.append(table.c.user_id == filters.user)
        if filters.profile:
            conditions.append(table.c.profile == filters.profile)
        if filters.since:
            conditions.append(created_at >= self._placed(filters.since))
        if filters.until:
            conditions.append(created_at < self._placed(filters.until))
        return conditions

    def _session_state(self, filters: Filters) -> Conditions:
        conditions: Conditions = [~sessions.c.erasing]
        archived = self._sessions.is_archived()
        by_status = {"active": ~archived, "archived": archived, "deleted": sessions.c.deleted_at.is_not(None)}
        if filters.status in by_status:
            conditions.append(by_status[filters.status])
        if filters.metadata:
            name, _, value = filters.metadata.partition("=")
            conditions.append(self._has_entry([search.metadata_term(name, value)]))
        return conditions

    def _turn_state(self, filters: Filters) -> Conditions:
        conditions: Conditions = []
        if filters.status in ("running", "completed", "cancelled", "failed"):
            self._turns.interrupt_lapsed_if_any()
            conditions.append(turns.c.status == _spelled(filters.status))
        if filters.status in ("cancelled", "failed"):
            # SQLite uses a partial index only if the query repeats its condition.
            conditions.append(turns.c.status.in_([_spelled("cancelled"), _spelled("failed")]))
        if filters.rating:
            conditions.append(turns.c.rating == _spelled(filters.rating))
        return conditions

    def _has_entry(self, terms: Sequence[str]) -> sa.ColumnElement[bool]:
        return sessions.c.key.in_(sa.select(search.entries_with(self._database, terms).c.session_key))

    def _some(self, condition: sa.ColumnElement[bool], most: int) -> list[Session]:
        with self._database.read() as connection:
            rows = connection.execute(SELECT_SESSIONS.where(condition).limit(most))
            return [self._sessions.from_row(row) for row in rows]

    def _placed(self, moment: datetime) -> datetime:
        return moment if moment.tzinfo else moment.replace(tzinfo=self._zone)


def _spelled(word: str) -> sa.ColumnElement[Any]:
    """One of our own words, written into the statement so that the planner sees it."""
    return sa.literal(word, literal_execute=True)
