"""Turns: one message, and all that the model and its tools did to answer it."""

from collections.abc import Collection, Container
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal

from pydantic import ConfigDict

from chatsvc.domain import lifecycle
from chatsvc.domain.approvals import STAFF, open_requests, with_requests_deferred
from chatsvc.domain.citations import citations_in
from chatsvc.domain.errors import ChatError, error_class
from chatsvc.domain.lifecycle import TurnStatus
from chatsvc.domain.notices import NOTICES, NoticeCode
from chatsvc.domain.parts import (
    ONLY_FOR_MODELS,
    Approver,
    Content,
    Part,
    SourcePart,
    TextPart,
    ToolCall,
    ToolResult,
    author_of,
    calls_of,
    is_by_service,
    next_step,
    open_calls,
    reply_of,
    sources_of,
    subject_of,
)
from chatsvc.domain.sessions import HAND_OVER, HANDED_OVER

FinishReason = Literal["stop", "length", "content_filter"]
StepReason = Literal["stop", "length", "content_filter", "tool_calls"]
Rating = Literal["up", "down"]

MAX_TURN_NUMBER = 2**31 - 1
ALL_STEPS = range(2**31)
MAX_OMITTED_FILES = 100
# In `Turn.response_fields`, it stands for a request whose answer has been deleted.
DELETED_RESPONSE = {"deleted": True}


@dataclass(frozen=True)
class Usage:
    """Tokens that a model read and wrote.

    `cached_tokens` is the part of the prompt that its server had cached, and `cache_write_tokens` the part that it
    charged for adding to its cache. `reasoning_tokens` is the part of `reply_tokens` that went on reasoning.
    """

    __pydantic_config__ = ConfigDict(json_schema_serialization_defaults_required=True)

    prompt_tokens: int = 0
    reply_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.reply_tokens + other.reply_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )

    @property
    def total(self) -> int:
        """The tokens that count towards a quota."""
        return self.prompt_tokens + self.reply_tokens

    @property
    def prompt_shares(self) -> tuple[int, int, int]:
        """The prompt's tokens by their price: plain, read from the cache, and written to it."""
        cached = min(self.cached_tokens, self.prompt_tokens)
        written = min(self.cache_write_tokens, self.prompt_tokens - cached)
        return self.prompt_tokens - cached - written, cached, written


@dataclass(frozen=True)
class Omitted:
    """What the model did not get whole: this many earlier turns, and the files with these IDs."""

    turns: int = 0
    files: tuple[str, ...] = ()
    by_server: bool = False  # its server refused or cut a prompt that was within the budget

    def __add__(self, other: "Omitted") -> "Omitted":
        files = tuple(dict.fromkeys(self.files + other.files))[-MAX_OMITTED_FILES:]
        return Omitted(self.turns + other.turns, files, self.by_server or other.by_server)


@dataclass(frozen=True)
class Step:
    """One answer from the model, with any continuations and corrections. It has no reason if it was cut short."""

    finish_reason: StepReason | None
    usage: Usage


@dataclass(frozen=True)
class Failure:
    """The error that a failed turn keeps."""

    code: str
    message: str


@dataclass(frozen=True)
class Feedback:
    """What the user thought of a reply."""

    rating: Rating | None
    comment: str | None


