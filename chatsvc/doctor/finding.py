from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A failure's text says what to change, and a skipped check's says why."""

    verdict: Literal["ok", "skip", "FAIL"]
    text: str
