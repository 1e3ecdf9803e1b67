"""A plain list of messages, as OpenAI's fine-tuning files, ShareGPT and LangChain have them."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field, ValidationError

from chatsvc.archive.formats.conversation import Conversation, Exported, Many, Time
from chatsvc.concurrency import cooperatively
from chatsvc.domain.sent_messages import read_message
from chatsvc.domain.validation import Name, describe_errors

# ShareGPT's data for tool use has these, with no IDs by which to pair them.
_SHAREGPT_TOOL_ROLES = ("function_call", "observation", "function", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def is_message(value: object) -> bool:
    """Whether a value is a single message, and not a conversation."""
    match value:
        case {"role": _, "content": _} | {"role": _, "tool_calls": _} | {"from": _, "value": _}:
            return True
        case {"type": str(), "data": {"content": _}}:
            return True
    return False


class _Timed(Exported):
    timestamp: Time = Field(None, validation_alias=AliasChoices("timestamp", "created_at"))


class _LangChainCall(Exported):
    id: str | None = None
    name: str
    args: dict[str, Any] = {}


class _LangChainData(Exported):
    content: Any = ""
    role: str | None = None  # only a `chat` message has one
    tool_calls: Many[_LangChainCall] = []
    tool_call_id: str | None = None

    def as_openai(self, kind: str) -> dict[str, Any]:
        calls = [
            {"id": it.id or it.name, "function": {"name": it.name, "arguments": it.args}} for it in self.tool_calls
        ]
        content = self.content
        if isinstance(content, list):
            content = [{"type": "text", "text": it} if isinstance(it, str) else it for it in content]
        role = self.role or kind.removesuffix("MessageChunk")
        return {"role": role, "content": content, "tool_calls": calls, "tool_call_id": self.tool_call_id}


class MessageList(Exported):
    """An object with a list of messages."""

    messages: Many[Any] = Field(validation_alias=AliasChoices("messages", "conversations"))
    user: Name | None = None
    title: str | None = None
    created_at: Time = None

    def read(self) -> Conversation:
        """Its messages, with their tool calls. Raises ValueError, giving the number of a faulty one."""
        conversation = Conversation(self.title, self.created_at, user=self.user)
        for number, item in enumerate(cooperatively(self.messages), 1):
            try:
                _add(conversation, item)
            except ValueError as error:
                cause = describe_errors(error).rstrip(".") if isinstance(error, ValidationError) else error
                raise ValueError(f"message {number}: {cause}") from None
        return conversation


def _add(conversation: Conversation, item: Any) -> None:
    fields = item
    match item:
        case {"from": role} if role in _SHAREGPT_TOOL_ROLES:
            conversation.left_out["tool_messages"] += 1
            return
        case {"role": "function"} | {"type": "function", "data": _} | {"function_call": dict()}:
            conversation.left_out["tool_messages"] += 1
            return
        case {"type": str(kind), "data": dict(data)}:
            fields = _LangChainData.model_validate(data).as_openai(kind)
    match fields:
        case {"content": list(parts)} if all(isinstance(part, dict) for part in parts):
            texts = [part for part in parts if part.get("type") in _TEXT_PARTS]
            for part in (it for it in parts if it.get("type") not in _TEXT_PARTS):
                is_file = any(word in str(part.get("type")) for word in ("image", "file", "audio", "document"))
                conversation.left_out["attachments" if is_file else "other_parts"] += 1
            fields = fields | {"content": texts}
    message = read_message(fields)
    conversation.messages.append(replace(message, created_at=_Timed.model_validate(item).timestamp))
