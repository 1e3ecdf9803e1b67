"""The result of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CheckResult:
    """The text of a failure says what to change, and that of a skipped check says why it was skipped."""

    status: Literal["ok", "skip", "FAIL"]
    text: str
