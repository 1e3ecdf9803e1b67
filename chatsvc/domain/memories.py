"""Saved memories: short notes about a user that go into each of their prompts."""

import unicodedata
from dataclasses import dataclass
from datetime import datetime

MAX_MEMORY_CHARS = 500
MAX_MEMORIES = 100
MEMORY_ID = "mem_[0-9a-f]{16}"
# The name of the built-in tool with which the model saves one.
REMEMBER = "remember"


@dataclass(frozen=True)
class Memory:
    """One note. If the model saved it, `session_id` and `turn` say where."""

    id: str
    user: str
    text: str
    created_at: datetime
    updated_at: datetime
    session_id: str | None = None
    turn: int | None = None


def wording(text: str) -> str:
    """Texts with the same wording are one memory. They may differ in case, in spacing and in a closing full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".!。 ") or text
