"""The responses of the native API. A field that is not listed here never leaves the service."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from chatsvc.domain.messages import Message
from chatsvc.domain.sessions import SessionStatus
from chatsvc.domain.turns import Failure, Feedback, FinishReason, TurnStatus, Usage
from chatsvc.prompts import assembly


class Schema(BaseModel):
    """A response body. `model_validate` fills it from the attributes of a domain object."""

    model_config = ConfigDict(from_attributes=True, use_attribute_docstrings=True)


class Session(Schema):
    """One conversation."""

    id: str
    user: str
    profile: str
    title: str | None
    metadata: dict[str, Any]
    status: SessionStatus
    turn_count: int
    running_turn: int | None
    created_at: datetime
    last_active_at: datetime


class Turn(Schema):
    """One message and the reply to it."""

    session_id: str
    number: int
    profile: str
    message: str
    reply: str
    status: TurnStatus
    finish_reason: FinishReason | None
    error: Failure | None
    notice: str | None
    """Why a completed turn has no reply, and which setting would help."""
    model: str | None
    feedback: Feedback | None
    imported: bool
    replaces: int | None
    superseded_by: int | None
    usage: Usage
    first_token_ms: int | None
    created_at: datetime
    finished_at: datetime | None


class SessionPage(Schema):
    """A page of sessions."""

    items: list[Session]
    next_cursor: str | None


class TurnPage(Schema):
    """A page of turns."""

    items: list[Turn]
    next_cursor: str | None


class ModelRequest(Schema):
    """One request to the model."""

    messages: Sequence[Message]
    text: str | None
    """The rendered prompt, or null in chat mode."""
    tokens: int
    budget: int
    breakdown: assembly.Breakdown
    window: list[int]
    """The turns that the prompt holds in full."""
    recalled: list[int]
    """The turns that passages are quoted from."""
    summary: str | None
    summary_through: int | None


class Prompt(ModelRequest):
    """What the model was sent for a turn."""

    follow_ups: list[ModelRequest]
    """Further requests for the same turn: continuations and corrections."""

    @classmethod
    def from_prompts(cls, first: assembly.Prompt, *later: assembly.Prompt) -> Self:
        """The response for a turn's first prompt and any later ones."""
        return cls.model_validate(
            _request_fields(first) | {"follow_ups": [_request_fields(prompt) for prompt in later]}
        )


def _request_fields(prompt: assembly.Prompt) -> dict[str, object]:
    inputs = prompt.inputs
    return {
        "messages": prompt.messages,
        "text": prompt.text,
        "tokens": prompt.tokens,
        "budget": prompt.budget,
        "breakdown": prompt.breakdown,
        "window": [turn.number for turn in inputs.window],
        "recalled": sorted({passage.number for passage in inputs.passages}),
        "summary": inputs.summary and inputs.summary.text,
        "summary_through": inputs.summary and inputs.summary.through,
    }


class ErrorDetail(Schema):
    """What went wrong. `session_id` and `turn` are set if the error concerns a stored turn."""

    code: str
    message: str
    request_id: str
    session_id: str | None = None
    turn: int | None = None


class Error(Schema):
    """The body of every error response."""

    error: ErrorDetail
