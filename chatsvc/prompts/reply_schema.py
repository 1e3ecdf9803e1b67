"""Checks a reply against the JSON Schema of its profile or its request."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from chatsvc.prompts.json_schema import JsonSchema

_CODE_BLOCK = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class SchemaViolation:
    """Why a reply does not meet its schema."""

    rule: str  # quotes nothing from the reply, so it may be logged
    correction: str  # the message that asks the model to try again


def schema_instruction(schema: Mapping[str, Any]) -> str:
    """The sentence that asks a model for a reply that meets `schema`."""
    return f"Answer with JSON alone, meeting this schema: {json.dumps(schema, ensure_ascii=False)}"


def check_reply(reply: str, schema: JsonSchema) -> str | SchemaViolation:
    """Return the JSON in `reply`, without any code fence around it, or else what is wrong with it."""
    reply = reply.strip()
    block = None if reply.startswith(("{", "[")) else _CODE_BLOCK.search(reply)
    text = block[1].strip() if block else reply
    try:
        value = json.loads(text, parse_constant=_reject_constant)
    except (ValueError, RecursionError):
        return SchemaViolation("it is not JSON", "That is not valid JSON. Answer again, with the JSON alone.")
    if mismatch := schema.check(value):
        correction = f"That does not meet the schema: {mismatch.detail}. Answer again, with the JSON alone."
        return SchemaViolation(mismatch.rule, correction)
    return text


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(constant)
