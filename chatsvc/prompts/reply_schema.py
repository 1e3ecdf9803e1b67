"""Checks a reply against a profile's JSON Schema."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import jsonschema

_CODE_BLOCK = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class SchemaViolation:
    """Why a reply does not meet its schema."""

    rule: str  # quotes nothing from the reply, so it may be logged
    correction: str  # the message that asks the model to try again


class ReplySchema:
    """A validator for replies. Raises ValueError if `schema` is not a JSON Schema."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        try:
            kind.check_schema(dict(schema))
        except jsonschema.SchemaError as error:
            raise ValueError(f"reply_schema is not a JSON Schema: {error.message}") from None
        self._validator = kind(schema)

    def check(self, reply: str) -> str | SchemaViolation:
        """Return the JSON in `reply`, without any code fence around it, or else what is wrong with it."""
        reply = reply.strip()
        block = None if reply.startswith(("{", "[")) else _CODE_BLOCK.search(reply)
        text = block[1].strip() if block else reply
        try:
            value = json.loads(text, parse_constant=_reject_constant)
        except (ValueError, RecursionError):
            return SchemaViolation("it is not JSON", "That is not valid JSON. Answer again, with the JSON alone.")
        if error := jsonschema.exceptions.best_match(self._validator.iter_errors(value)):
            return SchemaViolation(
                f"it breaks the rule at {'.'.join(map(str, error.absolute_schema_path))}",
                f"That does not meet the schema: at {error.json_path}, {error.message[:200]}. "
                "Answer again, with the JSON alone.",
            )
        return text


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(constant)
