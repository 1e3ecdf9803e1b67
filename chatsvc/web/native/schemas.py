"""The responses of the native API. A field that is not listed here never leaves the service."""

import operator
from collections.abc import Sequence
from datetime import date, datetime
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field

from chatsvc.domain.errors import FileFault
from chatsvc.domain.lifecycle import TurnStatus
from chatsvc.domain.messages import Role
from chatsvc.domain.notices import NoticeCode
from chatsvc.domain.parts import next_step
from chatsvc.domain.quotes import Side
from chatsvc.domain.sessions import Handler, SessionStatus
from chatsvc.domain.tools import ToolDefinition
from chatsvc.domain.turns import Failure, Feedback, FinishReason, Step, Usage
from chatsvc.memory.explanation import Place
from chatsvc.models.remote.chat_api import chat_messages
from chatsvc.prompts import assembly
from chatsvc.web.native.parts import Part
from chatsvc.web.native.schema import Schema


class Session(Schema):
    """One conversation."""

    id: str
    user: str
    profile: str
    title: str | None
    metadata: dict[str, Any]
    backend_metadata: dict[str, Any]
    """The user can read it, and only the backend can set it."""
    status: SessionStatus
    handler: Handler
    """Who answers."""
    assignee: str | None
    """The member of staff who has taken it."""
    handover_reason: str | None
    handed_over_at: datetime | None
    """This and the reason are null once the session is back with the model and its case is closed."""
    needs_follow_up: bool
    """Its user has asked for a person, and staff have not closed the case."""
    waiting_since: datetime | None
    """Since when its user has been waiting for a word from staff."""
    contact: str | None
    """How staff can reach its user."""
    language: str | None
    turn_count: int
    running_turn: int | None
    queued_turns: int
    created_at: datetime
    last_active_at: datetime


class Omitted(Schema):
    """What the model did not get whole."""

    turns: int
    """How many earlier turns were outside its window. A summary or recalled passages may have stood in for them."""
    files: Sequence[str]
    """The IDs of the files of which it got only passages, the name, or nothing. At most the latest 100 are listed."""


class Turn(Schema):
    """One message and the reply to it."""

    session_id: str
    number: int
    profile: str
    profile_version: str | None
    """A digest of the settings of the profile and its model. It is null if no model was asked."""
    message: str
    message_id: str | None
    """The client's own name for the message, if it gave one."""
    reply: str
    """The visible answer: the texts and refusals of all the steps."""
    parts: list[Part]
    steps: Sequence[Step]
    status: TurnStatus
    finish_reason: FinishReason | None
    error: Failure | None
    notice: str | None
    """The service's own word on a turn that has not failed, such as why it lacks an answer, in the user's language."""
    notice_code: NoticeCode | None
    omitted: Omitted | None
    """It is null until the model has been asked, and for turns that were imported or stored before version 0.3."""
    model: str | None
    """The name of the model that was asked last, which may be a fallback."""
    handed_over: bool
    """A human had the session, or was given it by this turn."""
    withdrawn: bool
    """It was taken back before it was answered, so no prompt holds it."""
    feedback: Feedback | None
    imported: bool
    replaces: int | None
    superseded_by: int | None
    usage: Usage
    first_token_ms: int | None
    created_at: datetime
    finished_at: datetime | None


class Match(Schema):
    """The first turn that has the words of a search."""

    turn: int
    excerpt: str


class ListedSession(Session):
    """A session in a list."""

    match: Match | None = Field(None, exclude_if=operator.not_)
    """Only in a search, unless it is the title that matches."""


class SessionPage(Schema):
    """A page of sessions."""

    items: list[ListedSession]
    next_cursor: str | None


class VersionGroups(Schema):
    """For each turn that has several versions, their numbers, oldest first. An edit that failed is not among them."""

    items: list[list[int]]


class TurnPage(Schema):
    """A page of turns."""

    items: list[Turn]
    next_cursor: str | None


