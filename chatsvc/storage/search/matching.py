"""Turns a search into SQL conditions. Both databases get the same terms, so both find the same."""

from collections.abc import Callable, Iterable

import sqlalchemy as sa

from chatsvc.storage.search.index import ROWS_PER_SESSION_SQL, beginning_term, entries, metadata_term
from chatsvc.storage.search.terms import Search, Wanted, any_word_search, exact_search, loose_search
from chatsvc.storage.sql.schema import sessions, turns

Condition = sa.ColumnElement[bool]


class TextSearch:
    """One search, in its `exact` and its `loose` form. Each method gives the condition for one of the two."""

    def __init__(self, dialect: str, text: str) -> None:
        self._dialect = dialect
        self.exact = exact_search(text)
        self.loose = loose_search(text)

    def ranks(self, condition: Callable[[Search], Condition]) -> list[Condition]:
        """The conditions for exact matches and for the others, given one of the methods below."""
        return [condition(self.exact), condition(self.loose) & ~condition(self.exact)]

    def turn_ranks(self) -> list[Condition]:
        """The same for `selects_turn`. On a large archive, NOT IN would compare each turn with every exact match."""
        others = sa.except_(*(sa.select(self._selected(it)) for it in (self.loose, self.exact)))
        return [self.selects_turn(self.exact), _is_among(others.subquery())]

    def selects_turn(self, search: Search) -> Condition:
        """A condition on `turns`: the turn matches; or in the loose form, only its session's title does."""
        return _is_among(self._selected(search))

    def first_turn(self) -> sa.ColumnElement[int]:
        """A column for `sessions`: the number of its first current turn that matches, exactly if any does."""
        first = sa.func.coalesce(self._first_own_entry(self.exact, 1), self._first_own_entry(self.loose, 1))
        return first % ROWS_PER_SESSION_SQL

    def in_any_entry(self, search: Search) -> Condition:
        """A condition on `sessions`: its title or any of its turns matches."""
        return sessions.c.key.in_(sa.select(_hits(self._dialect, search).c.session_key).distinct())

    def in_current_turns(self, search: Search) -> Condition:
        """A condition on `sessions`: its title, or a turn that is not superseded, matches."""
        hits = _hits(self._dialect, search)
        is_current = _is_not_superseded(hits.c.session_key, hits.c.number)
        return sessions.c.key.in_(sa.select(hits.c.session_key).where(is_current))

    def in_own_entries(self, search: Search) -> Condition:
        """The same as `in_current_turns`, but it reads each session's own entries, and not the whole index once."""
        return self._first_own_entry(search, 0).is_not(None)

    def _selected(self, search: Search) -> sa.Subquery:
        if search is not self.loose:
            return _hits(self._dialect, search)
        hits, others = _hits(self._dialect, search), turns.alias()
        by_title = sa.select(hits.c.session_key).group_by(hits.c.session_key).having(sa.func.max(hits.c.number) == 0)
        their_turns = sa.select(others.c.session_key, others.c.number).where(others.c.session_key.in_(by_title))
        return sa.union_all(sa.select(_hits(self._dialect, search)), their_turns).subquery()

    def _first_own_entry(self, search: Search, from_number: int) -> sa.ScalarSelect[int]:
        first = sessions.c.key * ROWS_PER_SESSION_SQL
        own = (entries.c.rowid >= first + from_number) & (entries.c.rowid < first + ROWS_PER_SESSION_SQL)
        matches = _matches(self._dialect, search)
        if self._dialect == "postgresql":
            # IS TRUE keeps the planner from using GIN, which would list the whole archive's hits for each session.
            matches = matches.is_(True)
        is_current = _is_not_superseded(sessions.c.key, entries.c.rowid % ROWS_PER_SESSION_SQL)
        # Asking for the first hit, and not with EXISTS, makes the planner scan only the session's range of rows.
        hits = sa.select(entries.c.rowid).where(own, matches, is_current)
        return hits.order_by(entries.c.rowid).limit(1).scalar_subquery()


def has_any_word(dialect: str, words: Iterable[str]) -> Condition:
    """A condition on `turns`: the turn has one of these words."""
    return _is_among(_hits(dialect, any_word_search(words)))


def has_metadata(dialect: str, name: str, value: str) -> Condition:
    """A condition on `sessions`: its metadata has this entry."""
    return sessions.c.key.in_(sa.select(_hits(dialect, [[Wanted((metadata_term(name, value),))]]).c.session_key))


def _hits(dialect: str, search: Search) -> sa.Subquery:
    columns = (
        (entries.c.rowid // ROWS_PER_SESSION_SQL).label("session_key"),
        (entries.c.rowid % ROWS_PER_SESSION_SQL).label("number"),
    )
    return sa.select(*columns).where(_matches(dialect, search)).subquery()


def _is_among(places: sa.Subquery) -> Condition:
    # Without DISTINCT, PostgreSQL expects a quarter of all turns to match, and reads them all in search of a page.
    return sa.tuple_(turns.c.session_key, turns.c.number).in_(sa.select(places).distinct())


def _is_not_superseded(session_key: sa.ColumnElement[int], number: sa.ColumnElement[int]) -> Condition:
    its_turn = (turns.c.session_key == session_key) & (turns.c.number == number)
    return sa.select(turns.c.superseded_by).where(its_turn).correlate_except(turns).scalar_subquery().is_(None)


def _matches(dialect: str, search: Search) -> Condition:
    if not search:
        return sa.false()
    if dialect == "postgresql":
        return sa.or_(*(sa.and_(*map(_gin_condition, reading)) for reading in search))
    readings = (" AND ".join(map(_fts5_expression, reading)) for reading in search)
    return sa.literal_column("search_index").bool_op("MATCH")(" OR ".join(f"({it})" for it in readings))


def _fts5_expression(wanted: Wanted) -> str:
    forms = [f'"{term}"' for term in wanted.terms] + ([f'"{wanted.prefix}"*'] if wanted.prefix else [])
    return f"({' OR '.join(forms)})"


def _gin_condition(wanted: Wanted) -> Condition:
    def has_any(*terms: str) -> Condition:
        return entries.c.terms.bool_op("&&")(sa.func.string_to_array(" ".join(terms), " "))

    if not wanted.prefix:
        return has_any(*wanted.terms)
    spelt_out = sa.literal(" ") + sa.func.array_to_string(entries.c.terms, " ", type_=sa.Text)
    begins = has_any(beginning_term(wanted.prefix)) & (sa.func.strpos(spelt_out, f" {wanted.prefix}") > 0)
    return has_any(*wanted.terms) | begins
