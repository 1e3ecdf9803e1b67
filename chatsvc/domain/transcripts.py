"""Groups a flat list of messages into turns.

Each message of the user begins a turn, and all that follows it belongs to that turn. So a greeting is a turn with no
message, and the first of two messages in a row is a turn with no reply.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime

from chatsvc.domain.parts import (
    FilePart,
    Part,
    TextKind,
    TextPart,
    ToolCall,
    ToolResult,
    calls_of,
    reply_of,
    with_calls_closed,
    with_calls_reopened,
    with_result,
)
from chatsvc.domain.sent_messages import SentFile, SentMessage, SentToolCall
from chatsvc.domain.tools import CallerResult
from chatsvc.domain.turns import PastTurn

MAX_PARTS_PER_TURN = 1000


@dataclass
class Transcript:
    """A list of messages, sorted into system texts and turns."""

    instructions: list[str] = field(default_factory=list)
    results: list[CallerResult] = field(default_factory=list)  # they came first, and answer calls that were not sent
    turns: list[PastTurn] = field(default_factory=list)


def group_into_turns(
    messages: Iterable[SentMessage], attach: Callable[[SentFile], FilePart | None], after: PastTurn | None = None
) -> Transcript:
    """Raises ValueError if a tool's output has no call. `attach` gives each file's part, or None to leave it out.

    With `after`, the first turn is that one, extended by any messages that come before the user's next.
    """
    transcript = Transcript()
    drafts = [_Draft(after.message, list(with_calls_reopened(after.content)), after.created_at)] if after else []
    for message in messages:
        if message.role == "system":
            transcript.instructions.append(message.text)
        elif message.role == "user":
            files = {part.file_id: part for file in message.files if (part := attach(file))}
            drafts.append(_Draft(message.text, list(files.values()), message.created_at))
        elif message.role == "assistant":
            drafts = drafts or [_Draft("", [], message.created_at)]
            drafts[-1].add_answer(message)
        elif drafts:
            drafts[-1].add_output(message)
        else:
            transcript.results.append(CallerResult(message.call_id, message.text))
    transcript.turns = [draft.to_turn() for draft in drafts if draft.message.strip() or draft.parts]
    return transcript


@dataclass
class _Draft:
    message: str
    parts: list[Part]
    created_at: datetime | None
    _call_ids: dict[str, str] = field(default_factory=dict)  # ours, where the client has used its own twice

    def add_answer(self, message: SentMessage) -> None:
        texts: dict[TextKind, str] = {"reasoning": message.reasoning, "text": message.text, "refusal": message.refusal}
        texts = {kind: text for kind, text in texts.items() if text.strip()}
        if not (texts or message.calls):
            return
        if len(self.parts) + len(message.calls) > MAX_PARTS_PER_TURN:
            raise ValueError(f"a turn has more than {MAX_PARTS_PER_TURN} parts")
        step = self._step_for(has_text=bool(texts))
        self.parts += [TextPart(text, kind, step) for kind, text in texts.items()]
        for call in message.calls:
            self.parts.append(ToolCall(self._own_id(call), call.name, call.arguments, "awaiting_result", step, True))

    def add_output(self, message: SentMessage) -> None:
        call_id = self._call_ids.get(message.call_id, message.call_id)
        if not (call := next((it for it in calls_of(self.parts) if it.id == call_id and it.is_awaiting), None)):
            raise ValueError(f"no call with the ID {message.call_id[:64]!r} awaits an output")
        self.parts = list(with_result(tuple(self.parts), call, "done", message.text))

    def to_turn(self) -> PastTurn:
        """Calls that have no output are closed as unanswered."""
        content = tuple(sorted(with_calls_closed(tuple(self.parts)), key=lambda part: part.step))
        return PastTurn(self.message, reply_of(content), self.created_at, content=content)

    def _step_for(self, *, has_text: bool) -> int:
        """Responses send a step's reasoning, text and calls as separate items, so those join the step before."""
        step = max((part.step for part in self.parts), default=0)
        so_far = [part for part in self.parts if part.step == step]
        is_over = any(isinstance(part, ToolResult) for part in so_far) or (has_text and bool(reply_of(so_far)))
        return step + 1 if is_over or not step else step

    def _own_id(self, call: SentToolCall) -> str:
        taken = {it.id for it in calls_of(self.parts)}
        self._call_ids[call.id] = f"{call.id}_{len(self.parts)}" if call.id in taken else call.id
        return self._call_ids[call.id]
