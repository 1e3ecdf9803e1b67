"""What a caller asks for, and the events that every protocol translates."""

from dataclasses import dataclass
from typing import Literal

from chatsvc.domain import Turn


@dataclass(frozen=True)
class Steering:
    """What a `developer` may set for one turn, over the profile."""

    instructions: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    reply_tokens: int | None = None


@dataclass(frozen=True)
class Ask:
    message: str
    replaces: int | None = None
    if_busy: Literal["reject", "interrupt"] = "reject"
    idempotency_key: str | None = None
    steering: Steering = Steering()
    message_id: str | None = None
    profile: str | None = None  # for the session to change to, if the turn is taken


@dataclass(frozen=True)
class Start:
    turn: Turn


@dataclass(frozen=True)
class Delta:
    text: str
    end: int  # the offset in the reply just after `text`, in code points


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class Done:
    turn: Turn


Event = Start | Delta | Heartbeat | Done
