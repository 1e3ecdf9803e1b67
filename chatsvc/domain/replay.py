"""What a replay finds for one turn, its totals, and what a saved case expects."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from chatsvc.domain.parts import Content
from chatsvc.domain.turns import Failure, FinishReason, Usage
from chatsvc.domain.validation import Text

SuiteName = Annotated[str, Field(pattern=r"^\w[\w .-]{0,63}$")]
Change = Literal["failed", "schema", "hand_over", "tools", "arguments", "cut_off", "citations", "reply"]
Verdict = Literal["candidate", "original", "tie", "undecided"]
_Texts = Annotated[list[Annotated[Text, Field(min_length=1, max_length=1000)]], Field(max_length=50)]


class Expectations(BaseModel):
    """What a turn must do to pass. Texts are compared whatever their case."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    calls: _Texts = []
    """Names of tools."""
    does_not_call: _Texts = []
    has: _Texts = []
    """Texts that the reply must hold."""
    lacks: _Texts = []
    cites: _Texts = []
    """IDs of sources."""


@dataclass(frozen=True)
class Case:
    """A turn in a suite. It only refers to the turn, and so goes when that is erased."""

    session_id: str
    turn: int
    expectations: Expectations


@dataclass(frozen=True)
class Result:
    """What is stored of one replayed turn. The original is not copied."""

    content: Content = ()
    opening: bool = False
    finish_reason: FinishReason | None = None
    error: Failure | None = None
    ended_early: bool = False  # it made a call for which no result is on record
    skipped: str | None = None  # why it could not be replayed
    usage: Usage = field(default_factory=Usage)
    cost: float | None = None
    original_cost: float | None = None
    judge_cost: float = 0
    first_token_ms: int | None = None
    duration_ms: int | None = None
    changes: tuple[Change, ...] = ()
    verdict: Verdict | None = None  # it is model-labelled
    failures: tuple[str, ...] = ()  # of its case's expectations


@dataclass
class SideTotals:
    """Sums over the originals, or over the candidates. The times are of turns where both sides have one."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    reply_tokens: int = 0
    cost: float | None = 0
    mean_first_token_ms: float | None = None
    mean_duration_ms: float | None = None

    def add(self, usage: Usage, cost: float | None) -> None:
        """Count one turn. One that has no price leaves the sum unknown."""
        self.prompt_tokens += usage.prompt_tokens
        self.cached_tokens += usage.cached_tokens
        self.reply_tokens += usage.reply_tokens
        self.cost = None if cost is None or self.cost is None else self.cost + cost


@dataclass
class Totals:
    """The summary of a replay. `turns` were selected, and `replayed` of them have an answer or an error."""

    turns: int = 0
    replayed: int = 0
    skipped: int = 0
    changed: int = 0
    failed_cases: int = 0
    changes: dict[Change, int] = field(default_factory=Counter)
    model_labelled_verdicts: dict[Verdict, int] = field(default_factory=Counter)
    original: SideTotals = field(default_factory=SideTotals)
    candidate: SideTotals = field(default_factory=SideTotals)
    judge_cost: float = 0


@dataclass(frozen=True)
class Replay:
    """One run of `chatsvc replay`, with any continuations. `summary` is as of when it last stopped."""

    id: str
    name: str
    created_at: datetime
    finished_at: datetime | None = None
    summary: Totals | None = None
