"""Writes a turn as the events of an AG-UI run."""

from collections.abc import Iterator, Mapping, Sequence

from ag_ui import core as ag
from flask import Response

from chatsvc.domain.parts import TextPart, ToolCall, ToolResult, as_text, calls_of
from chatsvc.domain.turns import Turn
from chatsvc.turns.stream import TurnHandle
from chatsvc.web import sse
from chatsvc.web.adapter.streams import StreamAdapter
from chatsvc.web.adapter.threads import metadata_of, problem_of
from chatsvc.web.ag_ui.messages import interrupts, reasoning_id, step_id, tool_message


class RunStream(StreamAdapter):
    """A run ends where its turn ends or waits. See `StreamAdapter` for the methods.

    With `rewind_to`, the client first goes back to those messages, since it has part of what follows.
    """

    ends_at_callers_calls = False

    def __init__(
        self, handle: TurnHandle, run: ag.RunAgentInput, first_step: int = 1, rewind_to: Sequence[ag.Message] = ()
    ) -> None:
        super().__init__(handle, first_step)
        self._run, self._rewind_to = run, rewind_to

    def start(self, turn: Turn) -> Iterator[str]:
        """The run has the client's own IDs."""
        yield _event(ag.RunStartedEvent(thread_id=self._run.thread_id, run_id=self._run.run_id))
        if self._rewind_to:
            yield _event(ag.MessagesSnapshotEvent(messages=list(self._rewind_to)))

    def text_start(self, part: TextPart) -> Iterator[str]:
        """The protocol has no refusals, so those are text."""
        if part.type == "reasoning":
            yield _event(ag.ReasoningStartEvent(message_id=self._id(part)))
            yield _event(ag.ReasoningMessageStartEvent(message_id=self._id(part)))
        else:
            yield _event(ag.TextMessageStartEvent(message_id=self._id(part), role="assistant"))

    def text_delta(self, part: TextPart, text: str) -> Iterator[str]:
        """Extends the open message."""
        kind = ag.ReasoningMessageContentEvent if part.type == "reasoning" else ag.TextMessageContentEvent
        if text:
            yield _event(kind(message_id=self._id(part), delta=text))

    def text_end(self, part: TextPart, whole: str, ended: Turn | None) -> Iterator[str]:
        """Completes the open message."""
        if part.type == "reasoning":
            yield _event(ag.ReasoningMessageEndEvent(message_id=self._id(part)))
            yield _event(ag.ReasoningEndEvent(message_id=self._id(part)))
        else:
            yield _event(ag.TextMessageEndEvent(message_id=self._id(part)))

    def call(self, call: ToolCall) -> Iterator[str]:
        """The client has a call that was decided later from the turn that made it."""
        if not call.asked_in:
            parent = step_id(self.turn, call.step)
            yield _event(
                ag.ToolCallStartEvent(tool_call_id=call.id, tool_call_name=call.name, parent_message_id=parent)
            )
            yield _event(ag.ToolCallArgsEvent(tool_call_id=call.id, delta=as_text(call.arguments)))
            yield _event(ag.ToolCallEndEvent(tool_call_id=call.id))

    def result(self, call: ToolCall, result: ToolResult) -> Iterator[str]:
        """A result that the client has sent, or has been sent, is left out."""
        known = self._rewind_to or self._run.messages
        if not any(it.role == "tool" and it.tool_call_id == call.id for it in known):
            message = tool_message(self.turn, result)
            yield _event(ag.ToolCallResultEvent(message_id=message.id, tool_call_id=call.id, content=message.content))

    def finish(self, turn: Turn) -> Iterator[str]:
        """A turn that has no answer for a known reason shows that as an error."""
        if problem := problem_of(turn):
            yield _event(ag.RunErrorEvent(message=problem.message, code=problem.code))
        else:
            ids = {"thread_id": self._run.thread_id, "run_id": self._run.run_id}
            yield _event(ag.RunFinishedEvent(**ids, result=_summary(turn), outcome=_outcome(turn)))

    def _id(self, part: TextPart) -> str:
        return (reasoning_id if part.type == "reasoning" else step_id)(self.turn, part.step)


class EmptyRun(RunStream):
    """The client has the turn already, and later ones too."""

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        """It only starts and finishes."""
        ids = {"thread_id": self._run.thread_id, "run_id": self._run.run_id}
        return sse.stream(map(_event, [ag.RunStartedEvent(**ids), ag.RunFinishedEvent(**ids)]), headers)


def _outcome(turn: Turn) -> ag.RunFinishedOutcome:
    if asking := interrupts(turn):
        return ag.RunFinishedInterruptOutcome(interrupts=asking)
    if turn.status == "cancelled":
        return ag.RunFinishedCancelledOutcome()
    pending = [call.id for call in calls_of(turn.content) if call.state == "awaiting_result"]
    return ag.RunFinishedSuccessOutcome(pending_tool_call_ids=pending or None)


def _summary(turn: Turn) -> dict[str, object]:
    sources = [{"id": it.id, "title": it.title, "url": it.url} for it in turn.cited_sources]
    return metadata_of(turn, sources=sources)


def _event(event: ag.BaseEvent) -> str:
    return sse.event(event.model_dump(mode="json", by_alias=True, exclude_none=True))
