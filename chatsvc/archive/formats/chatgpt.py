"""A conversation in ChatGPT's `conversations.json`: a tree of nodes, and the ID of its current leaf."""

import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from chatsvc.archive.formats.conversation import EDIT, Conversation, Exported, Many, Time

# A marker is a name and its arguments between private-use characters, which only ChatGPT's own page can show.
_MARKER = re.compile("( ?)\ue200([^\ue200\ue201]*)\ue201|[\ue203\ue204\ue206]")
_CANVAS_TOOLS = ("canmore.create_textdoc", "canmore.update_textdoc")


class _Author(Exported):
    role: str


class _Content(Exported):
    content_type: str = "text"
    parts: Many[Any] = []
    text: Any = None


class _Details(Exported):
    is_visually_hidden_from_conversation: bool | None = False
    attachments: Many[Any] = []


class _Message(Exported):
    author: _Author
    content: _Content = _Content()
    create_time: Time = None
    recipient: str | None = "all"
    metadata: _Details | None = None

    def add_to(self, conversation: Conversation) -> None:
        role, parts, details = self.author.role, self.content.parts, self.metadata or _Details()
        if role == "system" or details.is_visually_hidden_from_conversation:
            is_blank = self.content.content_type == "text" and not any(parts)  # every conversation begins with one
            conversation.left_out["system_messages"] += not is_blank
        elif self.recipient in _CANVAS_TOOLS and (written := _canvas_texts(self.content.text or next(iter(parts), ""))):
            conversation.say("assistant", written, self.create_time, written)
        elif role not in ("user", "assistant") or self.recipient not in ("all", None):
            conversation.left_out["tool_messages"] += 1
        elif self.content.content_type not in ("text", "multimodal_text"):
            conversation.left_out["other_parts"] += 1
        else:
            # A spoken message has its words in an object, beside one for the recording.
            found = [part.get("text") if isinstance(part, dict) else part for part in parts]
            texts = [_MARKER.sub(_words_of, text) for text in found if isinstance(text, str)]
            markers = (it for text in found if isinstance(text, str) for it in _MARKER.finditer(text) if it[2])
            conversation.left_out["other_parts"] += sum(not (_words_of(it) or "cite" in it[2][:10]) for it in markers)
            conversation.left_out["attachments"] += max(len(parts) - len(texts), len(details.attachments))
            conversation.say("user" if role == "user" else "assistant", texts, self.create_time)


class _Node(Exported):
    parent: str | None = None
    message: _Message | None = None


class ChatGptConversation(Exported):
    """One item of the file."""

    id: str | None = None
    conversation_id: str | None = None
    title: str | None = None
    create_time: Time = None
    mapping: dict[str, _Node]
    current_node: str | None = None

    def read(self) -> Conversation:
        """Its visible messages."""
        conversation = Conversation(self.title, self.create_time, f"chatgpt {self.conversation_id or self.id}")
        for node_id in conversation.follow({key: node.parent for key, node in self.mapping.items()}, self.current_node):
            if message := self.mapping[node_id].message:
                message.add_to(conversation)
        return conversation


def _words_of(marker: re.Match[str]) -> str:
    """A name and a link keep their words. Citations, galleries and the like have none."""
    match (marker[2] or "").split("\ue202"):
        case ["url" | "link" | "video", words, *rest]:
            address = next((it for it in rest if it.startswith(("http://", "https://"))), None)
            return marker[1] + (f"[{words}]({address})" if address else words)
        case [kind, arguments, *_] if kind.endswith("entity"):
            match _parsed(arguments):
                case [_, str(name), *_]:
                    return marker[1] + name
    return ""


def _canvas_texts(arguments: object) -> list[str]:
    match _parsed(arguments):
        case {"content": str(text)}:
            return [text]
        case {"updates": list(updates)}:
            changes = (it.get("replacement") for it in updates if isinstance(it, dict))
            return [f"{EDIT}\n{it}" for it in changes if isinstance(it, str)]
    return []


def _parsed(text: object) -> object:
    with suppress(ValueError):
        return from_json(text) if isinstance(text, str) else None
    return None
