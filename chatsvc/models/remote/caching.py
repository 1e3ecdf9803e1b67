"""Decides how to ask a server to cache a prompt, and at which messages."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from chatsvc.domain.messages import Message
from chatsvc.models.backend import CompletionRequest

# `key` only steers the routing. With the other two, the server caches no more than what is marked.
CacheStyle = Literal["none", "key", "breakpoints", "cache_control"]
MAX_MARKS = 4

CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


@dataclass(frozen=True)
class CacheHints:
    """What one request tells the server about caching."""

    style: CacheStyle = "none"
    key: str | None = None
    marked: Collection[int] = ()  # the indexes of messages
    is_one_off: bool = False

    @classmethod
    def of(cls, request: CompletionRequest, style: CacheStyle) -> "CacheHints":
        """A request with no cache key, such as one for a summary, will not be repeated, and so is not marked."""
        if style in ("none", "key") or not request.sampling.cache_key:
            return cls(style, request.sampling.cache_key, is_one_off=request.sampling.is_one_off)
        return cls(style, request.sampling.cache_key, _marked(request, style))

    def mark(self, index: int) -> dict[str, object]:
        """The fields to add to the last block of this message."""
        return {} if index not in self.marked else dict(BREAKPOINT if self.style == "breakpoints" else CACHE_CONTROL)

    @property
    def openai_parameters(self) -> dict[str, object]:
        """OpenAI's implicit breakpoint would write a last message that is never read again, so it is switched off."""
        if self.style not in ("key", "breakpoints"):
            return {}
        is_explicit = self.marked or self.is_one_off
        return {"prompt_cache_key": self.key, "prompt_cache_options": {"mode": "explicit"} if is_explicit else None}


def _marked(request: CompletionRequest, style: CacheStyle) -> list[int]:
    """The system text, the end of what the next turn will repeat, and the end of what the next step will.

    The marks that are left go where the previous prompt had its own, since a server looks only a short way back.
    """
    messages = request.messages

    def may_mark(message: Message) -> bool:
        return bool(message.content) and (message.role != "assistant" or style == "cache_control")

    markable = [index for index, message in enumerate(messages) if may_mark(message)]
    stable = [index for index in markable if index < request.stable_messages]
    system = [index for index in stable[:1] if messages[index].role == "system"]
    results = [index for index in markable if index >= request.stable_messages and messages[index].role == "tool"]
    next_step = results[-1:] if messages[-1].role == "tool" else []
    return list(dict.fromkeys([*next_step, *stable[-1:], *system, *_earlier(request, stable)]))[:MAX_MARKS]


def _earlier(request: CompletionRequest, stable: list[int]) -> list[int]:
    """The previous prompt's mark was on its own message, or just before that if the message held recalled text."""
    asked = [index for index, message in enumerate(request.messages) if message.role == "user"]
    previous = asked[-2] if len(asked) > 1 else -1
    return [index for index in stable if index <= previous][-2:][::-1]
