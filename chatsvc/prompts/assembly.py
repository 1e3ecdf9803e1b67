"""Fits the system text, summary, window, recalled passages and new message into a token budget."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from chatsvc.domain import Message, Summary
from chatsvc.errors import MessageTooLong
from chatsvc.prompts.frame import Exchange, Frame, Parts, Passage
from chatsvc.prompts.meter import Meter
from chatsvc.prompts.window import WindowPolicy, choose_window

# Once this many passages have not fitted, counting the rest is not worth its time.
MOST_MISSES = 10


@dataclass(frozen=True)
class History:
    """What a session brings to its next prompt: the turns from number `start` on, and notes on earlier ones."""

    start: int = 1
    turns: Sequence[Exchange] = ()
    summary: Summary | None = None


@dataclass(frozen=True)
class Breakdown:
    """A prompt's tokens, by what they were spent on. The template's framing counts towards each part."""

    system: int
    summary: int
    window: int
    recall: int
    message: int


@dataclass(frozen=True)
class Prompt:
    frame: Frame
    parts: Parts
    messages: Sequence[Message]
    text: str | None
    tokens: int
    budget: int
    breakdown: Breakdown


# Given the number of the window's first turn, or None for an empty window, finds earlier passages, best first.
Recall = Callable[[int | None], Iterable[Passage]]


@dataclass(frozen=True)
class Assembler:
    frame: Frame
    meter: Meter
    budget: int
    policy: WindowPolicy

    def require_fit(self, question: Parts) -> int:
        """The size of the prompt that holds only the system text and `question`. Neither is ever cut."""
        tokens = self._measure(question)
        if tokens > self.budget:
            raise MessageTooLong(
                f"With the system text, the message takes {tokens} tokens; the budget is {self.budget}."
            )
        return tokens

    def assemble(self, question: Parts, history: History, recall: Recall | None = None) -> Prompt:
        """When space is short, recall goes first, then old turns, then the summary."""
        bare = self.require_fit(question)
        parts, fixed = self._with_summary(question, bare, history.summary)
        parts = replace(parts, window=self._window(history, self.budget - fixed))
        if recall and self.policy.recall_tokens:
            spare = self.budget - fixed - self._window_tokens(parts.window)
            found = recall(parts.window[0].number if parts.window else None)
            parts = replace(parts, passages=self._passages(found, min(spare, self.policy.recall_tokens)))
        # Tokens can merge or split where parts meet, so the whole has the last word.
        while True:
            messages, text = self.frame.write(parts)
            tokens = self.meter.prompt(messages, text, parts.window, self.frame.day)
            if tokens <= self.budget:
                return Prompt(
                    self.frame, parts, messages, text, tokens, self.budget, self._split(parts, bare, fixed, tokens)
                )
            parts = replace(parts, passages=parts.passages[:-1]) if parts.passages else _without_oldest(parts)

    def settle(self, history: History) -> History:
        """Makes a jump now if any next message would, so that its summary can be ready in time."""
        empty = Parts("")
        _, fixed = self._with_summary(empty, self._measure(empty), history.summary)
        window = self._window(history, self.budget - fixed)
        if len(window) == len(history.turns):
            return history
        return replace(history, start=window[0].number if window else history.turns[-1].number + 1, turns=window)

    def _measure(self, parts: Parts) -> int:
        return self.meter.prompt(*self.frame.write(parts), parts.window, self.frame.day)

    def _with_summary(self, question: Parts, bare: int, summary: Summary | None) -> tuple[Parts, int]:
        if summary and (tokens := self._measure(noted := replace(question, summary=summary))) <= self.budget:
            return noted, tokens
        return question, bare

    def _window(self, history: History, room: int) -> Sequence[Exchange]:
        limits = self.policy.limits(room, has_past=history.start > 1)
        return choose_window(history.turns, limits, self.meter.turn_framing)

    def _window_tokens(self, window: Sequence[Exchange]) -> int:
        return sum(turn.tokens + self.meter.turn_framing for turn in window)

    def _passages(self, candidates: Iterable[Passage], room: int) -> list[Passage]:
        chosen: list[Passage] = []
        misses = 0
        room -= self.meter.count(self.frame.recall_fence)
        for passage in candidates:
            heading = "" if any(other.day == passage.day for other in chosen) else f"[{passage.day}]\n"
            cost = self.meter.count(f"{heading}{self.frame.quoted(passage)}\n")
            if cost <= room:
                chosen.append(passage)
                room -= cost
            elif (misses := misses + 1) == MOST_MISSES:
                break
        return chosen

    def _split(self, parts: Parts, bare: int, fixed: int, total: int) -> Breakdown:
        system = min(bare, self.meter.count(self.frame.system))
        history = max(0, total - fixed)
        recall = min(history, self.meter.count(self.frame.recall_text(parts.passages))) if parts.passages else 0
        return Breakdown(system, fixed - bare, history - recall, recall, bare - system)


def _without_oldest(parts: Parts) -> Parts:
    return replace(parts, window=parts.window[1:])
