"""Writes a turn as the AI SDK's UI message stream."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import ConfigDict

from chatsvc.domain.parts import TextPart, ToolCall, ToolResult
from chatsvc.domain.turns import Turn
from chatsvc.turns.stream import TurnHandle
from chatsvc.web import sse
from chatsvc.web.adapter.answers import error_text
from chatsvc.web.adapter.streams import StreamAdapter
from chatsvc.web.adapter.threads import metadata_of, problem_of, reply_id
from chatsvc.web.ai_sdk.messages import call_fields, call_title, newly_cited
from chatsvc.web.native.schema import Schema

ChunkType = Literal[
    "start",
    "start-step",
    "text-start",
    "text-delta",
    "text-end",
    "reasoning-start",
    "reasoning-delta",
    "reasoning-end",
    "tool-input-start",
    "tool-input-available",
    "tool-approval-request",
    "tool-output-available",
    "tool-output-error",
    "tool-output-denied",
    "source-url",
    "source-document",
    "finish-step",
    "finish",
    "error",
]


class UIChunk(Schema):
    """The data of an event. The SDK's own `UIMessageChunk` has its other fields."""

    model_config = ConfigDict(extra="allow")

    type: ChunkType


class UIStream(StreamAdapter):
    """All of a turn is one message, which a later request extends. See `StreamAdapter` for the methods."""

    ends_at_callers_calls = False

    def __init__(self, handle: TurnHandle, first_step: int = 1) -> None:
        super().__init__(handle, first_step)
        self._is_in_step = False
        self._text_count = 0
        self._cited: set[str] = set()

    def start(self, turn: Turn) -> Iterator[str]:
        """The metadata tells the client which turn to cancel or rate, and in which session."""
        yield _chunk("start", messageId=reply_id(turn), messageMetadata=metadata_of(turn))

    def step_start(self, step: int) -> Iterator[str]:
        """Ends the step before."""
        if self._is_in_step:
            yield _chunk("finish-step")
        self._is_in_step = True
        yield _chunk("start-step")

    def text_start(self, part: TextPart) -> Iterator[str]:
        """The SDK has no refusals, so those are text."""
        self._text_count += 1
        yield _chunk("reasoning-start" if part.type == "reasoning" else "text-start", id=self._text_id)

    def text_delta(self, part: TextPart, text: str) -> Iterator[str]:
        """Extends the open part."""
        yield _chunk("reasoning-delta" if part.type == "reasoning" else "text-delta", id=self._text_id, delta=text)

    def text_end(self, part: TextPart, whole: str, ended: Turn | None) -> Iterator[str]:
        """Completes the open part, and adds the sources that it is the first to cite."""
        yield _chunk("reasoning-end" if part.type == "reasoning" else "text-end", id=self._text_id)
        yield from map(sse.event, newly_cited(replace(part, text=whole), self.sources, self._cited))

    def call(self, call: ToolCall) -> Iterator[str]:
        """An approval has the ID of its call."""
        yield _chunk("tool-input-start", toolName=call.name, **call_title(call), **call_fields(call))
        yield _chunk(
            "tool-input-available", toolName=call.name, input=call.arguments, **call_title(call), **call_fields(call)
        )
        if call.state == "awaiting_approval" and call.approver != "agent":
            yield _chunk("tool-approval-request", toolCallId=call.id, approvalId=call.id)

    def result(self, call: ToolCall, result: ToolResult) -> Iterator[str]:
        """Gives the call its output, its error or its denial."""
        if call.state == "denied":
            yield _chunk("tool-output-denied", toolCallId=call.id)
        elif result.is_error:
            yield _chunk("tool-output-error", errorText=error_text(result), **call_fields(call))
        else:
            yield _chunk("tool-output-available", output=result.output, **call_fields(call))

    def finish(self, turn: Turn) -> Iterator[str]:
        """A turn that has no answer for a known reason shows that as an error."""
        is_waiting = turn.status == "waiting"
        # While the message ends with answered calls, the SDK sends it again. An empty step tells it that all is done.
        if not (self._is_in_step or is_waiting):
            yield from self.step_start(self.first_step)
        if self._is_in_step:
            yield _chunk("finish-step")
        if problem := problem_of(turn):
            yield _chunk("error", errorText=problem.message)
        else:
            reason = "tool-calls" if is_waiting else (turn.finish_reason or "other").replace("_", "-")
            # The SDK keeps an empty step only if something then changes the message, as metadata does.
            yield _chunk("finish", finishReason=reason, messageMetadata=metadata_of(turn))
        yield sse.END

    @property
    def _text_id(self) -> str:
        return "reply" if self._text_count == 1 else f"reply-{self._text_count}"


def _chunk(kind: ChunkType, /, **fields: Any) -> str:
    return sse.event({"type": kind, **fields})
