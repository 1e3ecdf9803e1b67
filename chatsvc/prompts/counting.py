"""Counts a prompt's tokens as the model's server will."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from chatsvc.domain.messages import Message
from chatsvc.domain.parts import as_text
from chatsvc.domain.tools import ToolDefinition
from chatsvc.prompts.steps import without_tool_roles
from chatsvc.prompts.templates import Template

# The tokens assumed for a chat server's unknown template. For a message, ChatML spends five or six, and OpenAI four.
MESSAGE_OVERHEAD = 6
REQUEST_OVERHEAD = 6
# Templates explain how to call tools in about this many tokens, and wrap each definition and each call in a few more.
TOOLS_OVERHEAD, DEFINITION_OVERHEAD, CALL_OVERHEAD = 120, 24, 16


@dataclass(frozen=True)
class TokenCounter:
    """Counts text and whole prompts. `template` is the one that renders them, here or on the server, if it is known."""

    count: Callable[[str], int]
    template: Template | None = None
    start_tokens: int = 0

    def count_prompt(self, messages: Sequence[Message], text: str | None, day: date) -> int:
        """The tokens of a rendered prompt, including the template's markers but not the definitions of tools."""
        if text is not None:
            return self.start_tokens + self.count(text)
        beyond_text = _beyond_text(messages)
        if any(message.calls for message in messages):
            messages = without_tool_roles(messages)
        if self.template:
            return self.start_tokens + self.count(self.template.render(messages, day)) + beyond_text
        contents = sum(self.count(message.content) for message in messages)
        return REQUEST_OVERHEAD + MESSAGE_OVERHEAD * len(messages) + contents + beyond_text

    def count_turn(self, messages: Sequence[Message]) -> int:
        """The tokens of one turn's messages, less `turn_overhead`."""
        plain = without_tool_roles(messages)
        markers = max(0, len(plain) - 2) * self.turn_overhead // 2
        return sum(self.count(message.content) for message in plain) + markers + _beyond_text(messages)

    def count_tools(self, tools: Sequence[ToolDefinition]) -> int:
        """The tokens that offering these tools adds to a prompt."""
        texts = (f"{tool.name} {tool.description} {as_text(tool.parameters)}" for tool in tools)
        return TOOLS_OVERHEAD + sum(DEFINITION_OVERHEAD + self.count(text) for text in texts) if tools else 0

    @cached_property
    def turn_overhead(self) -> int:
        """The tokens that one more turn costs besides its two texts."""
        if not self.template:
            return 2 * MESSAGE_OVERHEAD
        asked, day = Message("user", "a"), date(2000, 1, 1)
        longer = self.template.render([asked, Message("assistant", "a"), asked], day)
        return self.count(longer) - self.count(self.template.render([asked], day)) - 2 * self.count("a")


def _beyond_text(messages: Sequence[Message]) -> int:
    return sum(message.extra_tokens + CALL_OVERHEAD * len(message.calls) for message in messages)
