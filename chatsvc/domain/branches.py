"""The tree that edits make of a session's turns. The conversation is one path through it, called the current branch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class TurnLinks(NamedTuple):
    """How one turn is stored in relation to the others."""

    number: int
    replaces: int | None
    superseded_by: int | None
    parent: int | None


class TurnTree:
    """Knows each turn's parent: the turn just before it on its branch, or 0 for a first turn.

    Taking a turn stores no parent, because `replaces` and `superseded_by` imply it. Selecting an earlier version
    rewrites `superseded_by`, and so first stores what `parents_to_store` gives.
    """

    def __init__(self, turns: Sequence[TurnLinks]) -> None:
        self._turns = {turn.number: turn for turn in turns}
        self._stored_through = max((turn.number for turn in turns if turn.parent is not None), default=0)
        self._parents: dict[int, int] = {}
        for turn in turns:
            self._parents[turn.number] = self._parent_of(turn)

    @property
    def current(self) -> list[int]:
        """The turns on the current branch."""
        return [number for number, turn in self._turns.items() if turn.superseded_by is None]

    def path_to(self, number: int) -> list[int]:
        """The conversation as it stood just after this turn."""
        path = []
        while number in self._parents:
            path.append(number)
            number = self._parents[number]
        return path[::-1]

    def branch_of(self, number: int) -> list[int]:
        """The whole conversation as it stood when this turn was last part of it."""
        branch, left_for = self.path_to(number), self._turns[number].superseded_by
        for later, turn in self._turns.items():
            if self._parents[later] == branch[-1] and turn.superseded_by == left_for:
                branch.append(later)
        return branch

    def versions_of(self, number: int) -> list[int]:
        """This turn with its edits and regenerations, oldest first."""
        originals, versions = dict[int, int](), defaultdict[int, list[int]](list)
        for turn in self._turns.values():
            originals[turn.number] = original = originals.get(turn.replaces or 0, turn.number)
            versions[original].append(turn.number)
        return versions[originals.get(number, 0)]

    def parents_to_store(self) -> dict[int, int]:
        """The parents that are not simply the turn before. The last turn's marks how far they have been stored."""
        last = max(self._turns)
        return {
            number: parent
            for number, parent in self._parents.items()
            if number > self._stored_through and (parent != number - 1 or number == last)
        }

    def _parent_of(self, turn: TurnLinks) -> int:
        if turn.number <= self._stored_through:
            return turn.number - 1 if turn.parent is None else turn.parent
        if turn.replaces and self._turns[turn.replaces].superseded_by == turn.number:
            return self._parents[turn.replaces]
        # The last turn that was still current when this one began.
        earlier = (self._turns[number] for number in range(turn.number - 1, 0, -1))
        return next((it.number for it in earlier if not it.superseded_by or it.superseded_by > turn.number), 0)
