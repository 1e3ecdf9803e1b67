"""What admins can select by. The routes and the commands both take their options from `Filters`."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from chatsvc.domain import Rating
from chatsvc.validation import Name, Query, Text, plausible


def _moment(text: object) -> datetime:
    try:
        moment = datetime.fromisoformat(str(text))
    except ValueError:
        raise ValueError("should be a date such as 2026-12-25, or a time such as 2026-12-25T08:00:00Z") from None
    return plausible(moment)


Moment = Annotated[datetime, BeforeValidator(_moment, json_schema_input_type=str)]


class Filters(BaseModel):
    # A misspelt filter would select everything.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    q: Query | None = None
    """Words that one turn, or a session's title, must all hold."""
    user: Name | None = None
    """The owner's whole `sub`."""
    profile: Name | None = None
    """A profile's name."""
    status: Literal["active", "archived", "deleted", "running", "completed", "cancelled", "failed"] | None = None
    """A session's status or a turn's. Either kind applies to either list."""
    rating: Rating | None = None
    """A turn's rating, or a session with such a turn."""
    since: Moment | None = None
    """Created at or after this. A bare date is read in `timezone`."""
    until: Moment | None = None
    """Created before this."""
    metadata: Annotated[Text, Field(pattern="=")] | None = None
    """NAME=VALUE, for a top-level entry of a session's metadata."""

    @model_validator(mode="before")
    @classmethod
    def _blank_is_unset(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if value != ""}
