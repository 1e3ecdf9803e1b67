"""What requests for turns carry."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from chatsvc.domain import tools
from chatsvc.domain.files import MAX_ATTACHMENTS
from chatsvc.domain.hooks import MAX_SOURCES
from chatsvc.domain.parts import SourcePart
from chatsvc.domain.requests import IfBusy, TurnOverrides, TurnRequest, TurnTarget
from chatsvc.domain.tools import MAX_TOOLS, NO_PARAMETERS, TOOL_NAME, Answers, ToolDefinition
from chatsvc.domain.turns import Rating
from chatsvc.domain.validation import Comment, JsonObject, JsonValue, Name, SourceUrl, Text, Title
from chatsvc.web.inputs import Body, Parameters, TurnNumber
from chatsvc.web.native.events import EventKind

_PositionId = Annotated[str, Field(pattern=r"^[0-9]{1,9}\.[0-9]{1,9}$")]


class CallerTool(Body):
    """A tool that the caller runs. OpenAI's `{type: "function", function: {…}}` is accepted too."""

    name: str = Field(pattern=f"^{TOOL_NAME}$")
    description: Annotated[Text, Field(max_length=8000)] = ""
    parameters: JsonObject = NO_PARAMETERS
    """The JSON Schema of its arguments."""

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, value: Any) -> Any:
        return value["function"] if isinstance(value, dict) and value.keys() == {"type", "function"} else value


class Source(Body):
    """A document for this turn's prompts alone."""

    id: Name
    title: Title = ""
    url: SourceUrl | None = None
    """It is only shown, and never fetched."""
    page: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    text: Text


class Extras(Body):
    """What goes into a prompt besides the message. For `tools` and `context`, see the profile's `allow`."""

    tools: list[CallerTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    """Tools that the caller runs, beside the profile's."""
    reply_schema: JsonObject | None = None
    """A JSON Schema that this reply must meet."""
    context: list[Source] = Field([], max_length=MAX_SOURCES, fail_fast=True)
    """Documents to answer from. Each becomes a `source` part."""

    def to_overrides(self) -> TurnOverrides:
        """The tools and the schema."""
        defined = tuple(ToolDefinition(it.name, it.description, it.parameters) for it in self.tools)
        return TurnOverrides(tools=defined or None, reply_schema=self.reply_schema)

    def to_sources(self) -> list[SourcePart]:
        """The context, as parts."""
        return [SourcePart(it.id, it.title, it.url, it.text, page=it.page) for it in self.context]


class Preview(Extras):
    """A message, with what goes into its prompt."""

    message: Text = ""
    """It may be empty if there are attachments."""
    attachments: list[Name] = Field([], max_length=MAX_ATTACHMENTS)
    """The IDs of uploaded files."""

    def to_request(self, target: TurnTarget, **others: Any) -> TurnRequest:
        """The request for a turn with this message."""
        overrides, sources = self.to_overrides(), self.to_sources()
        return TurnRequest(
            target, self.message, attachments=self.attachments, overrides=overrides, sources=sources, **others
        )


class ReplyOptions(Body):
    """How the turn is to be sent."""

    stream: bool = False
    events: EventKind = "text"
    """What a stream carries: the reply's text alone, or every part."""


class NewTurn(ReplyOptions, Preview):
    """A message to answer."""

    replaces: TurnNumber | None = None
    """Edit or regenerate: the prompt holds only what came before this turn."""
    last_turn: TurnNumber | None = None
    """The last turn that the client has listed. If the list now ends otherwise, the request is refused."""
    if_busy: IfBusy = "reject"
    message_id: Name | None = None
    """The client's own name for the message, by which it can tell whether the message was stored."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.last_turn and not self.replaces:
            raise ValueError("last_turn: it goes only with replaces")
        return self


class Expansion(ReplyOptions, Preview):
    """The first message of a new session."""

    profile: Name


class CallResult(Body):
    """The result of a call that the caller has run."""

    id: Name
    output: JsonValue
    is_error: bool = False


class CallApproval(Body):
    """A decision on a call."""

    id: Name
    approved: bool
    reason: Comment | None = None
    """Told to the model, if the call is denied."""


class Resume(ReplyOptions):
    """Answers to some or all of the calls that a turn is waiting on."""

    results: list[CallResult] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    approvals: list[CallApproval] = Field([], max_length=MAX_TOOLS, fail_fast=True)

    def to_answers(self, idempotency_key: str | None) -> Answers:
        """These answers, for the pipeline."""
        return Answers(
            [tools.CallerResult(it.id, it.output, it.is_error) for it in self.results],
            [tools.Approval(it.id, it.approved, it.reason) for it in self.approvals],
            idempotency_key,
        )


class NewFeedback(Body):
    """A rating. Null takes an earlier one back."""

    rating: Rating | None
    comment: Comment | None = None


class Resumption(Parameters):
    """The header that resumes a stream."""

    last_event_id: _PositionId | Annotated[int, Field(ge=0)] | None = Field(None, alias="Last-Event-ID")
    """The ID of the last event received. Unset: from the beginning."""


class EventQuery(Parameters):
    """The query for a turn's events."""

    events: EventKind = "text"
