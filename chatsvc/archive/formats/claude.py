"""A conversation in Claude's `conversations.json`: a list of messages, which newer exports link into a tree."""

from typing import Any, Literal

from chatsvc.archive.formats.conversation import Conversation, Exported, Many, Time


class _Block(Exported):
    type: str = "text"
    text: str | None = None


class _Message(Exported):
    uuid: str | None = None
    parent_message_uuid: str | None = None
    sender: Literal["human", "assistant"]
    text: str | None = None
    content: Many[_Block] = []
    attachments: Many[Any] = []
    files: Many[Any] = []
    created_at: Time = None

    def add_to(self, conversation: Conversation) -> None:
        # Where there are blocks, `text` repeats them, with reasoning and placeholders mixed in.
        texts = (
            [block.text or "" for block in self.content if block.type == "text"] if self.content else [self.text or ""]
        )
        for block in (it for it in self.content if it.type != "text"):
            conversation.left_out["tool_messages" if block.type.startswith("tool_") else "other_parts"] += 1
        conversation.left_out["attachments"] += len(self.attachments) + len(self.files)
        conversation.say("user" if self.sender == "human" else "assistant", texts, self.created_at)


class ClaudeConversation(Exported):
    """One item of the file."""

    uuid: str | None = None
    name: str | None = None
    created_at: Time = None
    chat_messages: Many[_Message]
    current_leaf_message_uuid: str | None = None

    def read(self) -> Conversation:
        """Its messages, up to the newest."""
        conversation = Conversation(self.name, self.created_at, f"claude {self.uuid}")
        messages = {message.uuid or str(index): message for index, message in enumerate(self.chat_messages)}
        leaf = self.current_leaf_message_uuid or next(reversed(messages), None)
        for key in conversation.follow({key: it.parent_message_uuid for key, it in messages.items()}, leaf):
            messages[key].add_to(conversation)
        return conversation
