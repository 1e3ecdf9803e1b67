"""Decides which turns stay in the window.

Model servers reuse their work on a prompt's unchanged beginning. So the window keeps its start until it meets a limit,
and then gives up about half of itself at once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from chatsvc.prompts.frame import Exchange

# Once turns have left the window, it jumps a little early, or recall would never have room.
# A very short window is exempt: there, recall gives way.
RECALL_RESERVE = 0.15
RESERVE_AFTER_TURNS = 4


@dataclass(frozen=True)
class Limit:
    """Passed by a window that has both more than `turns` turns and more than `tokens` tokens."""

    turns: int = 0
    tokens: float = 0

    def passed(self, turns: int, tokens: int) -> bool:
        return turns > self.turns and tokens > self.tokens

    def halved(self) -> "Limit":
        return Limit(self.turns // 2, self.tokens / 2)


@dataclass(frozen=True)
class WindowPolicy:
    max_turns: int = 0
    summarise_after: Limit | None = None
    recall_tokens: int = 0

    def limits(self, room: int, *, has_past: bool) -> list[Limit]:
        limits = [Limit(tokens=room)]
        if self.max_turns:
            limits.append(Limit(self.max_turns, -math.inf))
        if self.summarise_after:
            limits.append(self.summarise_after)
        if self.recall_tokens and has_past:
            limits.append(Limit(RESERVE_AFTER_TURNS, room - min(self.recall_tokens, room * RECALL_RESERVE)))
        return limits


def choose_window(turns: Sequence[Exchange], limits: Sequence[Limit], framing: int) -> Sequence[Exchange]:
    """All of `turns` while they pass no limit; otherwise the newest of them, up to half a limit and one turn more."""
    total = sum(turn.tokens + framing for turn in turns)
    if not any(limit.passed(len(turns), total) for limit in limits):
        return turns
    halves = [limit.halved() for limit in limits]
    kept = tokens = 0
    for turn in reversed(turns):
        cost = turn.tokens + framing
        if any(half.passed(kept, tokens) for half in halves) or any(
            it.passed(kept + 1, tokens + cost) for it in limits
        ):
            break
        kept, tokens = kept + 1, tokens + cost
    return turns[len(turns) - kept :]
