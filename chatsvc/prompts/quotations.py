"""Turns references back into the text that they quote."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from chatsvc.domain.parts import Content, ToolResult
from chatsvc.domain.quotes import Reference, unless_changed
from chatsvc.prompts.inputs import HistoryTurn, Passage

# Past prompts are rebuilt with these words.
_SPEAKERS = {"message": "user", "reply": "you", "tools": "tool"}


class Quoted(NamedTuple):
    """What some references point to, as far as that still exists."""

    turns: dict[tuple[str | None, int], HistoryTurn]  # by session ID and number
    memories: dict[str, str]  # their texts, by ID

    def text(self, reference: Reference) -> str:
        """The text that was quoted, or `ERASED`."""
        side: str = getattr(self.turns.get(reference[:2]), reference.side, "")
        return unless_changed(side[reference.start : reference.end], reference.checksum)

    def passage(self, reference: Reference) -> Passage:
        """The passage that was quoted."""
        session_id, number, side, start, end, day, _ = reference
        return Passage(number, side, start, end, day, self.text(reference), session_id)

    def with_results(self, content: Content) -> Content:
        """A turn's parts as its own prompts hold them: a result that refers to passages has their text."""
        return tuple(
            replace(part, output=list(map(self._found, part.quotes)))
            if isinstance(part, ToolResult) and part.quotes
            else part
            for part in content
        )

    def _found(self, reference: Reference) -> dict[str, str]:
        turn = self.turns.get(reference[:2])
        speaker = "staff" if turn and turn.is_by_staff and reference.side == "reply" else _SPEAKERS[reference.side]
        return {"date": reference.day.isoformat(), "from": speaker, "text": self.text(reference)}


def references_in(content: Content) -> Iterator[Reference]:
    """The passages that the results among these parts refer to."""
    return (it for part in content if isinstance(part, ToolResult) for it in part.quotes)
