"""Field types for what comes from outside, and the wording of what is wrong with it."""

from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationError

from chatsvc.text import repaired, storable, storable_metadata

SHOWN_PROBLEMS = 5


def plausible(moment: datetime) -> datetime:
    if not 1970 <= moment.year < 9000:
        raise ValueError("should lie between the years 1970 and 9000")
    return moment


def _in_utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


Text = Annotated[str, AfterValidator(storable)]
Name = Annotated[str, Field(min_length=1, max_length=255), AfterValidator(storable)]
Title = Annotated[str, Field(max_length=200), AfterValidator(storable)]
Comment = Annotated[str, Field(max_length=4000), AfterValidator(storable)]
Query = Annotated[str, Field(max_length=200), AfterValidator(storable), AfterValidator(str.strip)]
Metadata = Annotated[dict[str, Any], AfterValidator(storable_metadata)]
Instant = Annotated[datetime, AfterValidator(plausible), AfterValidator(_in_utc)]


def describe(error: ValidationError) -> str:
    """Names each faulty field, and never repeats its value."""
    problems = [
        (".".join(str(part)[:64] for part in problem["loc"]), problem["msg"].removeprefix("Value error, "))
        for problem in error.errors(include_input=False, include_url=False)[:SHOWN_PROBLEMS]
    ]
    return repaired("; ".join(f"{field}: {cause}" if field else cause for field, cause in problems).rstrip(".") + ".")
