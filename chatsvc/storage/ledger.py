"""The ledger: the tokens and cost of every request to a model. It holds no text, and outlives the sessions.

A row sums up one user's use of one model, for one profile and purpose, in a quarter of an hour. Every time zone's
midnight falls on a quarter hour, so days can be summed up in any of them.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively, pause
from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import StorageUnavailable
from chatsvc.domain.spending import Purpose, Spending
from chatsvc.domain.validation import DateOrTime, FilterModel, Name
from chatsvc.storage.budgets import BudgetCharge, Budgets
from chatsvc.storage.sessions import LOCK_SESSION
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import ledger
from chatsvc.storage.sql.statements import BoundStatement, Statement

PERIOD_SECONDS = 900
ERASED_USER = ""
MOVE_BATCH = 200

UsageGrouping = Literal["day", "user", "profile", "model", "purpose"]
_TOKENS = tuple(f"{kind}_tokens" for kind in ("prompt", "reply", "cached", "cache_write", "reasoning", "unpriced"))
_AMOUNTS = (*_TOKENS, "cost")


# Work can end after its session was deleted. If that was because its user was erased, it must not bring the name back.
_NAME_UNLESS_ERASED = """COALESCE(
    (SELECT user_id FROM sessions WHERE key = :session AND NOT erasing {lock_rows}),
    (SELECT user_id FROM sessions WHERE user_id = :user_id AND NOT erasing LIMIT 1),
    (SELECT user_id FROM ledger WHERE user_id = :user_id LIMIT 1 {lock_rows}),
    '')"""


def _add_entry_if(condition: str, user: str) -> Statement:
    return Statement(
        f"""INSERT INTO ledger (user_id, period, profile, model, purpose, {", ".join(_AMOUNTS)})
        SELECT {user}, :period, :profile, :model, :purpose, {", ".join(f":{name}" for name in _AMOUNTS)}
        WHERE {condition}
        ON CONFLICT (user_id, period, profile, model, purpose) DO UPDATE SET
            {", ".join(f"{name} = ledger.{name} + excluded.{name}" for name in _AMOUNTS)}"""
    )


class Charges(NamedTuple):
    """The statements that record some spending, in the ledger and against the budgets."""

    entry: Statement
    budget: BudgetCharge

    @classmethod
    def made_if(cls, condition: str, user: str = _NAME_UNLESS_ERASED) -> "Charges":
        """Those that take effect only if this SQL condition holds."""
        return cls(_add_entry_if(condition, user), BudgetCharge.made_if(condition))


_ALWAYS, _ADD_UNDER_NAME = Charges.made_if("TRUE"), _add_entry_if("TRUE", ":user_id")


class UsageFilters(FilterModel):
    """What the ledger's entries can be selected by."""

    user: Name | None = None
    """The user's whole `sub`."""
    profile: Name | None = None
    """A profile's name."""
    model: Name | None = None
    """A model's name on its server."""
    purpose: Purpose | None = None
    """What the tokens were for: `turn`, `summary`, `title`, `embedding` or `replay`."""
    since: DateOrTime | None = None
    """Used at or after this, to the quarter hour. A bare date is read in `timezone`."""
    until: DateOrTime | None = None
    """Used before this."""


@dataclass(frozen=True)
class UsageFigures:
    """The usage of one day, user, profile, model or purpose. `key` is null for the total and for erased users.

    `unpriced_tokens` are those of models that had no price at the time, which `cost` therefore leaves out.
    """

    key: str | None
    prompt_tokens: int
    reply_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    unpriced_tokens: int
    cost: float


@dataclass(frozen=True)
class UsageReport:
    """The figures for each group, and for all of them together."""

    by: UsageGrouping
    total: UsageFigures
    items: list[UsageFigures]