class Message(Schema):
    """A message in the format of OpenAI's chat completions, with any `tool_calls`, `tool_call_id` and reasoning.

    In place of the images themselves, `images` lists their file IDs.
    """

    model_config = ConfigDict(extra="allow")

    role: Role
    content: str | None


class QuotedPassage(Schema):
    """A passage that recall or the digest put into a prompt, and where it is from."""

    session_id: str | None
    """Set if it is from another of the user's sessions."""
    turn: int = Field(validation_alias="number")
    side: Side
    day: date
    text: str
    """It is `[erased]` once its source has been erased."""


class SavedMemory(Schema):
    """One of the user's saved memories, as a prompt held it."""

    id: str
    text: str
    day: date | None
    """When it was saved. It is null in prompts from before version 0.3."""


class ModelRequest(Schema):
    """One request to the model."""

    step: int
    messages: Sequence[Message]
    text: str | None
    """The rendered prompt, or null in chat mode."""
    tools: Sequence[ToolDefinition]
    must_answer: bool
    """It is the turn's last step, so the model was told to call no tool."""
    tokens: int
    budget: int
    breakdown: assembly.Breakdown
    window: list[int]
    """The turns that the prompt holds in full."""
    recalled: list[int]
    """The turns of this session that passages are quoted from."""
    passages: Sequence[QuotedPassage]
    digest: Sequence[QuotedPassage]
    """The user's own words from outside the window, and those of staff, whose `side` is `reply`."""
    memories: Sequence[SavedMemory]
    excerpted: list[str]
    """The files that passages are quoted from."""
    summary: str | None
    summary_through: int | None


class Prompt(ModelRequest):
    """What the model was sent for a turn."""

    follow_ups: list[ModelRequest]
    """Further requests for the same turn: continuations, corrections and later steps."""

    @classmethod
    def from_prompts(cls, first: assembly.Prompt, *later: assembly.Prompt) -> Self:
        """The response for a turn's first prompt and any later ones."""
        return cls.model_validate(
            _request_fields(first) | {"follow_ups": [_request_fields(prompt) for prompt in later]}
        )


def _request_fields(prompt: assembly.Prompt) -> dict[str, object]:
    inputs = prompt.inputs
    return {
        "step": next_step(inputs.content),
        "messages": chat_messages(prompt.messages, None),
        "tools": prompt.format.tools,
        "must_answer": inputs.must_answer,
        "text": prompt.text,
        "tokens": prompt.tokens,
        "budget": prompt.budget,
        "breakdown": prompt.breakdown,
        "window": [turn.number for turn in inputs.window],
        "recalled": sorted({passage.number for passage in inputs.passages if not passage.session_id}),
        "passages": inputs.passages,
        "digest": inputs.digest.passages if inputs.digest else (),
        "memories": inputs.memories,
        "excerpted": sorted({excerpt.file_id for excerpt in inputs.excerpts}),
        "summary": inputs.summary and inputs.summary.text,
        "summary_through": inputs.summary and inputs.summary.through,
    }


class Finding(Schema):
    """An earlier passage that has the phrase, and where it went."""

    session_id: str
    turn: int
    side: Side
    day: date
    text: str
    place: Place
    shared_words: list[str]
    """The words of the turn's message that it has too. Without some, only an embedding model can recall it."""


class Explanation(Schema):
    """Where the earlier passages with a phrase went when a turn's prompt was built."""

    verdict: Place | Literal["never_said"]
    """The best place that any of them had."""
    items: list[Finding]
    """Up to 50, from the best place to the worst."""
    has_more: bool
    in_summary: bool
    in_memories: bool


class ErrorDetail(Schema):
    """What went wrong. `session_id` and `turn` are set if the error concerns a stored turn."""

    code: str
    message: str
    request_id: str
    session_id: str | None = Field(None, exclude_if=operator.not_)
    turn: int | None = Field(None, exclude_if=operator.not_)
    cause: FileFault | None = Field(None, exclude_if=operator.not_)
    """Of `invalid_file`."""


class Error(Schema):
    """The body of every error response."""

    error: ErrorDetail
