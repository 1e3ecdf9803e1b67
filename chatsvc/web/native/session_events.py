"""Writes all that happens in a session as server-sent events."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from flask import Response
from pydantic import Field, RootModel

from chatsvc.domain import sessions, turns
from chatsvc.domain.events import ChangeId, SessionChanged, SessionDeleted, SessionEvent, TurnChanged
from chatsvc.domain.turns import MAX_TURN_NUMBER
from chatsvc.web import openapi, sse
from chatsvc.web.context import caller, service
from chatsvc.web.inputs import Parameters
from chatsvc.web.native.schema import Schema
from chatsvc.web.native.schemas import Session, Turn


class SessionStateEvent(Schema):
    """The session as it now is. It follows every group of changes, and begins a stream that is not resumed."""

    id: str
    event: Literal["session"]
    data: Session


class TurnChangeEvent(Schema):
    """A turn that is new or has changed, as it now is."""

    id: str
    event: Literal["turn"]
    data: Turn


class DeletionEvent(Schema):
    """The session is gone. It is the last event."""

    event: Literal["deleted"]
    data: dict[str, str]


class LiveEvent(RootModel[SessionStateEvent | TurnChangeEvent | DeletionEvent]):
    """An event of a session, with its `data` parsed."""


class Listening(Parameters):
    """The header that resumes a session's events."""

    last_event_id: str | None = Field(None, alias="Last-Event-ID", pattern=r"^([0-9]{1,18}(\.[0-9]{1,9})?)?$")
    """The ID of the last event received. Unset: from now on."""


LIVE_EVENTS = openapi.stream_of(LiveEvent)


def stream_session(session: sessions.Session, header: Listening, show: Callable[[turns.Turn], turns.Turn]) -> Response:
    """The events of a session that the caller may read. `show` gives what they may see of a turn."""
    after = ChangeId(*map(int, header.last_event_id.split("."))) if header.last_event_id else None
    return sse.stream(_encode(service().listeners.listen(caller(), session, after), show))


def _encode(events: Iterable[SessionEvent], show: Callable[[turns.Turn], turns.Turn]) -> Iterator[str]:
    for event in events:
        match event:
            case TurnChanged(change_id, turn):
                shown = Turn.model_validate(show(turn))
                yield sse.event(shown.model_dump(mode="json"), "turn", _id(change_id))
            case SessionChanged(change_id, session):
                yield sse.event(Session.model_validate(session).model_dump(mode="json"), "session", _id(change_id))
            case SessionDeleted():
                yield sse.event({}, "deleted")
            case _:
                yield sse.HEARTBEAT


def _id(change_id: ChangeId) -> str:
    return str(change_id.change) if change_id.turn == MAX_TURN_NUMBER else f"{change_id.change}.{change_id.turn}"
