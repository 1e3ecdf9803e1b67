"""The base class and the field types that all tables of settings share."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def parse_json_text(value: object) -> object:
    """Parse a list or a table that an environment variable gives as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        raise ValueError('should be a list such as ["a", "b"], or a table; in a variable, write it as JSON') from None


Strings = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(parse_json_text)]
Table = Annotated[dict[str, Any], BeforeValidator(parse_json_text)]


class Section(BaseModel):
    """A table of settings. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)
