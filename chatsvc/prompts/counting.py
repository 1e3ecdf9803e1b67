"""Counts a prompt's tokens as the model's server will."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from chatsvc.domain.messages import Message
from chatsvc.prompts.inputs import HistoryTurn
from chatsvc.prompts.templates import Template

# The tokens assumed for a chat server's unknown template. For a message, ChatML spends five or six, and OpenAI four.
MESSAGE_OVERHEAD = 6
REQUEST_OVERHEAD = 6


@dataclass(frozen=True)
class TokenCounter:
    """Counts text and whole prompts. `template` is the one that renders them, here or on the server, if it is known."""

    count: Callable[[str], int]
    template: Template | None = None
    start_tokens: int = 0

    def count_prompt(
        self, messages: Sequence[Message], text: str | None, window: Sequence[HistoryTurn], day: date
    ) -> int:
        """The tokens of a rendered prompt, including the template's markers."""
        if text is None and self.template:
            text = self.template.render(messages, day)
        if text is not None:
            return self.start_tokens + self.count(text)
        return REQUEST_OVERHEAD + MESSAGE_OVERHEAD * len(messages) + self._count_contents(messages, window)

    def _count_contents(self, messages: Sequence[Message], window: Sequence[HistoryTurn]) -> int:
        """Use the window's stored counts, unless its messages were joined to each other or to the system text."""
        is_unjoined = len(messages) == 2 * len(window) + 2 and messages[0].role == "system"
        if not (window and is_unjoined):
            return sum(self.count(message.content) for message in messages)
        around = [messages[0], messages[-1]]
        return sum(turn.tokens for turn in window) + sum(self.count(message.content) for message in around)

    @cached_property
    def turn_overhead(self) -> int:
        """The tokens that one more turn costs besides its two texts."""
        if not self.template:
            return 2 * MESSAGE_OVERHEAD
        asked, day = Message("user", "a"), date(2000, 1, 1)
        longer = self.template.render([asked, Message("assistant", "a"), asked], day)
        return self.count(longer) - self.count(self.template.render([asked], day)) - 2 * self.count("a")
