"""Parses what requests carry: bodies, paths, query strings and headers."""

import json
import re
import threading
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Annotated, Any, Literal

from flask import Request, request
from pydantic import BaseModel, ConfigDict, Field
from werkzeug.exceptions import RequestEntityTooLarge

from chatsvc.concurrency import pause
from chatsvc.domain.errors import MalformedRequest, RequestTooLarge
from chatsvc.domain.languages import LANGUAGE_TAG
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.turns import MAX_TURN_NUMBER
from chatsvc.domain.validation import Name, Query, has_more_values

TurnNumber = Annotated[int, Field(ge=1, le=MAX_TURN_NUMBER)]
MAX_JSON_VALUES = 100_000
_parsing_large_body = threading.Lock()


class JsonRequest(Request):
    """A Flask request whose body is read strictly, with chatsvc's own errors."""

    def get_data(self, *options: Any, **named: Any) -> Any:
        """The body. Raises RequestEntityTooLarge if it passes the limit."""
        data = super().get_data(*options, **named)
        # A chunked body has no length to check beforehand, and is cut off at the limit.
        if self.content_length is None and len(data) == self.max_content_length:
            raise RequestEntityTooLarge
        return data

    def get_json(self, force: bool = False, silent: bool = False, cache: bool = True) -> Any:
        """The body as a JSON object, whatever the Content-Type says. An empty body gives an empty object."""
        return self._parsed_body

    @cached_property
    def _parsed_body(self) -> dict[str, Any]:
        data = self.get_data()
        try:
            body = _parse(data) if data.strip() else {}
        except UnicodeDecodeError:
            raise MalformedRequest("body: it is not UTF-8.") from None
        except ValueError as error:
            raise MalformedRequest(f"body: it is not valid JSON: {error}.") from None
        except RecursionError:
            raise MalformedRequest("body: it is nested too deeply.") from None
        if not isinstance(body, dict):
            raise MalformedRequest("body: it should be a JSON object.")
        return body


def _parse(data: bytes) -> Any:
    if len(data) <= MAX_JSON_VALUES:
        return json.loads(data)
    # Large bodies are parsed one at a time, with pauses, so that several cannot add up to one long stall.
    with _parsing_large_body:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        pause()
        if has_more_values(text.encode(errors="replace"), MAX_JSON_VALUES):
            raise RequestTooLarge(f"body: it has more than {MAX_JSON_VALUES} JSON values.")
        pause()
        document = json.loads(text)
        pause()
        return document


def _describe_defaults(schema: dict[str, Any]) -> None:
    """Put each default into words. Generated clients take a field that has a `default` for one that must be sent."""
    for field in schema.get("properties", {}).values():
        if default := field.pop("default", None):
            field["description"] = f"{field.get('description', '')} Default: `{json.dumps(default)}`.".lstrip()


class Body(BaseModel):
    """A JSON body. Unknown fields are refused, because ignoring a misspelt one would quietly do something else."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        json_schema_extra=_describe_defaults,
    )


class Parameters(BaseModel):
    """The parameters in a path, a query string or headers."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    @classmethod
    @cache  # flask-openapi asks for this on every request
    def model_json_schema(cls, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        """The JSON Schema of the parameters, cached."""
        return super().model_json_schema(**options)


class SessionPath(Parameters):
    """A path that names a session."""

    session_id: str


class TurnPath(SessionPath):
    """A path that names a turn."""

    number: int = Field(ge=0)


class Idempotent(Parameters):
    """The header that makes a request safe to repeat."""

    idempotency_key: Name | None = Field(None, alias="Idempotency-Key")
    """A repeat under the same key gets the first request's turn or session."""


class Paged(Parameters):
    """The query for one page of a list."""

    limit: int = Field(50, ge=1, le=200)
    cursor: str | None = Field(None, max_length=200)
    """The `next_cursor` of the page before."""


class Ordered(Paged):
    """The query for one page of a list that can be read in either direction."""

    order: Literal["asc", "desc"] = "asc"

    @property
    def page(self) -> PageRequest:
        """The page to read."""
        return PageRequest(self.limit, self.cursor, self.order == "desc")


class Phrase(Parameters):
    """The query that names what the model seems to have forgotten."""

    phrase: Query
    """Words that one passage must all have."""


def accepted_languages() -> Iterator[str]:
    """The tags in the current request's `Accept-Language`, the most wanted first."""
    return (tag for tag, quality in request.accept_languages if quality and re.fullmatch(LANGUAGE_TAG, tag))
