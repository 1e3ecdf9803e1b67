"""Decides which turns stay in the window.

Model servers cache the unchanged beginning of a prompt, and dropping one turn each time would defeat that. So the
window keeps its first turn until it exceeds a limit, and is then trimmed to about half its size at once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from chatsvc.prompts.inputs import History, HistoryTurn, image_bytes

# Once turns have left the window, this share of its room is kept free, or recall would never have any.
# That does not apply to a window of only a few turns, which matter more than recall.
RECALL_RESERVE = 0.15
RESERVE_AFTER_TURNS = 4
# A question about what has left the window may take up to this share of the window's room, but never its last turn.
MAX_RECALL_SHARE = 0.7
# While its summary is being written, a window may grow to this many times the size at which it is trimmed.
WAITING_FACTOR = 1.25
_TOKENS, _CONTENT = attrgetter("tokens"), attrgetter("content")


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
    # Trimmed turns stay, if there is room, until the summary has them. Then the prompt's start changes only once.
    waits_for_summary: bool = False
    image_bytes: float = math.inf  # for all the images in a prompt
    digest_tokens: int = 0

    def limits(self, room: int, digest: int, *, has_older_turns: bool, for_recall: int = 0) -> list[WindowLimit]:
        """All the limits on a window that shares `room` tokens with a digest, and with what recall asks for."""
        room, summarise_after = room - digest, self.summarise_after
        if summarise_after and self.waits_for_summary:  # the digest must not use up the room to wait in
            summarise_after = replace(summarise_after, tokens=summarise_after.tokens - digest)
        own = [WindowLimit(self.max_turns, -math.inf) if self.max_turns else None, summarise_after]
        # A window is trimmed to half of a limit, and that half must still hold the turns that were sent.
        limits = [replace(limit, turns=max(limit.turns, 2 * self.sent_turns)) for limit in own if limit]
        limits.append(WindowLimit(tokens=room))
        if self.recall_tokens and has_older_turns:
            limits.append(WindowLimit(RESERVE_AFTER_TURNS, room - min(self.recall_tokens, room * RECALL_RESERVE)))
        if for_recall:
            limits.append(WindowLimit(1, room - min(for_recall, self.recall_tokens, room * MAX_RECALL_SHARE)))
        return limits

    def while_waiting(self) -> "WindowPolicy":
        """The policy for a window whose first turns are only there until the summary has them."""
        limit = self.summarise_after
        return replace(self, summarise_after=limit and replace(limit, tokens=WAITING_FACTOR * limit.tokens))


@dataclass(frozen=True)
class WindowChooser:
    """Chooses the window for one prompt, which has `room` tokens for it and `image_room` bytes for its images."""

    policy: WindowPolicy
    room: int
    image_room: float
    turn_overhead: int
    abridge: Callable[[HistoryTurn], HistoryTurn]
    for_recall: int = 0
    digest: int = 0  # of `room`
    digest_room: int = 0  # what the digest may grow to if the window is trimmed

    def choose(self, history: History) -> Sequence[HistoryTurn]:
        """As many of the newest turns as the policy keeps. Images and long results go before any turn does."""
        limits = self._limits(self.policy, history, self.digest)
        trimmed = history.turns[: history.trimmed]
        turns = self._abridged(history.turns[len(trimmed) :], limits)
        window = self._newest(turns, limits, history)
        if len(window) < self.policy.sent_turns:
            sent = [*trimmed, *turns][-self.policy.sent_turns :]
            window = sent if self._fits(sent, [WindowLimit(tokens=self.room - self.digest)]) else window
        if self.policy.waits_for_summary and len(window) < len(history.turns):
            waiting = [turn for turn in (*trimmed, *turns) if turn.number > history.summarised]
            looser = self._limits(self.policy.while_waiting(), history, self.digest)
            if len(waiting) > len(window) and self._fits(waiting, looser):
                return waiting
        return window

    def _limits(self, policy: WindowPolicy, history: History, digest: int) -> list[WindowLimit]:
        return policy.limits(self.room, digest, has_older_turns=history.start > 1, for_recall=self.for_recall)

    def _newest(
        self, turns: Sequence[HistoryTurn], limits: Sequence[WindowLimit], history: History
    ) -> Sequence[HistoryTurn]:
        """All of `turns` if they exceed no limit. Otherwise the newest of them, up to half of a limit plus a turn."""
        total = window_tokens(turns, self.turn_overhead)
        if not any(limit.is_exceeded(len(turns), total) for limit in limits):
            return turns
        halves = [limit.halved() for limit in self._limits(self.policy, history, self.digest_room)]
        kept = tokens = 0
        for turn in reversed(turns):
            cost = turn.tokens + self.turn_overhead
            if any(half.is_exceeded(kept, tokens) for half in halves) or any(
                it.is_exceeded(kept + 1, tokens + cost) for it in limits
            ):
                break
            kept, tokens = kept + 1, tokens + cost
        return turns[len(turns) - kept :]

    def _abridged(self, turns: Sequence[HistoryTurn], limits: Sequence[WindowLimit]) -> Sequence[HistoryTurn]:
        """Abridge the oldest turns of a window that is too large, until it has room to grow again."""
        limits = [limit for limit in limits if limit.tokens > 0]  # abridging is no help with a number of turns
        if not any(map(_CONTENT, turns)) or self._fits(turns, limits):
            return turns
        turns, halves = list(turns), [limit.halved() for limit in limits]
        for index, turn in enumerate(turns[:-1]):
            if turn.content and not turn.is_abridged:
                if self._fits(turns, halves, image_share=0.5):
                    return turns
                turns[index] = self.abridge(turn)
        # The next message is most often about the last turn. Its results stay as long as it fits by itself.
        weighed = turns if image_bytes(turns[-1].content) else turns[-1:]
        if not self._fits(weighed, [WindowLimit(tokens=self.room - self.digest)]):
            turns[-1] = self.abridge(turns[-1])
        return turns

    def _fits(self, turns: Sequence[HistoryTurn], limits: Sequence[WindowLimit], image_share: float = 1) -> bool:
        tokens = window_tokens(turns, self.turn_overhead)
        images = sum(image_bytes(turn.content) for turn in turns if turn.content and not turn.is_abridged)
        return images <= image_share * self.image_room and not any(it.is_exceeded(len(turns), tokens) for it in limits)


def window_tokens(turns: Sequence[HistoryTurn], turn_overhead: int) -> int:
    """What these turns take of a prompt."""
    return sum(map(_TOKENS, turns)) + turn_overhead * len(turns)
