"""Walks through a turn's events, so that each protocol only has to word what happens."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping

from flask import Response

from chatsvc.domain.events import Done, Event, Heartbeat, PartDelta, PartSet, Start
from chatsvc.domain.parts import Part, SourcePart, TextPart, ToolCall, ToolResult
from chatsvc.domain.turns import Turn
from chatsvc.turns.stream import TurnHandle
from chatsvc.web import sse
from chatsvc.web.adapter.answers import Answer
from chatsvc.web.context import view


class StreamAdapter(ABC):
    """Each method gives the protocol's events for one thing that happens. At most one text is open at a time.

    The stream begins with step `first_step`, since the client has the earlier ones from its earlier requests.
    """

    # Whether the stream leaves out all that follows the first step with calls for the client. See `Answer`.
    ends_at_callers_calls = True

    def __init__(self, handle: TurnHandle, first_step: int = 1) -> None:
        self.turn = handle.turn
        self.first_step = first_step
        self.sources: list[SourcePart] = []  # those that the turn has been given so far
        self._view = view()
        self._handle = handle
        self._step = 0
        self._last_step: int | None = None
        self._calls: dict[str, ToolCall] = {}
        self._text: TextPart | None = None  # the open text, as it began
        self._pieces: list[str] = []

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        """The response that streams the turn."""
        return sse.stream(self._encode(self._handle.part_events(view=self._view)), headers)

    @abstractmethod
    def start(self, turn: Turn) -> Iterable[str]:
        """The turn has begun."""

    def step_start(self, step: int) -> Iterable[str]:
        """A step has its first part, and any step before it is over."""
        return ()

    def text_start(self, part: TextPart) -> Iterable[str]:
        """A text, a refusal or reasoning begins. All of its text comes as deltas."""
        return ()

    @abstractmethod
    def text_delta(self, part: TextPart, text: str) -> Iterable[str]:
        """The open text grows."""

    def text_end(self, part: TextPart, whole: str, ended: Turn | None) -> Iterable[str]:
        """The open text grows no more. If that is because the turn has `ended`, the text may have been cut off."""
        return ()

    @abstractmethod
    def call(self, call: ToolCall) -> Iterable[str]:
        """The model has called a tool, whoever is to run it."""

    def result(self, call: ToolCall, result: ToolResult) -> Iterable[str]:
        """A call has its result. It may be one of the calls that this request has answered."""
        return ()

    @abstractmethod
    def finish(self, turn: Turn) -> Iterable[str]:
        """The turn has ended, or is waiting."""

    def _encode(self, events: Iterable[Event]) -> Iterator[str]:
        for event in events:
            match event:
                case PartDelta(text=text):
                    if self._text:
                        self._pieces.append(text)
                        yield from self.text_delta(self._text, text)
                case PartSet(part=part):
                    yield from self._part(part)
                case Start(turn):
                    yield from self.start(turn)
                case Done(turn):
                    yield from self._end_text(shown := self._view.turn(turn))
                    if notice := Answer(shown, self.first_step).stand_in_reply:
                        yield from self._output(TextPart(notice, step=self.first_step))
                        yield from self._end_text()
                    yield from self.finish(shown)
                case Heartbeat():
                    yield sse.HEARTBEAT

    def _part(self, part: Part) -> Iterator[str]:
        if isinstance(part, ToolCall):
            is_known, self._calls[part.id] = part.id in self._calls, part
            if is_known:
                return
        yield from self._end_text()
        if isinstance(part, SourcePart):
            self.sources.append(part)
        elif isinstance(part, ToolResult) and part.step >= self.first_step - 1:
            yield from self.result(self._calls[part.id], part)
        elif self.first_step <= part.step <= (self._last_step or part.step):
            yield from self._output(part)

    def _output(self, part: Part) -> Iterator[str]:
        if part.step > self._step:
            self._step = part.step
            yield from self.step_start(part.step)
        if isinstance(part, TextPart):
            self._text, self._pieces = part, [part.text]
            yield from self.text_start(part)
            yield from self.text_delta(part, part.text)
        elif isinstance(part, ToolCall):
            if part.by_caller and self.ends_at_callers_calls:
                self._last_step = part.step
            yield from self.call(part)

    def _end_text(self, ended: Turn | None = None) -> Iterator[str]:
        if part := self._text:
            self._text = None
            yield from self.text_end(part, "".join(self._pieces), ended)
