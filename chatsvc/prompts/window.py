"""Decides which turns stay in the window.

Model servers cache the unchanged beginning of a prompt, and dropping one turn each time would defeat that. So the
window keeps its first turn until it exceeds a limit, and is then trimmed to about half its size at once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from chatsvc.prompts.inputs import HistoryTurn

# Once turns have left the window, this share of its room is kept free, or recall would never have any.
# That does not apply to a window of only a few turns, which matter more than recall.
RECALL_RESERVE = 0.15
RESERVE_AFTER_TURNS = 4
# A question about what has left the window may take up to this share of the window's room, but never its last turn.
MAX_RECALL_SHARE = 0.7


@dataclass(frozen=True)
class WindowLimit:
    """A window exceeds this limit if it has both more than `turns` turns and more than `tokens` tokens."""

    turns: int = 0
    tokens: float = 0

    def is_exceeded(self, turns: int, tokens: int) -> bool:
        """Whether a window of this size exceeds the limit."""
        return turns > self.turns and tokens > self.tokens

    def halved(self) -> "WindowLimit":
        """The size that a window is trimmed to."""
        return WindowLimit(self.turns // 2, self.tokens / 2)


@dataclass(frozen=True)
class WindowPolicy:
    """A profile's settings for the size of its window."""

    max_turns: int = 0
    summarise_after: WindowLimit | None = None
    recall_tokens: int = 0
    sent_turns: int = 0  # the client has sent this many of the newest turns itself, and expects the model to see them

    def limits(self, room: int, *, has_older_turns: bool, for_recall: int = 0) -> list[WindowLimit]:
        """All the limits on a window for which the budget leaves `room` tokens, of which recall asks `for_recall`."""
        own = [WindowLimit(self.max_turns, -math.inf) if self.max_turns else None, self.summarise_after]
        # A window is trimmed to half of a limit, and that half must still hold the turns that were sent.
        limits = [replace(limit, turns=max(limit.turns, 2 * self.sent_turns)) for limit in own if limit]
        limits.append(WindowLimit(tokens=room))
        if self.recall_tokens and has_older_turns:
            limits.append(WindowLimit(RESERVE_AFTER_TURNS, room - min(self.recall_tokens, room * RECALL_RESERVE)))
        if for_recall:
            limits.append(WindowLimit(1, room - min(for_recall, self.recall_tokens, room * MAX_RECALL_SHARE)))
        return limits


def choose_window(
    turns: Sequence[HistoryTurn], limits: Sequence[WindowLimit], turn_overhead: int
) -> Sequence[HistoryTurn]:
    """All of `turns` if they exceed no limit. Otherwise the newest of them, up to half a limit plus one turn."""
    total = sum(turn.tokens + turn_overhead for turn in turns)
    if not any(limit.is_exceeded(len(turns), total) for limit in limits):
        return turns
    halves = [limit.halved() for limit in limits]
    kept = tokens = 0
    for turn in reversed(turns):
        cost = turn.tokens + turn_overhead
        if any(half.is_exceeded(kept, tokens) for half in halves) or any(
            it.is_exceeded(kept + 1, tokens + cost) for it in limits
        ):
            break
        kept, tokens = kept + 1, tokens + cost
    return turns[len(turns) - kept :]
