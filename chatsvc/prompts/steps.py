"""Writes a turn's tool calls and results as messages.

Past prompts are rebuilt with these functions, so their results must never change.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from chatsvc.domain.messages import REASONING_DETAILS, THINKING_BLOCKS, Message, SentCall
from chatsvc.domain.parts import (
    ModelState,
    Part,
    SourcePart,
    TextPart,
    ToolCall,
    ToolResult,
    as_text,
    calls_of,
    next_step,
    reply_of,
    sources_of,
)
from chatsvc.domain.text import digest

# The reply of a turn that ended after its tool calls. Some servers refuse a user's message straight after a result.
NO_REPLY = "(No reply was given.)"
MIN_RESULT_BYTES = 80


@dataclass(frozen=True)
class StepWriter:
    """Writes the steps of all the turns in one prompt."""

    model: str | None  # the model that the prompt is for
    escape: Callable[[str], str]
    reply_text: Callable[[str], str]
    source_text: Callable[[SourcePart], str]
    keeps_signatures: bool = False  # reasoning that is dropped for room leaves what a server cannot do without
    _used_ids: set[str] = field(default_factory=set)

    def messages(self, content: Sequence[Part], max_result_bytes: int | None, reasoning_from: int) -> list[Message]:
        """For each step, the model's message and then the results of its calls, in the order of the calls.

        The steps before number `reasoning_from` go without their reasoning.
        """
        messages: list[Message] = []
        for step, parts in groupby((part for part in content if part.step), lambda part: part.step):
            messages += self._step(list(parts), max_result_bytes, with_reasoning=step >= reasoning_from)
        return messages

    def earlier_messages(self, content: Sequence[Part], budget: int, *, is_abridged: bool) -> list[Message]:
        """The steps of an earlier turn. Its reasoning may take a quarter of the `budget`.

        If it `is_abridged`, its results share half as many bytes as the budget has tokens.
        """
        room, sizes = budget // 2, sorted(len(part.text.encode()) for part in content if isinstance(part, ToolResult))
        while sizes and sizes[0] * len(sizes) <= room:  # a short result leaves the rest of its share to the others
            room -= sizes.pop(0)
        share = max(MIN_RESULT_BYTES, room // len(sizes)) if sizes and is_abridged else None
        has_room_for_reasoning = reasoning_tokens(content) <= budget // 4
        reasoning_from = 0 if has_room_for_reasoning else next_step(content) + 1
        return replace(self, keeps_signatures=False).messages(content, share, reasoning_from)

    def _step(self, parts: Sequence[Part], max_result_bytes: int | None, *, with_reasoning: bool) -> Iterator[Message]:
        states = (part for part in parts if isinstance(part, ModelState) and part.model == self.model)
        state = next(states, ModelState("", 0))
        if not with_reasoning:
            state = replace(
                state, fields={name: self._emptied(name, it) for name, it in state.fields.items()}, tokens=0
            )
        calls = {call.id: self._sent_call(call, state) for call in calls_of(parts)}
        if (text := self.reply_text(reply_of(parts))) or calls:
            commentary = self.reply_text(
                reply_of([it for it in parts if isinstance(it, TextPart) and it.is_commentary])
            )
            yield Message(
                "assistant",
                text,
                calls=tuple(calls.values()),
                fields=state.fields,
                extra_tokens=state.tokens,
                commentary_chars=len(commentary) if text.startswith(commentary) else 0,
            )
        results = {part.id: part for part in parts if isinstance(part, ToolResult)}
        for our_id, call in calls.items():
            output = self.escape(_within(results[our_id].text, max_result_bytes))
            given = [source_within(it, max_result_bytes) for it in sources_of(parts) if it.call_id == our_id]
            output += f"\n\n{''.join(map(self.source_text, given)).rstrip()}" if given else ""
            yield Message("tool", f"Error: {output}" if results[our_id].is_error else output, call_id=call.id)

    def _emptied(self, name: str, value: Any) -> Any:
        """A server that wants the field accepts it empty. Within the running turn, it may insist on signed items."""
        if self.keeps_signatures and name == THINKING_BLOCKS:
            return value
        if self.keeps_signatures and name == REASONING_DETAILS:
            return [item for item in value if item.get("signature") or item.get("data")]
        return type(value)()

    def _sent_call(self, call: ToolCall, state: ModelState) -> SentCall:
        """A model gets its own ID for the call back, unless the prompt has that one already."""
        fields = dict(state.call_fields.get(call.id, {}))
        their_id = fields.pop("id", None)
        own_id = digest(call.id)[:9] if call.asked_in else call.id  # the prompt may hold the pending call too
        sent_id = their_id if their_id and their_id not in self._used_ids else own_id
        self._used_ids.add(sent_id)
        return SentCall(sent_id, call.name, self.escape(as_text(call.arguments)), fields)


def without_model_state(content: Sequence[Part]) -> list[Part]:
    """The parts without anything that a server wanted back."""
    return [part for part in content if not isinstance(part, ModelState)]


def source_within(source: SourcePart, max_bytes: int | None) -> SourcePart:
    """A hook's or a tool's document is shortened as a result is. One that the request brought stays whole."""
    return replace(source, text=_within(source.text, max_bytes)) if source.role == "tool" else source


def _within(text: str, max_bytes: int | None) -> str:
    """Bytes track tokens better than characters do, and need no tokenizer when the prompt is rebuilt."""
    return shortened(text, len(text.encode()[:max_bytes].decode(errors="ignore")))


def reasoning_tokens(content: Sequence[Part], from_step: int = 0) -> int:
    """What the reasoning that goes back to the model takes, from this step on."""
    return sum(part.tokens for part in content if isinstance(part, ModelState) and part.step >= from_step)


def shortened(text: str, max_chars: int) -> str:
    """`text`, or its start with a note on how much is missing."""
    if len(text) <= max_chars:
        return text
    return f"{text[:max_chars]}\n[Shortened: {len(text) - max_chars} more characters are not shown.]"


def without_tool_roles(messages: Sequence[Message]) -> list[Message]:
    """The same conversation for a model that knows no tools: calls and results become text, and roles alternate."""
    plain: list[Message] = []
    for message in messages:
        if message.role == "tool":
            message = Message("user", f"[The tool gave: {message.content}]")
        elif message.role == "assistant":
            calls = (f"[Called the tool {call.name} with {call.arguments}]" for call in message.calls)
            message = Message("assistant", "\n".join(filter(None, [message.content, *calls])))
        if plain and plain[-1].role == message.role:
            message = message._replace(content=f"{plain.pop().content}\n{message.content}")
        plain.append(message)
    return plain
