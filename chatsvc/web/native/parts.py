"""The parts of a turn, as the native API shows them. Each has the `step` that led to it, which is 0 for the user's."""

from typing import Annotated, Any, Literal

from pydantic import Field

from chatsvc.domain.parts import CallState, TextKind
from chatsvc.web.native.schema import Schema


class TextPart(Schema):
    """A message, a reply, the model's reasoning, or its refusal."""

    type: TextKind
    role: Literal["user", "assistant"]
    step: int
    text: str


class FilePart(Schema):
    """A file that the user attached."""

    type: Literal["file"]
    role: Literal["user"]
    step: int
    file_id: str
    name: str
    media_type: str


class SourcePart(Schema):
    """A document that the turn's prompts were given, for a frontend to cite."""

    type: Literal["source"]
    role: Literal["user"]
    step: int
    id: str
    title: str
    url: str | None


class ToolCallPart(Schema):
    """The model's request to run a tool."""

    type: Literal["tool_call"]
    role: Literal["assistant"]
    step: int
    id: str
    name: str
    arguments: dict[str, Any]
    state: CallState


class ToolResultPart(Schema):
    """What the call with this `id` gave."""

    type: Literal["tool_result"]
    role: Literal["tool"]
    step: int
    id: str
    output: Any
    is_error: bool


Part = Annotated[TextPart | FilePart | SourcePart | ToolCallPart | ToolResultPart, Field(discriminator="type")]
