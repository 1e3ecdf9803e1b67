"""The parts of a turn, as the native API shows them. Each has the `step` that led to it, which is 0 for the user's."""

import operator
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from chatsvc.domain.languages import in_language
from chatsvc.domain.parts import Approver, CallState, TextKind
from chatsvc.web.native.schema import Schema


def _left_out_if_none() -> Any:
    """It has no `default`, or generated clients would take the field for one that is always there."""
    return Field(default_factory=lambda: None, exclude_if=operator.not_)


class TextPart(Schema):
    """A message, a reply, the model's reasoning, or its refusal."""

    type: TextKind
    role: Literal["user", "assistant", "agent", "service"]
    """`agent` is a member of staff, and `service` is a notice from chatsvc itself."""
    step: int
    text: str
    author: str | None = _left_out_if_none()
    """The member of staff who wrote it, if its role is `agent`."""
    is_commentary: bool | None = _left_out_if_none()
    """True if the model marked it as a remark on its work, apart from its answer."""


class FilePart(Schema):
    """A file that the user or a member of staff attached."""

    type: Literal["file"]
    role: Literal["user", "agent"]
    step: int
    file_id: str
    name: str
    media_type: str


class SourcePart(Schema):
    """A document that the turn's prompts were given."""

    type: Literal["source"]
    role: Literal["user", "tool"]
    """`user` if the request brought it, and `tool` if a hook or a tool did."""
    step: int
    id: str
    title: str
    url: str | None
    page: int | None
    cited: bool
    """The reply has its `id` in square brackets. In a stream, that is known only from the last event."""


class ToolCallPart(Schema):
    """The model's request to run a tool."""

    type: Literal["tool_call"]
    role: Literal["assistant"]
    step: int
    id: str
    name: str
    arguments: dict[str, Any]
    state: CallState
    approver: Approver | None = _left_out_if_none()
    """Who must approve it, if anyone."""
    decided_by: str | None = _left_out_if_none()
    """The member of staff who approved or denied it."""
    title: Annotated[str | None, BeforeValidator(lambda it: it and in_language(it))] = _left_out_if_none()
    """What to show users in place of `name`."""
    is_private: bool | None = _left_out_if_none()
    """True if its result's `output` is shown to staff alone. The user gets null."""
    expires_at: datetime | None = _left_out_if_none()
    """When its request for approval lapses."""
    settled_in: int | None = _left_out_if_none()
    """The later turn that has its outcome, if its request outlived this one."""
    asked_in: int | None = _left_out_if_none()
    """In that later turn, the one that made the call."""


class ToolResultPart(Schema):
    """What the call with this `id` gave."""

    type: Literal["tool_result"]
    role: Literal["tool"]
    step: int
    id: str
    output: Any
    is_error: bool


Part = Annotated[TextPart | FilePart | SourcePart | ToolCallPart | ToolResultPart, Field(discriminator="type")]
