"""Writes a turn's tool calls and results as messages.

Past prompts are rebuilt with these functions, so their results must never change.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from chatsvc.domain.messages import Message, SentCall
from chatsvc.domain.parts import ModelState, Part, ToolCall, ToolResult, as_text, calls_of, reply_of

# The reply of a turn that ended after its tool calls. Some servers refuse a user's message straight after a result.
NO_REPLY = "(No reply was given.)"


@dataclass(frozen=True)
class StepWriter:
    """Writes the steps of all the turns in one prompt."""

    model: str | None  # the model that the prompt is for
    escape: Callable[[str], str]
    reply_text: Callable[[str], str]
    _used_ids: set[str] = field(default_factory=set)

    def messages(self, content: Sequence[Part], max_result_chars: int | None) -> list[Message]:
        """For each step, the model's message and then the results of its calls, in the order of the calls."""
        steps = groupby((part for part in content if part.step), lambda part: part.step)
        return [message for _, parts in steps for message in self._step(list(parts), max_result_chars)]

    def _step(self, parts: Sequence[Part], max_result_chars: int | None) -> Iterator[Message]:
        states = (part for part in parts if isinstance(part, ModelState) and part.model == self.model)
        state = next(states, ModelState("", 0))
        calls = {call.id: self._sent_call(call, state) for call in calls_of(parts)}
        if (text := self.reply_text(reply_of(parts))) or calls:
            yield Message(
                "assistant", text, calls=tuple(calls.values()), fields=state.fields, extra_tokens=state.tokens
            )
        results = {part.id: part for part in parts if isinstance(part, ToolResult)}
        for our_id, call in calls.items():
            output = self.escape(shortened(results[our_id].text, max_result_chars))
            yield Message("tool", f"Error: {output}" if results[our_id].is_error else output, call_id=call.id)

    def _sent_call(self, call: ToolCall, state: ModelState) -> SentCall:
        """A model gets its own ID for the call back, unless the prompt has that one already."""
        fields = dict(state.call_fields.get(call.id, {}))
        their_id = fields.pop("id", None)
        sent_id = their_id if their_id and their_id not in self._used_ids else call.id
        self._used_ids.add(sent_id)
        return SentCall(sent_id, call.name, self.escape(as_text(call.arguments)), fields)


def shortened(text: str, max_chars: int | None) -> str:
    """`text`, or its start with a note on how much is missing."""
    if max_chars is None or len(text) <= max_chars:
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
