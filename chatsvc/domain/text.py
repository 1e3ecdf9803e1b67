"""Helpers for text. Stored text never holds U+0000 or half of a surrogate pair, which PostgreSQL refuses."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

from chatsvc.domain.errors import MessageTooLong

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
TITLE_CHARS = 60  # of one that is made from a message
MAX_TITLE_CHARS = 200
METADATA_BYTES = 16 * 1024
METADATA_DEPTH = 16
JSON_DEPTH = 32
T = TypeVar("T")


def require_storable(text: str) -> str:
    """Return `text` unchanged, or raise ValueError if it cannot be stored."""
    if found := _UNSTORABLE.search(text):
        raise ValueError(f"holds U+{ord(found[0]):04X}, which is not text that can be stored")
    return text


def require_storable_json(value: T) -> T:
    """Return a JSON value unchanged, or raise ValueError if it is too deep or cannot be stored."""
    _check_value(value, JSON_DEPTH, JSON_DEPTH)
    return value


def require_storable_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return `metadata` unchanged, or raise ValueError if it is too large, too deep or cannot be stored."""
    _check_value(metadata, METADATA_DEPTH, METADATA_DEPTH)
    if (size := len(json.dumps(metadata, ensure_ascii=False, allow_nan=False).encode())) > METADATA_BYTES:
        raise ValueError(f"takes {size} bytes as JSON; the limit is {METADATA_BYTES}")
    return metadata


def _check_value(value: object, depth: int, max_depth: int) -> None:
    if isinstance(value, str):
        require_storable(value)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError("holds a number that is not finite")
    elif isinstance(value, dict | list):
        if not depth:
            raise ValueError(f"is nested more than {max_depth} deep")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_value(item, depth - 1, max_depth)


def require_length(field: str, text: str, limit: int) -> None:
    """Raise MessageTooLong, naming `field`, if `text` has more than `limit` characters."""
    if len(text) > limit:
        raise MessageTooLong(f"{field}: it has {len(text)} characters; the limit is {limit}.")


def repair_text(text: str) -> str:
    """Make any text storable: join split surrogate pairs, and replace what remains with U+FFFD."""
    if not _UNSTORABLE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\x00", "\ufffd")


def digest(text: str) -> str:
    """A short hash of `text`, in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def without_secrets(url: str) -> str:
    """An address that may be shown: it has no login and no query."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def title_from(message: str) -> str:
    """A session's default title: the start of `message`, on one line."""
    line = " ".join(message.split(maxsplit=TITLE_CHARS)[:TITLE_CHARS])
    return line if len(line) <= TITLE_CHARS else line[: TITLE_CHARS - 1].rstrip() + "…"


def without_spaces(text: str) -> str:
    """A reply in the form that is compared when a client sends it again, since clients change its white space."""
    return "".join(text.split())


def excerpt(texts: Sequence[str], search: str, chars: int = 100) -> str:
    """The part of one of these texts around a word of the search. Failing that, a word's beginning will do."""
    words = search.split()
    for wanted in (*words, *(it[:4] for it in words), *(it[:2] for it in words), ""):
        for text in filter(None, texts):
            if found := re.search(re.escape(wanted), text, re.IGNORECASE):
                start = max(0, found.start() - chars // 5)
                return (
                    "…" * bool(start)
                    + " ".join(text[start : start + chars].split())
                    + "…" * (start + chars < len(text))
                )
    return ""
