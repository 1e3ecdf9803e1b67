"""A conversation in ChatGPT's `conversations.json`: a tree of nodes, and the ID of its current leaf."""

import re
from typing import Any

from chatsvc.archive.formats.conversation import Conversation, Exported, Many, Time

# A citation is written between two private-use characters, which only ChatGPT's own page can show.
_CITATION = re.compile(" ?\ue200(?:file)?cite\ue202[^\ue200\ue201]*\ue201")


class _Author(Exported):
    role: str


class _Content(Exported):
    content_type: str = "text"
    parts: Many[Any] = []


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
        elif role not in ("user", "assistant") or self.recipient not in ("all", None):
            conversation.left_out["tool_messages"] += 1
        elif self.content.content_type not in ("text", "multimodal_text"):
            conversation.left_out["other_parts"] += 1
        else:
            # A spoken message has its words in an object, beside one for the recording.
            found = [part.get("text") if isinstance(part, dict) else part for part in parts]
            texts = [_CITATION.sub("", text) for text in found if isinstance(text, str)]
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
