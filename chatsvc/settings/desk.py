"""The `[handover]` and `[budgets]` tables."""

import re
from datetime import datetime, timedelta
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from chatsvc.settings.section import Section, parse_json_text

Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
MINUTES_A_DAY = 24 * 60
_TIME = r"(?:[01]?[0-9]|2[0-3]):[0-5][0-9]|24:00"


def _spans(text: str) -> list[range]:
    """The minutes from the day's start. A span that ends earlier than it begins runs into the next day."""
    spans = []
    for span in text.split(","):
        if not (found := re.fullmatch(rf"\s*({_TIME})\s*[-–]\s*({_TIME})\s*", span)):
            raise ValueError(
                'should be like "09:00-18:00" or "09:00-12:00, 13:00-18:00"; leave out a day that is closed'
            )
        start, end = (60 * int(it[:-3]) + int(it[-2:]) for it in found.groups())
        if start == end:
            raise ValueError('begins when it ends; the whole day is "00:00-24:00"')
        spans.append(range(start, end + MINUTES_A_DAY * (end < start)))
    return spans


def _checked(text: str) -> str:
    _spans(text)
    return text


Hours = dict[Day, Annotated[str, AfterValidator(_checked)]]
Budget = Annotated[float, Field(gt=0, le=1e9)]


class HandoverSettings(Section):
    """The `[handover]` table."""

    wait_seconds: float = Field(300, gt=0, le=10**8)
    """How long a user waits for a word from staff. Then the assistant answers again, and the case stays open."""
    hours: Annotated[Hours | None, BeforeValidator(parse_json_text)] = None
    """When staff are there, in `timezone`, such as `{ mon = "09:00-12:00, 13:00-18:00" }`. Unset: always."""
    approval_hours: float = Field(72, gt=0, le=87600)
    """How long a request for an approval by staff stays open."""

    def is_open_at(self, local: datetime) -> bool:
        """Whether this time, which is in the service's zone, is within the office hours."""
        if self.hours is None:
            return True
        for days_back in (0, 1):
            day = get_args(Day)[(local - timedelta(days=days_back)).weekday()]
            minute = days_back * MINUTES_A_DAY + 60 * local.hour + local.minute
            if day in self.hours and any(minute in span for span in _spans(self.hours[day])):
                return True
        return False


class BudgetSettings(Section):
    """The `[budgets]` table. Amounts are in the currency of the models' prices, and days are those of `timezone`."""

    total_per_day: Budget | None = None
    """What the whole deployment may spend."""
    user_per_day: Budget | None = None
    """What each user, and each guest, may spend."""
    guests_per_day: Budget | None = None
    """What all guests may spend together."""
