"""Messages with roles, which is how prompts are sent to models."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Role = Literal["system", "user", "assistant", "tool"]
# The `fields` of a message that hold signed reasoning: on Anthropic's API, and on OpenRouter's.
THINKING_BLOCKS, REASONING_DETAILS = "thinking_blocks", "reasoning_details"


@dataclass(frozen=True)
class SentCall:
    """A tool call as it goes back to a model. `arguments` is JSON, and `fields` is whatever else its server wants."""

    id: str
    name: str
    arguments: str
    fields: Mapping[str, Any]


class Message(NamedTuple):
    """One message of a prompt."""

    role: Role
    content: str
    images: tuple[str, ...] = ()  # file IDs
    calls: tuple[SentCall, ...] = ()
    call_id: str | None = None  # the call that a tool's message answers
    fields: Mapping[str, Any] | None = None  # see `ModelState`
    extra_tokens: int = 0  # what the images and `fields` take
    commentary_chars: int = 0  # so much of the start of an assistant's `content` was commentary


_DEFAULTS = tuple(Message._field_defaults.values())


def plain_exchange(message: str, reply: str) -> tuple[Message, Message]:
    """A user's text and the reply to it. A window has hundreds, and `Message(...)` would take twice as long."""
    new = tuple.__new__
    return new(Message, ("user", message, *_DEFAULTS)), new(Message, ("assistant", reply, *_DEFAULTS))
