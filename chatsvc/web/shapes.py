"""What the native API answers with. A field that is not listed here never leaves the service."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from chatsvc.domain import Failure, Feedback, FinishReason, Message, SessionStatus, TurnStatus, Usage
from chatsvc.prompts import assembly


class Shape(BaseModel):
    model_config = ConfigDict(from_attributes=True, use_attribute_docstrings=True)

    @classmethod
    def of(cls, source: object) -> Self:
        return cls.model_validate(source)


class Session(Shape):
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


class Turn(Shape):
    session_id: str
    number: int
    profile: str
    message: str
    reply: str
    status: TurnStatus
    finish_reason: FinishReason | None
    error: Failure | None
    model: str | None
    feedback: Feedback | None
    imported: bool
    replaces: int | None
    superseded_by: int | None
    usage: Usage
    first_token_ms: int | None
    created_at: datetime
    finished_at: datetime | None


class SessionPage(Shape):
    items: list[Session]
    next_cursor: str | None


class TurnPage(Shape):
    items: list[Turn]
    next_cursor: str | None


class ModelRequest(Shape):
    messages: Sequence[Message]
    text: str | None
    """The rendered prompt, or null in chat mode."""
    tokens: int
    budget: int
    breakdown: assembly.Breakdown
    window: list[int]
    """The turns that stand in the prompt whole."""
    recalled: list[int]
    """The turns that passages are quoted from."""
    summary: str | None
    summary_through: int | None


class Prompt(ModelRequest):
    follow_ups: list[ModelRequest]
    """Further requests for the same turn: continuations and corrections."""

    @classmethod
    def sent(cls, first: assembly.Prompt, *later: assembly.Prompt) -> Self:
        return cls.of(_request(first) | {"follow_ups": [_request(prompt) for prompt in later]})


def _request(prompt: assembly.Prompt) -> dict[str, object]:
    parts = prompt.parts
    return vars(prompt) | {
        "window": [turn.number for turn in parts.window],
        "recalled": sorted({passage.number for passage in parts.passages}),
        "summary": parts.summary and parts.summary.text,
        "summary_through": parts.summary and parts.summary.through,
    }


class ErrorDetail(Shape):
    code: str
    message: str
    request_id: str
    session_id: str | None = None
    turn: int | None = None


class Error(Shape):
    error: ErrorDetail
