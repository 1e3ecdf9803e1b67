"""A request for a turn. Every protocol translates its own requests into this."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from chatsvc.domain.text import digest
from chatsvc.domain.tools import ToolDefinition
from chatsvc.domain.turns import PastTurn


@dataclass(frozen=True)
class ExistingSession:
    """The turn goes at the end of this session."""

    session_id: str


@dataclass(frozen=True)
class NewSession:
    """The turn starts a session."""

    profile: str


@dataclass(frozen=True)
class AfterTurn:
    """The turn follows turn `number`: in the same session if that is still its last turn, and otherwise in a fork."""

    session_id: str
    number: int


TurnTarget = ExistingSession | NewSession | AfterTurn
IfBusy = Literal["reject", "interrupt", "enqueue"]


@dataclass(frozen=True)
class TurnOverrides:
    """Values that apply to one turn in place of, or in addition to, its profile's."""

    instructions: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    reply_tokens: int | None = None
    tools: tuple[ToolDefinition, ...] | None = None  # the caller runs these itself
    reply_schema: dict[str, Any] | None = None


@dataclass(frozen=True)
class TurnOptions:
    """What any worker needs to take a queued or waiting turn further. It is stored until the turn has ended."""

    overrides: TurnOverrides
    claims: dict[str, Any]  # those of the caller's token that the profile's system text uses


@dataclass(frozen=True)
class TurnRequest:
    """A user's message, where it goes, and how to answer it."""

    target: TurnTarget
    message: str
    history: Sequence[PastTurn] = ()  # earlier turns that the client sent along with the message
    replaces: int | None = None
    if_busy: IfBusy = "reject"
    attachments: Sequence[str] = ()  # file IDs
    idempotency_key: str | None = None
    overrides: TurnOverrides = field(default_factory=TurnOverrides)
    message_id: str | None = None
    profile: str | None = None  # an existing session changes to this profile if the turn is accepted

    @property
    def fingerprint(self) -> str:
        """A digest by which a repeat under the same idempotency key is told from a different request.

        It is stored with the turn, so the same request must give the same digest in every version.
        """
        match self.target:
            case ExistingSession(session_id):
                target = session_id
            case NewSession(profile):
                target = f"new {profile} {[(turn.message, turn.reply) for turn in self.history]}"
            case AfterTurn(session_id, number):
                target = f"after {session_id} {number}"
        overrides = {name: value for name, value in asdict(self.overrides).items() if value is not None}
        return digest(json.dumps([target, self.message, self.replaces, overrides, *self.attachments], sort_keys=True))
