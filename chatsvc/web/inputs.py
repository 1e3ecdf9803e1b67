"""The bases and common parts of what requests carry."""

from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from chatsvc.domain import MAX_TURN_NUMBER
from chatsvc.storage.paging import PageRequest
from chatsvc.validation import Name

TurnNumber = Annotated[int, Field(ge=1, le=MAX_TURN_NUMBER)]


class Body(BaseModel):
    """A misspelt field is refused, as ignoring it would quietly do something else."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True, allow_inf_nan=False)


class Parameters(BaseModel):
    """A path, a query string or headers."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    @classmethod
    @cache  # flask-openapi asks for this on every request
    def model_json_schema(cls, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        return super().model_json_schema(**options)


class SessionPath(Parameters):
    session_id: str


class TurnPath(SessionPath):
    number: int = Field(ge=0)


class Idempotent(Parameters):
    idempotency_key: Name | None = Field(None, alias="Idempotency-Key")
    """A repeat under the same key gets the first request's turn."""


class Paged(Parameters):
    limit: int = Field(50, ge=1, le=200)
    cursor: str | None = Field(None, max_length=200)
    """The `next_cursor` of the page before."""


class Ordered(Paged):
    order: Literal["asc", "desc"] = "asc"

    @property
    def page(self) -> PageRequest:
        return PageRequest(self.limit, self.cursor, self.order == "desc")
