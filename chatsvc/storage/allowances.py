"""Counters behind rate limits and quotas. They live in SQL, so they hold across workers and outlast Redis."""

import math
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from chatsvc.domain import digest
from chatsvc.errors import ChatError
from chatsvc.storage.portable import Step, portable
from chatsvc.storage.schema import allowances

_SPEND = portable(
    """INSERT INTO allowances (digest, used, resets_at) VALUES (:digest, :amount, :resets_at)
    ON CONFLICT (digest) DO UPDATE SET
        used = excluded.used + CASE WHEN allowances.resets_at <= :epoch THEN 0 ELSE allowances.used END,
        resets_at = CASE WHEN allowances.resets_at <= :epoch OR allowances.resets_at > excluded.resets_at
            THEN excluded.resets_at ELSE allowances.resets_at END
    RETURNING used, resets_at"""
)


@dataclass(frozen=True)
class Allowance:
    """`limit` units for `holder`, in a period that ends at `resets_at` unless one is already under way."""

    holder: str
    limit: int
    now: datetime
    resets_at: datetime
    refusal: type[ChatError]
    wording: str

    @property
    def digest(self) -> str:
        return digest(self.holder)

    def spending(self, amount: int) -> Step:
        times = {"epoch": self.now.timestamp(), "resets_at": self.resets_at.timestamp()}
        return _SPEND, {"digest": self.digest, "amount": amount, **times}

    def spend(self, connection: sa.Connection, amount: int) -> tuple[int, float]:
        """Returns what has been used, `amount` included, and the seconds until the period ends."""
        statement, values = self.spending(amount)
        used, resets_at = connection.execute(statement[connection.dialect.name], values).one()
        return used, resets_at - self.now.timestamp()

    def draw(self, connection: sa.Connection, amount: int) -> None:
        """Spends `amount`, and raises the refusal if nothing was left before."""
        used, seconds = self.spend(connection, amount)
        if used - amount >= self.limit:
            raise self.refusal(f"The limit of {self.limit} {self.wording} is reached.", retry_after=math.ceil(seconds))


def forget_ended(connection: sa.Connection, now: datetime) -> None:
    connection.execute(sa.delete(allowances).where(allowances.c.resets_at <= now.timestamp()))
