"""What a request can mean for the record. Planning only reads, so a plan that comes too late is just made again."""

from collections.abc import Sequence
from dataclasses import dataclass

from chatsvc.domain.approvals import Lapse
from chatsvc.domain.parts import ToolCall
from chatsvc.domain.requests import TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.tools import Answers
from chatsvc.domain.turns import PastTurn, Turn


@dataclass(frozen=True)
class Append:
    """Add the request's `history` and then its turn to a session. With `request.replaces`, the turn is an edit."""

    session: Session
    request: TurnRequest
    is_pinned: bool = False  # no other turn may be added first, or the plan no longer holds
    is_queued: bool = False
    closes: tuple[Turn, Turn] | None = None  # a waiting turn that gives way: as it was read, and as it is to end


@dataclass(frozen=True)
class Fork:
    """Copy a session up to turn number `after`, and add the request's `history` and its turn to the copy."""

    session: Session
    request: TurnRequest
    after: int


@dataclass(frozen=True)
class Create:
    """Make a session from `copies` of the user's own turns, the request's `history`, and its turn."""

    request: TurnRequest
    copies: Sequence[PastTurn] = ()


@dataclass(frozen=True)
class Resume:
    """Run a stored turn further, with these answers to its calls. Any `request` brings the options for that."""

    session: Session
    turn: Turn
    answers: Answers
    request: TurnRequest | None = None


@dataclass(frozen=True)
class Repeat:
    """The request has taken effect already, so it shares this turn."""

    session: Session
    turn: Turn


@dataclass(frozen=True)
class Stop:
    """Cancel these turns, and plan again. `then` is checked first, so that a request which is refused stops nothing."""

    session: Session
    turns: Sequence[Turn]
    then: Append | Fork | Create


@dataclass(frozen=True)
class Wait:
    """Wait until this turn has stopped running, and plan again."""

    session: Session
    turn: Turn


@dataclass(frozen=True)
class SetAside:
    """End the session's turn that is waiting or has lost its worker, with its requests left open, and plan again."""

    session: Session


@dataclass(frozen=True)
class Settle:
    """Add a turn that has the outcome of these deferred calls of an earlier one."""

    session: Session
    turn: Turn
    calls: Sequence[ToolCall]
    outcome: Answers | Lapse


Plan = Append | Fork | Create | Resume | Repeat | Stop | Wait | SetAside | Settle
