"""Pydantic types for fields that come from outside, and the wording of their errors."""

from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from chatsvc.domain.languages import LANGUAGE_TAG
from chatsvc.domain.text import (
    MAX_TITLE_CHARS,
    repair_text,
    require_storable,
    require_storable_json,
    require_storable_metadata,
)

SHOWN_PROBLEMS = 5
# Merely listing more errors than this would take a noticeable time.
MAX_LISTED_ERRORS = 1000


def require_plausible_time(moment: datetime) -> datetime:
    """Return `moment` unchanged, or raise ValueError if its year cannot be meant."""
    if not 1970 <= moment.year < 9000:
        raise ValueError("should lie between the years 1970 and 9000")
    return moment


def _in_utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


Text = Annotated[str, AfterValidator(require_storable)]
Name = Annotated[str, Field(min_length=1, max_length=255), AfterValidator(require_storable)]
Title = Annotated[str, Field(max_length=MAX_TITLE_CHARS), AfterValidator(require_storable)]
Language = Annotated[str, Field(pattern=f"^{LANGUAGE_TAG}$")]
MAX_COMMENT_CHARS = 4000
Comment = Annotated[str, Field(max_length=MAX_COMMENT_CHARS), AfterValidator(require_storable)]
SourceUrl = Annotated[str, Field(max_length=2000, pattern="^https?://"), AfterValidator(require_storable)]
Query = Annotated[str, Field(max_length=200), AfterValidator(require_storable), AfterValidator(str.strip)]
Metadata = Annotated[dict[str, Any], AfterValidator(require_storable_metadata)]
JsonValue = Annotated[Any, AfterValidator(require_storable_json)]
JsonObject = Annotated[dict[str, Any], AfterValidator(require_storable_json)]
Instant = Annotated[datetime, AfterValidator(require_plausible_time), AfterValidator(_in_utc)]


def _parse_time(text: object) -> datetime:
    try:
        moment = datetime.fromisoformat(str(text))
    except ValueError:
        raise ValueError("should be a date such as 2026-12-25, or a time such as 2026-12-25T08:00:00Z") from None
    return require_plausible_time(moment)


DateOrTime = Annotated[datetime, BeforeValidator(_parse_time, json_schema_input_type=str)]


class FilterModel(BaseModel):
    """Filters from a query string or a command's options. A blank one counts as unset."""

    # Ignoring a misspelt filter would select everything.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_is_unset(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if value != ""}


def has_more_values(document: bytes, limit: int) -> bool:
    """Whether JSON in UTF-8 has more than about `limit` values. It is much cheaper than parsing, for any input."""
    if len(document) <= limit:
        return False
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    pieces = unescaped.split(b'"', 4 * limit)  # each value may come with a key, and each string has two quotes
    if len(pieces) > 4 * limit:
        return True
    outside_strings = b"".join(pieces[::2])
    return sum(map(outside_strings.count, (b",", b"[", b"{"))) > limit


def describe_errors(error: ValidationError) -> str:
    """One sentence that names the faulty fields. It never repeats their values, which may be a user's text."""
    if error.error_count() > MAX_LISTED_ERRORS:
        return f"It has {error.error_count()} fields or items that are unknown or not valid."
    problems = [
        (".".join(str(part)[:64] for part in problem["loc"]), problem["msg"].removeprefix("Value error, "))
        for problem in error.errors(include_input=False, include_url=False)[:SHOWN_PROBLEMS]
    ]
    return repair_text(
        "; ".join(f"{field}: {cause}" if field else cause for field, cause in problems).rstrip(".") + "."
    )
