"""A prompt as references to its parts: small enough to keep with every turn, and enough to rebuild it exactly."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from datetime import date
from typing import Literal

from pydantic import TypeAdapter

from chatsvc.domain import Summary, Turn
from chatsvc.prompts.assembly import Breakdown, Prompt
from chatsvc.prompts.frame import Exchange, FollowUp, Frame, Parts, Passage


@dataclass(frozen=True)
class Recipe:
    frame: str
    budget: int
    tokens: int
    breakdown: tuple[int, int, int, int, int]
    window: tuple[tuple[int, int], ...] = ()  # runs of turn numbers, first and last
    summary: int | None = None
    passages: tuple[tuple[int, Literal["message", "reply"], int, int, date], ...] = ()
    follow_up: FollowUp | None = None

    @classmethod
    def of(cls, prompt: Prompt) -> "Recipe":
        parts = prompt.parts
        return cls(
            frame=prompt.frame.digest,
            budget=prompt.budget,
            tokens=prompt.tokens,
            breakdown=astuple(prompt.breakdown),
            window=_runs([turn.number for turn in parts.window]),
            summary=parts.summary.through if parts.summary else None,
            passages=tuple((p.number, p.side, p.start, p.end, p.day) for p in parts.passages),
            follow_up=parts.follow_up,
        )

    @property
    def window_numbers(self) -> list[int]:
        return [number for first, last in self.window for number in range(first, last + 1)]

    @property
    def turn_numbers(self) -> set[int]:
        return {*self.window_numbers, *(passage[0] for passage in self.passages)}

    def rebuild(self, turn: Turn, frame: Frame, summary: Summary | None, turns: Mapping[int, Exchange]) -> Prompt:
        passages = [
            Passage(number, side, start, end, day, getattr(turns[number], side)[start:end])
            for number, side, start, end, day in self.passages
        ]
        window = [turns[number] for number in self.window_numbers]
        parts = Parts(turn.message, turn.opening, summary, window, passages, self.follow_up)
        return Prompt(frame, parts, *frame.write(parts), self.tokens, self.budget, Breakdown(*self.breakdown))


_RECIPES = TypeAdapter(list[Recipe])


def dump_recipes(prompts: Sequence[Prompt]) -> str | None:
    """One recipe for each request of a turn: the first, then continuations and corrections."""
    return write_recipes([Recipe.of(prompt) for prompt in prompts])


def write_recipes(recipes: list[Recipe]) -> str | None:
    return _RECIPES.dump_json(recipes, exclude_defaults=True).decode() if recipes else None


def load_recipes(text: str) -> list[Recipe]:
    return _RECIPES.validate_json(text)


def _runs(numbers: Sequence[int]) -> tuple[tuple[int, int], ...]:
    runs: list[tuple[int, int]] = []
    for number in numbers:
        first = runs.pop()[0] if runs and runs[-1][1] == number - 1 else number
        runs.append((first, number))
    return tuple(runs)
