"""A request for a turn. Every protocol translates its own requests into this."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from pydantic import TypeAdapter

from chatsvc.domain.parts import Content, FilePart, SourcePart, calls_of, dump_content, reply_of
from chatsvc.domain.retries import Attempt
from chatsvc.domain.sessions import Origin
from chatsvc.domain.text import digest
from chatsvc.domain.tools import CallerResult, ToolDefinition
from chatsvc.domain.turns import PastTurn, Turn


@dataclass(frozen=True)
class ExistingSession:
    """The turn goes at the end of this session."""

    session_id: str


@dataclass(frozen=True)
class NewSession:
    """The request names no session. The turn starts one, unless its history is recognised as that of another."""

    profile: str
    origin: Origin | None = None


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
    stop: tuple[str, ...] | None = None
    # Further parameters for the model's server, such as `seed`, under their names in chat completions.
    parameters: dict[str, Any] | None = None
    tool_choice: Literal["none", "required"] | None = None
    required_tool: str | None = None  # with "required", the one that must be called
    parallel_tool_calls: bool | None = None


@dataclass(frozen=True)
class TurnOptions:
    """What any worker needs to take a turn further. `lifecycle.keeps_options` says for how long it is stored."""

    overrides: TurnOverrides
    claims: dict[str, Any]  # those of the caller's token that the profile's system text uses
    first_step: int = 1  # the overrides came with this step. `tool_choice` applies to it, and `max_steps` from it on.
    sent_turns: int = 0  # the client sent this many earlier turns, which the window keeps if they fit
    begun: str = ""  # the reply at `first_step` starts with this text, which was cut off in the turn that is replaced

    @property
    def for_later_turn(self) -> "TurnOptions":
        """What still applies to a turn that the service begins, where no client is there to run tools."""
        overrides = replace(self.overrides, tools=None, tool_choice=None, required_tool=None)
        return TurnOptions(overrides, self.claims)


OPTIONS = TypeAdapter(TurnOptions)


def dump_supplied(overrides: TurnOverrides, claims: Mapping[str, Any]) -> str:
    """These as `TurnOptions` in JSON."""
    return OPTIONS.dump_json(TurnOptions(overrides, dict(claims)), exclude_defaults=True).decode()


@dataclass(frozen=True)
class Continuation:
    """Which reply to continue: that of turn `number`, or else the one that the client sent as its last message."""

    number: int | None = None
    sent: PastTurn | None = None


@dataclass(frozen=True)
class TurnRequest:
    """A user's message, where it goes, and how to answer it."""

    target: TurnTarget
    message: str
    history: Sequence[PastTurn] = ()  # earlier turns that the client sent along with the message
    replaces: int | None = None
    last_turn: int | None = None  # if it is set, the conversation must still end with this turn
    if_busy: IfBusy = "reject"
    attachments: Sequence[str] = ()  # file IDs
    idempotency_key: str | None = None
    attempt: Attempt | None = None  # set if it came over HTTP. It counts only if there is no idempotency key.
    overrides: TurnOverrides = field(default_factory=TurnOverrides)
    message_id: str | None = None
    profile: str | None = None  # an existing session changes to this profile if the turn is accepted
    sources: Sequence[SourcePart] = ()
    continues_turn: bool = False  # it does not end with a new message, so the model goes on from what is there
    steps: Content = ()  # what followed the message, if the client sent that too. It ends with tool results.
    results: Sequence[CallerResult] = ()  # for calls that the client did not send again
    response_fields: dict[str, Any] | None = None  # see `Turn.response_fields`
    original: "TurnRequest | None" = None  # the request as it was sent, if this one has been derived from it
    hook_sources: Sequence[SourcePart] = ()  # the prompt gets as many of these as fit
    continues: Continuation | None = None
    begun: str = ""  # see `TurnOptions`
    fingerprint_as_sent: str | None = None  # set if its messages have been changed since

    @property
    def has_message(self) -> bool:
        """Whether the user says anything, in text or by a file."""
        return bool(self.message.strip() or self.attachments)

    @property
    def sent_history(self) -> Sequence[PastTurn]:
        """All the earlier turns that the client sent, whether or not they are stored already."""
        return (self.original or self).history

    @property
    def new_turn(self) -> PastTurn:
        """The message with its files, and with the steps that were sent after it."""
        files = tuple(FilePart(file_id, "", "") for file_id in self.attachments)
        return PastTurn(self.message, reply_of(self.steps), content=files + self.steps)

    def first_step(self, turn: Turn) -> int:
        """The step of its turn that this request began, which is the one after the calls that it answers."""
        if not self.continues_turn:
            return 1
        answered = {it.id for it in calls_of(self.steps)} or {it.id for it in self.results}
        steps = [call.step + 1 for call in calls_of(turn.content) if call.id in answered]
        return max(steps) if steps else min(turn.response_fields, default=1)

    @property
    def fingerprint(self) -> str:
        """A digest by which a repeat under the same idempotency key is told from a different request.

        It is stored with the turn, so the same request must give the same digest in every version.
        """
        if self.fingerprint_as_sent:
            return self.fingerprint_as_sent
        if self.original:
            return self.original.fingerprint
        match self.target:
            case ExistingSession(session_id):
                target = session_id
            case NewSession(profile):
                target = f"new {profile} {[(turn.message, turn.reply) for turn in self.history]}"
            case AfterTurn(session_id, number):
                target = f"after {session_id} {number}"
        overrides = {name: value for name, value in asdict(self.overrides).items() if value is not None}
        fields: list[object] = [target, self.message, self.replaces, overrides, *self.attachments]
        fields += filter(None, [dump_content((*self.sources, *self.steps)), list(map(asdict, self.results))])
        if self.history and not isinstance(self.target, NewSession):
            fields.append([(turn.message, turn.reply) for turn in self.history])
        if continues := self.continues:
            fields += ["continues", continues.number, continues.sent and continues.sent.reply]
        return digest(json.dumps(fields, sort_keys=True))
