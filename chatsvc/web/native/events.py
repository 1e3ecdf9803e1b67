"""Writes a turn, whole or as server-sent events, with only what its caller may see."""

from collections.abc import Iterable, Iterator
from typing import Literal

from flask import Response
from pydantic import RootModel

from chatsvc.domain import turns
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.events import Delta, Done, Event, Heartbeat, PartDelta, PartSet, Position, Start
from chatsvc.turns.stream import TurnHandle, end_of
from chatsvc.turns.view import TurnView
from chatsvc.web import sse
from chatsvc.web.context import view
from chatsvc.web.native.parts import Part
from chatsvc.web.native.schema import Schema
from chatsvc.web.native.schemas import Turn

EventKind = Literal["text", "parts"]


class ReplyDelta(Schema):
    """More text of the reply."""

    text: str


class PartChange(Schema):
    """A new part, or a tool call whose state has changed."""

    index: int
    part: Part


class PartGrowth(ReplyDelta):
    """More text of the last part."""

    index: int


class _Event(Schema):
    id: str
    """Send it as `Last-Event-ID` to resume the stream after this event."""


class TurnStateEvent(_Event):
    """The first event of a stream, or its last."""

    event: Literal["start", "done"]
    data: Turn


class DeltaEvent(_Event):
    """An event of a stream of text."""

    event: Literal["delta"]
    data: ReplyDelta


class PartEvent(_Event):
    """An event of a stream of parts."""

    event: Literal["part"]
    data: PartChange


class PartDeltaEvent(_Event):
    """An event of a stream of parts."""

    event: Literal["part_delta"]
    data: PartGrowth


class TurnEvent(RootModel[TurnStateEvent | DeltaEvent | PartEvent | PartDeltaEvent]):
    """An event of a turn, with its `data` parsed."""


def shown(turn: turns.Turn) -> Turn:
    """A turn as the caller may see it."""
    return Turn.model_validate(view().turn(turn))


def stream(handle: TurnHandle, kind: EventKind, last_event_id: int | str | None = None) -> Response:
    """The events of a turn, from the start or after the one with this ID. A stream of parts has IDs with a dot."""
    its_view = view()
    if isinstance(last_event_id, str):
        kind = "parts"
        events = handle.part_events(Position(*map(int, last_event_id.split("."))), view=its_view)
    elif kind == "text":
        events = handle.events(last_event_id)
    elif last_event_id:
        raise InvalidRequest("Last-Event-ID: it is from a stream of text, and cannot resume one of parts.")
    else:
        events = handle.part_events(view=its_view)
    return sse.stream(_encode(events, its_view, as_parts=kind == "parts"))


def _encode(events: Iterable[Event], its_view: TurnView, *, as_parts: bool) -> Iterator[str]:
    for event in events:
        match event:
            case Delta(text, end):
                yield sse.event({"text": text}, "delta", end)
            case PartDelta(index, text, position):
                yield sse.event({"index": index, "text": text}, "part_delta", _id(position))
            case PartSet(position=position):
                yield sse.event(PartChange.model_validate(event).model_dump(mode="json"), "part", _id(position))
            case Start(turn) | Done(turn):
                turn = its_view.turn(turn)
                name, event_id = "start" if isinstance(event, Start) else "done", len(turn.reply)
                data = Turn.model_validate(turn).model_dump(mode="json")
                yield sse.event(data, name, _id(end_of(turn.parts)) if as_parts else event_id)
            case Heartbeat():
                yield sse.HEARTBEAT


def _id(position: Position) -> str:
    return f"{position.parts}.{position.offset}"
