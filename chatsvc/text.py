"""One rule for what text can be stored, on every database: no U+0000 and no half of a surrogate pair."""

import json
import re
from typing import Any

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
TITLE_CHARS = 60
METADATA_BYTES = 16 * 1024
METADATA_DEPTH = 16


def storable(text: str) -> str:
    """Returns input as it is, or raises ValueError."""
    if found := _UNSTORABLE.search(text):
        raise ValueError(f"holds U+{ord(found[0]):04X}, which is not text that can be stored")
    return text


def storable_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Returns input as it is, or raises ValueError."""
    _require_storable(metadata, METADATA_DEPTH)
    if (size := len(json.dumps(metadata, ensure_ascii=False, allow_nan=False).encode())) > METADATA_BYTES:
        raise ValueError(f"takes {size} bytes as JSON; the limit is {METADATA_BYTES}")
    return metadata


def _require_storable(value: object, depth: int) -> None:
    if isinstance(value, str):
        storable(value)
    elif isinstance(value, dict | list):
        if not depth:
            raise ValueError(f"is nested more than {METADATA_DEPTH} deep")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _require_storable(item, depth - 1)


def repaired(text: str) -> str:
    """Makes a model's output storable: pairs are joined, and what is left over becomes U+FFFD."""
    if not _UNSTORABLE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\x00", "\ufffd")


def title_from(message: str) -> str:
    line = " ".join(message.split(maxsplit=TITLE_CHARS)[:TITLE_CHARS])
    return line if len(line) <= TITLE_CHARS else line[: TITLE_CHARS - 1].rstrip() + "…"
