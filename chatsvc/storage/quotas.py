"""Rate limits and quotas. Their counters are in SQL, so they hold across workers and survive the loss of Redis.

To avoid deadlocks, a transaction locks a user's rate counter first, then any session, then their token counter,
then the budgets, and the ledger last.
"""

import math
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import ChatError, QuotaExceeded, RateLimited
from chatsvc.domain.text import digest
from chatsvc.settings import Settings
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import allowances
from chatsvc.storage.sql.statements import BoundStatement, Statement


def charge_if(condition: str) -> Statement:
    """The statement that adds to a counter if this SQL condition holds."""
    return Statement(
        f"""INSERT INTO allowances (digest, used, resets_at) SELECT :digest, :amount, :resets_at WHERE {condition}
        ON CONFLICT (digest) DO UPDATE SET
            used = excluded.used + CASE WHEN allowances.resets_at <= :now THEN 0 ELSE allowances.used END,
            resets_at = CASE WHEN allowances.resets_at <= :now OR allowances.resets_at > excluded.resets_at
                THEN excluded.resets_at ELSE allowances.resets_at END
        RETURNING used, resets_at"""
    )


_CHARGE = charge_if("TRUE")


def next_midnight(now: datetime, zone: ZoneInfo) -> datetime:
    """When a day's counters start again."""
    return datetime.combine(now.astimezone(zone).date() + timedelta(days=1), time(), zone)


@dataclass(frozen=True)
class Quota:
    """A counter that may reach `limit` in one period. If no period is under way, a new one ends at `resets_at`."""

    name: str
    limit: int
    now: datetime
    resets_at: datetime
    error_type: type[ChatError]
    unit: str  # as the error's message words it, such as "turns a minute"

    @property
    def digest(self) -> str:
        """The counter's key in SQL. It is a digest so that the table holds no user names or addresses."""
        return digest(self.name)

    def charge(self, amount: int, statement: Statement = _CHARGE, **values: object) -> BoundStatement:
        """The statement that adds `amount` to the counter, whether or not that passes the limit."""
        now, resets_at = self.now.timestamp(), self.resets_at.timestamp()
        return statement.bind(**values, digest=self.digest, amount=amount, now=now, resets_at=resets_at)

    def enforce(self, connection: sa.Connection, amount: int = 0) -> None:
        """Add `amount` to the counter, and raise if the limit had been reached already."""
        used, resets_at = self.charge(amount).execute(connection).one()
        if used - amount >= self.limit:
            wait = math.ceil(resets_at - self.now.timestamp())
            raise self.error_type(f"The limit of {self.limit} {self.unit} is reached.", retry_after=wait)


class QuotaStore:
    """The limits in the settings, as counters. A limit that is switched off is None."""

    def __init__(self, database: Database, settings: Settings, clock: Clock) -> None:
        self._database = database
        self._settings = settings
        self._clock = clock

    def turn_rate(self, user: str) -> Quota | None:
        """The turns that a user may start in a minute."""
        if not (limit := self._settings.limits.turns_per_minute):
            return None
        now = self._clock()
        return Quota(f"turns {user}", limit, now, now + timedelta(minutes=1), RateLimited, "turns a minute")

    def daily_tokens(self, user: str) -> Quota | None:
        """The tokens that a user may use until midnight."""
        if not (limit := self._settings.limits.tokens_per_day):
            return None
        midnight = next_midnight(now := self._clock(), self._settings.timezone)
        return Quota(f"tokens {user}", limit, now, midnight, QuotaExceeded, "tokens a day")

    def require_turn_allowed(self, user: str) -> None:
        """Raise QuotaExceeded or RateLimited if the user may not start a turn now. Nothing is charged."""
        with self._database.write() as connection:
            self.enforce_limits(connection, user)

    def enforce_limits(self, connection: sa.Connection, user: str, *, with_tokens: bool = True) -> None:
        """The same, within the caller's transaction."""
        for quota in filter(None, (self.turn_rate(user), self.daily_tokens(user) if with_tokens else None)):
            quota.enforce(connection)

    def lock_rate(self, connection: sa.Connection, user: str) -> None:
        """Lock the user's rate counter, in a transaction that will lock a session and may then count a turn."""
        if rate := self.turn_rate(user):
            rate.charge(0).execute(connection)

    def count_turn(self, user: str) -> None:
        """Count a turn that is not stored. Raises RateLimited or QuotaExceeded."""
        with self._database.write() as connection:
            for quota, amount in ((self.turn_rate(user), 1), (self.daily_tokens(user), 0)):
                if quota:
                    quota.enforce(connection, amount)

    def enforce_rate(self, user: str, turns: int = 0) -> None:
        """Count so many turns that came to nothing. Raises RateLimited if the user had reached their limit."""
        if rate := self.turn_rate(user):
            with self._database.write() as connection:
                rate.enforce(connection, turns)

    def lock(self, connection: sa.Connection, name: str) -> None:
        """Make other transactions that lock the same name wait for the caller's."""
        now = self._clock().timestamp()
        _CHARGE.bind(digest=digest(name), amount=0, now=now, resets_at=now).execute(connection)

    def tokens_left(self, user: str) -> int | None:
        """What remains of the user's tokens for the day, or None if there is no quota."""
        if not (quota := self.daily_tokens(user)):
            return None
        current = sa.select(allowances.c.used).filter_by(digest=quota.digest)
        with self._database.read() as connection:
            return quota.limit - int(
                connection.scalar(current.where(allowances.c.resets_at > quota.now.timestamp())) or 0
            )

    def count_new_guest(self, network: str) -> None:
        """Count a new guest from `network`, or raise RateLimited if it has had too many this hour."""
        if limit := self._settings.guests.per_address_per_hour:
            now = self._clock()
            quota = Quota(f"guests {network}", limit, now, now + timedelta(hours=1), RateLimited, "new guests an hour")
            with self._database.write() as connection:
                quota.enforce(connection, 1)

    def delete_expired(self) -> None:
        """Remove the counters whose period is over."""
        over = sa.select(allowances.c.digest).where(allowances.c.resets_at <= self._clock().timestamp())
        unlocked = over.with_for_update(skip_locked=True)  # to wait for a turn that holds several could deadlock
        with self._database.write() as connection:
            connection.execute(sa.delete(allowances).where(allowances.c.digest.in_(unlocked)))
