"""Daily budgets in money. Their counters are in SQL beside the quotas', and are charged with the ledger."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import sqlalchemy as sa

from chatsvc.domain.callers import is_guest_name, new_guest_name
from chatsvc.domain.clock import Clock
from chatsvc.domain.spending import Spending
from chatsvc.domain.text import digest
from chatsvc.domain.webhooks import EventType, WebhookEvent
from chatsvc.settings import Settings
from chatsvc.storage.outbox import Outbox, add_announcement_if
from chatsvc.storage.quotas import charge_if, next_midnight
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import allowances
from chatsvc.storage.sql.statements import BoundStatement, Statement, given_rows

UNITS = 10**9  # a counter is a whole number of billionths
MARKS: dict[EventType, float] = {"budget.warning": 0.8, "budget.exceeded": 1}
_USED = Statement(
    "SELECT digest, used FROM allowances WHERE digest IN (SELECT wanted FROM {given}) AND resets_at > :now",
    {"wanted": "text"},
)
_PASSES_MARK = "EXISTS (SELECT 1 FROM allowances WHERE digest = :digest AND used >= :mark AND used - :amount < :mark)"


class Budget(NamedTuple):
    """One of the day's budgets. `name` is that of its user or its profile."""

    kind: Literal["user", "guests", "profile", "total"]
    name: str
    limit: float

    @property
    def key(self) -> str:
        """That of its counter."""
        return f"budget {self.kind} {digest(self.name)}"


class BudgetCharge(NamedTuple):
    """The statements that add to a counter, and that report the charge which takes it past a mark."""

    counter: Statement
    event: Statement

    @classmethod
    def made_if(cls, condition: str) -> "BudgetCharge":
        """Those that take effect only if this SQL condition holds."""
        return cls(charge_if(condition), add_announcement_if(f"{condition} AND {_PASSES_MARK}"))


class Budgets:
    """Where no budget is set, nothing is read or written."""

    def __init__(self, database: Database, outbox: Outbox, settings: Settings, clock: Clock) -> None:
        self._database = database
        self._outbox = outbox
        self._settings = settings
        self._clock = clock

    def statements(
        self, user: str, spent: Sequence[Spending], charge: BudgetCharge, values: Mapping[str, object]
    ) -> Iterator[BoundStatement]:
        """What counts the spending of one user under one profile. `values` fill the condition of `charge`."""
        if not (amount := round(UNITS * sum(it.cost or 0 for it in spent))):
            return
        for budget in self._over(user, spent[0].profile):
            now, own = self._clock(), {**values, "digest": budget.key, "amount": amount}
            midnight = next_midnight(now, self._settings.timezone)
            yield charge.counter.bind(**own, now=now.timestamp(), resets_at=midnight.timestamp())
            for kind, share in MARKS.items():
                named = {it: budget.name if budget.kind == it else None for it in ("user", "profile")}
                event = WebhookEvent(
                    kind, user, {"budget": budget.kind, "limit": budget.limit, "share": share, **named}
                )
                yield from self._outbox.announcements(event, charge.event, own | {"mark": _units(share * budget.limit)})

    def seconds_to_wait(self, user: str, profile: str) -> int:
        """How long until this user may spend more under this profile. It is 0 unless a budget is spent."""
        if not (budgets := self._over(user, profile)):
            return 0
        used, now = self._used(budgets), self._clock()
        is_spent = any(used.get(it.key, 0) >= _units(it.limit) for it in budgets)
        return math.ceil((next_midnight(now, self._settings.timezone) - now).total_seconds()) if is_spent else 0

    def shares(self) -> dict[Budget, float]:
        """How much of each budget is spent, where 1 is all of it. For the users' it is the most that anyone has."""
        guest = new_guest_name()  # every kind of budget applies to one
        every = dict.fromkeys(it for name in self._settings.profiles for it in self._over(guest, name))
        if not every:
            return {}
        used, highest = self._used(list(every)), sa.select(sa.func.max(allowances.c.used))
        highest = highest.where(allowances.c.digest.startswith("budget user "))
        with self._database.read() as connection:
            of_users = connection.scalar(highest.where(allowances.c.resets_at > self._clock().timestamp())) or 0
        return {it: (of_users if it.kind == "user" else used.get(it.key, 0)) / _units(it.limit) for it in every}

    def _over(self, user: str, profile: str) -> list[Budget]:
        """Always in the same order, which is the one that their counters are locked in."""
        own, limits = (
            self._settings.profiles.get(profile := self._settings.profile_name(profile)),
            self._settings.budgets,
        )
        found = [
            Budget("user", user, limits.user_per_day or 0),
            Budget("guests", "", (limits.guests_per_day or 0) if is_guest_name(user) else 0),
            Budget("profile", profile, (own and own.budget_per_day) or 0),
            Budget("total", "", limits.total_per_day or 0),
        ]
        return [it for it in found if it.limit]

    def _used(self, budgets: Sequence[Budget]) -> dict[str, int]:
        query = _USED.bind(rows=given_rows({"wanted": it.key} for it in budgets), now=self._clock().timestamp())
        return {row.digest: row.used for row in self._database.fetch(query)}


def _units(amount: float) -> int:
    return max(1, round(UNITS * amount))
