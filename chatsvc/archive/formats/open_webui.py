"""A chat that Open WebUI has exported: a tree of messages, and the ID of its current leaf."""

import re
from dataclasses import replace
from typing import Any

from pydantic import Field

from chatsvc.archive.formats.conversation import Conversation, Exported, Many, Time

# Open WebUI writes reasoning and tool calls into a reply as folded blocks.
_FOLDED = re.compile(r'<details type="(reasoning|tool_calls|code_interpreter)"(?:(?!<details ).)*?</details>\s*', re.S)


class _Part(Exported):
    text: str | None = None


class _OutputItem(Exported):
    type: str = "message"
    content: Many[_Part] = []


class _Message(Exported):
    parent: str | None = Field(None, alias="parentId")
    role: str
    content: str | None = None
    output: Many[_OutputItem] = []  # newer versions keep a reply here
    files: Many[Any] = []
    timestamp: Time = None

    def add_to(self, conversation: Conversation) -> None:
        conversation.left_out["attachments"] += len(self.files)
        if self.role == "user":
            conversation.say("user", [self.content or ""], self.timestamp)
            return
        if self.role != "assistant":
            conversation.left_out["system_messages" if self.role == "system" else "tool_messages"] += 1
            return
        if self.content:
            texts, others = [_FOLDED.sub("", self.content)], _FOLDED.findall(self.content)
        else:
            texts = [part.text or "" for item in self.output if item.type == "message" for part in item.content]
            others = [item.type for item in self.output if item.type != "message"]
        conversation.left_out.update("other_parts" if kind == "reasoning" else "tool_messages" for kind in others)
        conversation.say("assistant", texts, self.timestamp)


class _History(Exported):
    messages: dict[str, _Message] = {}
    current_id: str | None = Field(None, alias="currentId")


class OpenWebUiChat(Exported):
    """The conversation itself, which some files hold with nothing around it."""

    id: str | None = None
    title: str | None = None
    timestamp: Time = None
    history: _History = _History()
    messages: Many[_Message] = []  # the current branch, for files that have no tree

    def read(self) -> Conversation:
        """Its messages, up to the current one."""
        conversation, tree = Conversation(self.title, self.timestamp, f"open-webui {self.id}"), self.history.messages
        branch = conversation.follow({key: message.parent for key, message in tree.items()}, self.history.current_id)
        for message in [tree[key] for key in branch] or self.messages:
            message.add_to(conversation)
        return conversation


class OpenWebUiRecord(Exported):
    """One item of the file."""

    id: str | None = None
    title: str | None = None
    created_at: Time = None
    chat: OpenWebUiChat

    def read(self) -> Conversation:
        """Its chat, under the record's own title and time."""
        chat = self.chat.read()
        title, created_at = self.title or chat.title, self.created_at or chat.created_at
        return replace(chat, title=title, created_at=created_at, source_id=f"open-webui {self.id}")
