"""The base class and the field types that all tables of settings share."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr

from chatsvc.domain.validation import Language


def parse_json_text(value: object) -> object:
    """Parse a list or a table that an environment variable gives as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        raise ValueError('should be a list such as ["a", "b"], or a table; in a variable, write it as JSON') from None


def parse_table_text(value: object) -> object:
    """Parse a variable's text if it is a table, for a setting that may be either."""
    return parse_json_text(value) if isinstance(value, str) and re.match(r'\{\s*"', value) else value


def _http_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:  # its message would quote what may be part of a password
        raise ValueError("is not a valid URL; encode any / ? # [ or ] in a password, such as / as %2F") from None
    if not is_valid:
        raise ValueError("should be a URL that starts with http:// or https://")
    return url


def _check_headers(headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w-]+", name, re.ASCII):
            raise ValueError(f"has {name!r}, which is not the name of a header")
        if not re.fullmatch(r"[!-~]([ -~]*[!-~])?", value.get_secret_value()):
            raise ValueError(f"has a value for {name} that is not one line of ASCII")
    return headers


def revealed(values: Mapping[str, SecretStr]) -> dict[str, str]:
    """A table of secrets as plain text."""
    return {name: value.get_secret_value() for name, value in values.items()}


HttpUrl = Annotated[str, AfterValidator(_http_url)]
Headers = Annotated[dict[str, SecretStr], BeforeValidator(parse_json_text), AfterValidator(_check_headers)]
Strings = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(parse_json_text)]
Table = Annotated[dict[str, Any], BeforeValidator(parse_json_text)]
ByLanguage = Annotated[dict[Language, Annotated[str, Field(min_length=1)]], Field(min_length=1)]
LocalisedText = Annotated[str | ByLanguage, BeforeValidator(parse_table_text)]


class Section(BaseModel):
    """A table of settings. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)