@dataclass(frozen=True)
class Turn:
    """One message and the reply to it. It is the unit of numbering, storage and truncation."""

    session_id: str
    number: int
    user: str
    profile: str
    message: str
    created_at: datetime
    reply: str = ""
    status: TurnStatus = "running"
    finish_reason: FinishReason | None = None
    error: Failure | None = None
    model: str | None = None
    feedback: Feedback | None = None
    imported: bool = False
    opening: bool = False  # the message is the input of the profile's `task`
    replaces: int | None = None  # the turn that this one edits or regenerates
    # It is withdrawn unless it is answered. That goes for a regeneration, and a turn that is taken out of the queue.
    withdraw_if_unanswered: bool = False
    superseded_by: int | None = None  # the edit that took this turn out of the conversation
    usage: Usage = field(default_factory=Usage)
    omitted: Omitted | None = None  # of its last prompt. It is None if it had none, or if that was not recorded.
    first_token_ms: int | None = None
    finished_at: datetime | None = None
    message_id: str | None = None  # the frontend's own ID for the message
    worker_id: str | None = None  # set only while the turn is running
    content: Content = ()  # everything after the user's text. `reply` is made from it.
    steps: tuple[Step, ...] = ()
    revision: int = 0  # counts the writes that change its state, so that a stale write can be refused
    attempt: int = 0  # how often it has been retried after a failure
    cancel_requested: bool = False
    handed_over: bool = False  # a human had the session, so no model was to answer it, or none any further
    # What the protocol must repeat about each request for this turn, by the number of the step that it began.
    response_fields: dict[int, dict[str, Any]] = field(default_factory=dict)
    message_stays: bool = False  # see `lifecycle.is_in_prompts`
    profile_version: str | None = None  # see `Profile.version`
    worded_notice: str | None = None  # its notice in the user's language. It is not stored; see `TurnView`.

    @property
    def parts(self) -> list[Part]:
        """The parts as clients see them, beginning with the user's text."""
        asked = [TextPart(self.message, step=0, role="user")] if self.message else []
        cited = {it.id for it in self.cited_sources}
        shown = (part for part in self.content if part.type not in ONLY_FOR_MODELS)
        return [*asked, *(replace(it, cited=True) if it.type == "source" and it.id in cited else it for it in shown)]

    @property
    def cited_sources(self) -> list[SourcePart]:
        """The sources that its reply cites, each once and in the order of their first citation."""
        return list({it.source.id: it.source for it in citations_in(self.reply, sources_of(self.content))}.values())

    @property
    def author(self) -> str | None:
        """The member of staff who wrote it, if one did."""
        return author_of(self.content)

    @property
    def by_service(self) -> bool:
        """Whether the service began it, with no message."""
        return is_by_service(self.content)

    @property
    def open_requests(self) -> list[ToolCall]:
        """Its calls that can still be approved."""
        return open_requests(self.status, self.content)

    @property
    def awaits_staff(self) -> bool:
        """Whether it has an open request for an approval by staff."""
        return any(call.approver == "agent" for call in self.open_requests)

    @property
    def is_unanswered(self) -> bool:
        """Whether it is a message of the user's to which nothing was said or done."""
        return bool(self.subject) and not (self.reply or self.used_tools or self.author)

    @property
    def may_go_on_later(self) -> bool:
        """Whether a later turn may take it up: to settle a request, or to answer what was left for a person."""
        return bool(self.open_requests) or (self.handed_over and self.is_unanswered)

    @property
    def is_under_way(self) -> bool:
        """Whether the turn will go on with no word from the client."""
        return lifecycle.is_under_way(self)

    @property
    def has_expired(self) -> bool:
        """Whether it reads as failed only because its lease has run out, which is yet to be recorded."""
        return self.status == "failed" and bool(self.worker_id)

    @property
    def used_tools(self) -> bool:
        """Whether it has called a tool. Such a turn counts even if it fails, and is never started over."""
        return any(isinstance(part, ToolCall) for part in self.content)

    @property
    def is_retryable(self) -> bool:
        """Whether it has failed after calling a tool, and a repeat of its request would take it on from there."""
        return self.status == "failed" and self.used_tools and not self.cancel_requested

    @property
    def withdrawn(self) -> bool:
        """Whether it has ended, without failing, as if it had never been asked for."""
        is_answered = bool(self.reply) or self.used_tools
        return self.status in ("completed", "cancelled") and self.withdraw_if_unanswered and not is_answered

    @property
    def subject(self) -> str:
        """The message, or the name of a file if it has no text."""
        return subject_of(self.message, self.content)

    @property
    def usable(self) -> bool:
        """Whether it is part of the conversation."""
        return lifecycle.is_usable(self)

    @property
    def is_cut_off(self) -> bool:
        """Whether its last text ended at the length limit, so that the model could go on from there."""
        is_at_limit = self.status == "completed" and self.finish_reason == "length"
        return is_at_limit and bool(self.last_text) and self.why_unanswered is None

    @property
    def last_text(self) -> str:
        """What the model wrote after its last tool calls. With no calls, that is the reply."""
        step = next_step(self.content)
        return reply_of([part for part in self.content if part.step >= step])

    @property
    def notice(self) -> str | None:
        """What the reader of a turn that has not failed should know about its answer."""
        code = self.why_unanswered or self.notice_code  # for staff, the plain cause comes first
        return self.worded_notice or (NOTICES[code]["en"] if code else None)

    @property
    def notice_code(self) -> NoticeCode | None:
        """Which notice it has."""
        was_cut = self.omitted and self.omitted.by_server and not self.error
        return self._desk_notice or self.why_unanswered or ("prompt_cut" if was_cut else None)

    @property
    def stand_in_reply(self) -> str | None:
        """Its notice, if a client that shows only replies would otherwise show a blank one while people take over."""
        return self.notice if not self.reply and self._desk_notice else None

    @property
    def why_unanswered(self) -> NoticeCode | None:
        """Why the model has not answered a turn that has not failed, if that is known."""
        if self.status == "waiting":
            return "awaiting_answer"
        if self.finish_reason == "length" and self.steps and self.steps[-1].finish_reason == "tool_calls":
            return "too_many_steps"
        if self.reply:
            return None
        if self.finish_reason == "stop" and self.usage.reasoning_tokens:
            return "only_reasoning"
        return "no_reply" if self.finish_reason == "length" else None

    @property
    def _desk_notice(self) -> NoticeCode | None:
        calls = calls_of(self.content)
        if self.awaits_staff:
            return "awaiting_staff"
        decided = [it for it in calls if it.decided_by and not it.is_deferred]
        if decided and decided[-1].step == calls[-1].step and (self.handed_over or self.error):  # no model reports it
            return "request_denied" if all(it.state == "denied" for it in decided) else "request_approved"
        if self.handed_over:
            return None if self.reply or self.author else "handed_over"
        asked = {it.id for it in calls if it.name == HAND_OVER and it.state == "done"}
        results = (it for it in self.content if it.type == "tool_result" and it.id in asked)
        return "outside_hours" if asked and any(it.output != HANDED_OVER for it in results) else None

    @property
    def as_past(self) -> "PastTurn":
        """This turn as one to be copied or compared."""
        return PastTurn(self.message, self.reply, self.created_at, self.opening, self.content)

    def with_content(self, content: Content) -> "Turn":
        """A copy of this turn with these parts, and the reply that they make."""
        return replace(self, content=content, reply=reply_of(content))

    def set_aside(self, approvers: Collection[Approver]) -> "Turn":
        """This waiting turn as it ends when the conversation goes on. Its requests to `approvers` stay open."""
        content = with_requests_deferred(self.content, approvers)
        return replace(self.with_content(content), status="cancelled" if open_calls(content) else "completed")

    def without_steps(self, steps: Container[int]) -> "Turn":
        """What is left of this turn without the parts of these steps.

        Step 0 is the user's message. The response fields of a request go with the message or the results that it
        brought.
        """
        rest = self.with_content(tuple(part for part in self.content if part.step not in steps))
        erased = (step for step, it in self.response_fields.items() if step - 1 in steps and it != DELETED_RESPONSE)
        rest = replace(rest, response_fields=self.response_fields | {step: {} for step in erased})
        return replace(rest, message="", message_stays=False) if 0 in steps else rest

    def failed(self, error: ChatError) -> "Turn":
        """A copy of this turn that has failed with `error`. Its requests to staff stay open."""
        stays = self.message_stays and error.is_transient
        failure = Failure(error.code, error.message)
        content = with_requests_deferred(self.content, STAFF)
        return replace(self, status="failed", content=content, finish_reason=None, error=failure, message_stays=stays)

    def raise_if_failed(self) -> None:
        """Raise the turn's error, if it has one, with the session's ID and the turn's number."""
        if self.error:
            raise error_class(self.error.code)(self.error.message, session_id=self.session_id, turn=self.number)


@dataclass(frozen=True)
class PastTurn:
    """A turn that took place elsewhere, and is added to a session with no model call."""

    message: str
    reply: str
    created_at: datetime | None = None
    opening: bool = False
    content: Content = ()  # it may be left empty if there is no more than the two texts
    on_record: bool = False  # a model wrote its reply here, for the same user and message
    had_notice: bool = False  # it was sent with the service's `stand_in_reply`, which is not stored

    @property
    def is_answered(self) -> bool:
        """Whether the assistant has said or called anything in it."""
        return bool(self.reply) or any(isinstance(part, ToolCall) for part in self.content)

    @property
    def awaits_model(self) -> bool:
        """Whether the model would speak next: it ends with the user's message, or with the results of calls."""
        said = [
            part for part in self.content if part.step and part.type not in ("reasoning", "source", *ONLY_FOR_MODELS)
        ]
        return isinstance(said[-1], ToolResult) if said else not self.reply
