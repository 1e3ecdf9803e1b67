"""References to passages of turns. Whatever quotes another turn stores these and not its text, so erasure is whole."""

import zlib
from datetime import date
from typing import Literal, NamedTuple

Side = Literal["message", "reply", "tools"]
SIDES: tuple[Side, ...] = ("message", "reply", "tools")
ERASED = "[erased]"


class Reference(NamedTuple):
    """Characters `start` to `end` of one side of a turn. With no `session_id`, it is of the session that quotes it."""

    session_id: str | None
    number: int
    side: Side
    start: int
    end: int
    day: date
    checksum: int


def checksum(text: str) -> int:
    """It is short, so that it cannot confirm a guess at an erased text."""
    return zlib.crc32(text.encode()) & 0xFFFF


def unless_changed(text: str | None, expected: int) -> str:
    """The text if it has this checksum, and otherwise `ERASED`."""
    return text if text and checksum(text) == expected else ERASED
