"""Counts a prompt's tokens as the model's server will."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from chatsvc.domain import Message
from chatsvc.prompts.frame import Exchange
from chatsvc.prompts.templates import Template

# Allowances for a chat server's unknown template. ChatML spends five or six tokens on a message, and OpenAI four.
MESSAGE_FRAMING = 6
REQUEST_FRAMING = 6


@dataclass(frozen=True)
class Meter:
    """`template` is the one that the prompt is spelled with, here or on the server, if that is known."""

    count: Callable[[str], int]
    template: Template | None = None
    start_tokens: int = 0

    def prompt(self, messages: Sequence[Message], text: str | None, window: Sequence[Exchange], day: date) -> int:
        if text is None and self.template:
            text = self.template.render(messages, day)
        if text is not None:
            return self.start_tokens + self.count(text)
        return REQUEST_FRAMING + MESSAGE_FRAMING * len(messages) + self._contents(messages, window)

    def _contents(self, messages: Sequence[Message], window: Sequence[Exchange]) -> int:
        """Uses the window's stored counts, unless folded system text has changed its first message."""
        if not window or messages[0].role != "system":
            return sum(self.count(message.content) for message in messages)
        around = [messages[0], *messages[1 + 2 * len(window) :]]
        return sum(turn.tokens for turn in window) + sum(self.count(message.content) for message in around)

    @cached_property
    def turn_framing(self) -> int:
        """What one more turn costs besides its two texts."""
        if not self.template:
            return 2 * MESSAGE_FRAMING
        asked, day = Message("user", "a"), date(2000, 1, 1)
        longer = self.template.render([asked, Message("assistant", "a"), asked], day)
        return self.count(longer) - self.count(self.template.render([asked], day)) - 2 * self.count("a")