class Ledger:
    """Adds to the ledger, and sums it up."""

    def __init__(self, database: Database, budgets: Budgets, timezone: ZoneInfo, clock: Clock) -> None:
        self._budgets = budgets
        self._database = database
        self._timezone = timezone
        self._clock = clock

    def statements(
        self, user: str, session_key: int | None, spent: Sequence[Spending], add: Charges = _ALWAYS, **values: object
    ) -> list[BoundStatement]:
        """What adds these entries. `session_key` is None for an unstored turn. `values` fill `add`'s condition."""
        own = values | {"session": session_key or 0}
        entries = [add.entry.bind(**own, **self._row(user, it)) for it in spent if it.usage.total]
        return [*self._budgets.statements(user, spent, add.budget, own), *entries]

    def add_outside_budgets(self, name: str, spent: Spending) -> None:
        """Add an entry under any name, even an empty entry. No budget counts it."""
        self._database.execute_batch([_ADD_UNDER_NAME.bind(**self._row(name, spent))])

    def add(self, user: str, session_key: int | None, *spent: Spending) -> None:
        """Add entries in a transaction of their own. If the database is down they are lost, and the work goes on."""
        if statements := self.statements(user, session_key, spent):
            with suppress(StorageUnavailable):
                self._database.execute_batch([LOCK_SESSION.bind(session=session_key or 0), *statements])

    def move(self, from_user: str, to_user: str = ERASED_USER) -> None:
        """Put all of a user's entries under another name, or under none. The totals stay as they are."""
        theirs = ledger.c.user_id == from_user
        oldest = sa.select(ledger.c.period).where(theirs).order_by(ledger.c.period).limit(MOVE_BATCH).correlate(None)
        take = sa.delete(ledger).where(theirs, ledger.c.period.in_(oldest)).returning(ledger)
        while from_user != to_user:
            with self._database.write() as connection:
                if not (rows := sorted(connection.execute(take), key=tuple)):
                    return
                moved = [row._asdict() | {"user_id": to_user} for row in rows]
                connection.execute(_ADD_UNDER_NAME.by_dialect[connection.dialect.name], moved)
            pause()

    def periods(self) -> set[int]:
        """The quarter hours that have an entry."""
        with self._database.snapshot() as connection:
            return set(connection.scalars(sa.select(ledger.c.period).distinct()))

    def report(self, by: UsageGrouping, filters: UsageFilters) -> UsageReport:
        """Sum up the entries that `filters` select. Days come in order, and other groups from the most costly."""
        wanted = {
            "user_id": filters.user,
            "profile": filters.profile,
            "model": filters.model,
            "purpose": filters.purpose,
        }
        equal, since, until = {name: it for name, it in wanted.items() if it}, filters.since, filters.until
        key = ledger.c[{"day": "period", "user": "user_id"}.get(by, by)]
        query = sa.select(key, *(sa.func.sum(ledger.c[name]) for name in _AMOUNTS)).filter_by(**equal).group_by(key)
        query = query.where(ledger.c.period >= self._first_period_from(since)) if since else query
        query = query.where(ledger.c.period < self._first_period_from(until)) if until else query
        with self._database.snapshot() as connection:
            rows = connection.execute(query).all()
        groups = defaultdict[str, list[Any]](list)
        for row in cooperatively(rows):
            groups[self._day_of(row[0]) if by == "day" else row[0]].append(row)
        items = [_figures(name or None, groups[name]) for name in cooperatively(sorted(groups))]
        if by != "day":
            items.sort(key=lambda it: (it.cost, it.prompt_tokens + it.reply_tokens), reverse=True)
        return UsageReport(by, _figures(None, rows), items)

    def _row(self, user: str, spent: Spending) -> dict[str, object]:
        return {
            "user_id": user,
            "period": int(self._clock().timestamp() // PERIOD_SECONDS),
            "profile": spent.profile,
            "model": spent.model,
            "purpose": spent.purpose,
            "prompt_tokens": spent.usage.prompt_tokens,
            "reply_tokens": spent.usage.reply_tokens,
            "cached_tokens": spent.usage.cached_tokens,
            "cache_write_tokens": spent.usage.cache_write_tokens,
            "reasoning_tokens": spent.usage.reasoning_tokens,
            "unpriced_tokens": spent.usage.total if spent.cost is None else 0,
            "cost": spent.cost or 0.0,
        }

    def _day_of(self, period: int) -> str:
        return str(datetime.fromtimestamp(period * PERIOD_SECONDS, self._timezone).date())

    def _first_period_from(self, moment: datetime) -> int:
        """The first period that begins at or after this time, which is read in the service's zone if it has none."""
        return -int(-moment.replace(tzinfo=moment.tzinfo or self._timezone).timestamp() // PERIOD_SECONDS)


def _figures(key: str | None, rows: Iterable[Any]) -> UsageFigures:
    sums = [sum(column) for column in zip(*(row[1:] for row in rows), strict=True)] or [0] * len(_AMOUNTS)
    tokens = {name: int(count) for name, count in zip(_TOKENS, sums, strict=False)}
    return UsageFigures(key, **tokens, cost=round(float(sums[-1]), 9))
