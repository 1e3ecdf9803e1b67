"""The rate limit and the daily quota of a user."""

from datetime import datetime, time, timedelta

from chatsvc.errors import QuotaExceeded, RateLimited
from chatsvc.settings import Settings
from chatsvc.storage.allowances import Allowance


class Limits:
    def __init__(self, settings: Settings) -> None:
        self._limits = settings.limits
        self._timezone = settings.timezone

    def rate(self, user: str, now: datetime) -> Allowance | None:
        if not (limit := self._limits.turns_per_minute):
            return None
        return Allowance(f"turns {user}", limit, now, now + timedelta(minutes=1), RateLimited, "turns a minute")

    def quota(self, user: str, now: datetime) -> Allowance | None:
        if not (limit := self._limits.tokens_per_day):
            return None
        midnight = datetime.combine(now.astimezone(self._timezone).date() + timedelta(days=1), time(), self._timezone)
        return Allowance(f"tokens {user}", limit, now, midnight, QuotaExceeded, "tokens a day")
