"""Messages with roles: how prompts are sent to models, and how other products write conversations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from chatsvc.domain.text import require_storable
from chatsvc.domain.turns import PastTurn

Role = Literal["system", "user", "assistant", "tool"]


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


_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer", "系统"), "system"),
    **dict.fromkeys(("user", "human", "用户"), "user"),
    **dict.fromkeys(("assistant", "ai", "bot", "gpt", "model", "助手"), "assistant"),
}


def normalise_role(name: object) -> Role:
    """Translate another product's role name, such as `human`. Raises ValueError if it is unknown."""
    if role := _ROLES.get(str(name).strip().casefold()):
        return role
    raise ValueError(f"unknown role {str(name)[:40]!r}; use system, user or assistant")


def read_message(item: object) -> Message:
    """Parse a message in the format of OpenAI, ShareGPT or the AI SDK. Raises ValueError if it is not text."""
    if not isinstance(item, dict):
        raise ValueError("a message should be an object with a role and content")
    if (kind := item.get("type") or "message") != "message":
        raise ValueError(f"only text messages are supported, not items of type {str(kind)[:40]!r}")
    if tools := next((name for name in ("tool_calls", "function_call") if item.get(name)), None):
        raise ValueError(f"only text is supported, not {tools}")
    role = normalise_role(item.get("role", item.get("from")))
    content = next((item[name] for name in ("content", "value", "parts") if name in item), None)
    if not isinstance(content, str | list):
        raise ValueError("a message's content should be text, or a list of text parts")
    return Message(role, require_storable(content if isinstance(content, str) else "\n".join(map(_part_text, content))))


def read_messages(items: Sequence[object]) -> list[Message]:
    """Parse a list of messages. Raises ValueError, giving the number of the faulty one."""
    messages = []
    for number, item in enumerate(items, 1):
        try:
            messages.append(read_message(item))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    return messages


def _part_text(part: object) -> str:
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if isinstance(part, dict) and kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
        return str(part["text"])
    raise ValueError(f"only text is supported, not a part of type {str(kind)[:40]!r}")


def pair_into_turns(messages: Sequence[Message]) -> list[PastTurn]:
    """Pair each user message with its reply. Raises ValueError if the roles do not alternate."""
    for index, message in enumerate(messages):
        if message.role != (expected := "assistant" if index % 2 else "user"):
            raise ValueError(f"not whole turns: a message from '{message.role}' stands where '{expected}' should")
        if expected == "user" and not message.content.strip():
            raise ValueError("a user message is empty")
    if len(messages) % 2:
        raise ValueError("not whole turns: the last user message has no reply")
    return [PastTurn(asked.content, reply.content) for asked, reply in zip(messages[::2], messages[1::2], strict=True)]
