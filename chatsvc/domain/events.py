"""The events of a turn's stream, which every protocol translates into its own, and those of a whole session."""

from dataclasses import dataclass
from typing import NamedTuple

from chatsvc.domain.parts import Part
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import MAX_TURN_NUMBER, Turn


class Position(NamedTuple):
    """How much of a turn's parts a client has: `parts` of them, and `offset` code points of the last one's text."""

    parts: int
    offset: int


@dataclass(frozen=True)
class Start:
    """The message is stored, and the turn is running or queued."""

    turn: Turn


@dataclass(frozen=True)
class Delta:
    """More text of the reply."""

    text: str
    end: int  # the offset in the reply just after `text`, in code points


@dataclass(frozen=True)
class PartSet:
    """A new part, or a tool call whose state has changed."""

    index: int
    part: Part
    position: Position


@dataclass(frozen=True)
class PartDelta:
    """More text of the last part."""

    index: int
    text: str
    position: Position


@dataclass(frozen=True)
class Heartbeat:
    """Nothing has happened for a while. Sending this keeps proxies from closing the connection."""


@dataclass(frozen=True)
class Done:
    """The turn has ended, with whatever status, or is waiting for the client. It is the last event."""

    turn: Turn


# A stream has either Delta, or PartSet and PartDelta.
Event = Start | Delta | PartSet | PartDelta | Heartbeat | Done


class ChangeId(NamedTuple):
    """How much of a session's changes a listener has: those before `change`, and that one up to turn number `turn`."""

    change: int
    turn: int = MAX_TURN_NUMBER


@dataclass(frozen=True)
class TurnChanged:
    """A turn is new, or has changed."""

    id: ChangeId
    turn: Turn


@dataclass(frozen=True)
class SessionChanged:
    """The session as it is after the changes so far."""

    id: ChangeId
    session: Session


@dataclass(frozen=True)
class SessionDeleted:
    """The session is gone, or is no longer the listener's. It is the last event."""


SessionEvent = TurnChanged | SessionChanged | SessionDeleted | Heartbeat
