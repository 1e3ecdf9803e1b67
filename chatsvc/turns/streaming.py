"""Turns the successive states of a turn into events. They are the same on every worker, so a stream can move."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from chatsvc.domain.events import Delta, Event, PartDelta, PartSet, Position
from chatsvc.domain.parts import CallState, Content, Part, TextPart, ToolCall, files_of, open_calls, reply_of
from chatsvc.domain.turns import Turn


class ReplyEvents:
    """The visible answer alone, as one growing text."""

    def __init__(self, after: int = 0) -> None:
        self._sent = after

    def since_last(self, content: Content) -> Iterator[Event]:
        """Yield what is new in `content`."""
        if len(reply := reply_of(content)) > self._sent:
            yield Delta(reply[self._sent :], len(reply))
            self._sent = len(reply)


class PartEvents:
    """Every part. Parts are only ever added, except that the last one's text grows and a call's state changes."""

    def __init__(self, turn: Turn, after: Position | None, *, with_reasoning: bool) -> None:
        self._message = replace(turn, content=()).parts
        self._hidden = ("model_state",) if with_reasoning else ("model_state", "reasoning")
        self._position = after or end_of([*self._message, *files_of(turn.content)])
        self._states: dict[str, CallState] = {}

    def since_last(self, content: Content) -> Iterator[Event]:
        """Yield what is new in `content`."""
        parts = [*self._message, *(part for part in content if part.type not in self._hidden)]
        count, offset = self._position
        if len(parts) < count:
            return  # it is an older state than the client's, such as one that was saved to SQL a moment ago
        # A call's state is final once its result is there. A client that resumes may have missed any other's change.
        for call in open_calls(parts[:count]):
            if self._states.get(call.id) != call.state:
                self._states[call.id] = call.state
                yield PartSet(parts.index(call), call, self._position)
        if count and isinstance(last := parts[count - 1], TextPart) and len(last.text) > offset:
            self._position = Position(count, len(last.text))
            yield PartDelta(count - 1, last.text[offset:], self._position)
        for index, part in enumerate(parts[count:], count):
            self._position = end_of(parts[: index + 1])
            if isinstance(part, ToolCall):
                self._states[part.id] = part.state
            yield PartSet(index, part, self._position)


def end_of(parts: Sequence[Part]) -> Position:
    """The position of a client that has all of these parts."""
    return Position(len(parts), len(parts[-1].text) if parts and isinstance(parts[-1], TextPart) else 0)
