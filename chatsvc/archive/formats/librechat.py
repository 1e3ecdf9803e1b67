"""A conversation that LibreChat has exported as JSON: its messages in a list, or nested as `children`."""

from typing import Any

from pydantic import AliasChoices, Field

from chatsvc.archive.formats.conversation import Conversation, Exported, Many, Time


class _Block(Exported):
    type: str = "text"
    text: str | dict[str, Any] | None = None


class _Message(Exported):
    id: str | None = Field(None, alias="messageId")
    parent: str | None = Field(None, alias="parentMessageId")
    is_from_user: bool = Field(False, alias="isCreatedByUser")
    text: str | None = None
    content: Many[_Block | None] = []
    files: Many[Any] = []
    error: bool | None = False
    created_at: Time = Field(None, alias="createdAt")
    children: Many[dict[str, Any]] = []  # validated one by one, since they nest as deep as the conversation is long

    def add_to(self, conversation: Conversation) -> None:
        if self.error:  # its text is that of an error, and not a reply
            conversation.left_out["other_parts"] += 1
            return
        texts = []
        for block in filter(None, self.content):
            if block.type == "text":
                texts.append(str(block.text.get("value", "")) if isinstance(block.text, dict) else block.text or "")
            else:
                conversation.left_out["tool_messages" if block.type == "tool_call" else "other_parts"] += 1
        conversation.left_out["attachments"] += len(self.files)
        conversation.say("user" if self.is_from_user else "assistant", texts or [self.text or ""], self.created_at)


class LibreChatConversation(Exported):
    """The whole file."""

    id: str | None = Field(None, alias="conversationId")
    title: str | None = None
    messages: Many[dict[str, Any]] = Field(validation_alias=AliasChoices("messagesTree", "messages"))

    def read(self) -> Conversation:
        """The file does not say which branch was shown. This takes the one that LibreChat opens with: the last."""
        conversation = Conversation(self.title, None, f"librechat {self.id}")
        messages, parents = dict[str, _Message](), dict[str, str | None]()
        pending: list[tuple[dict[str, Any], str | None]] = [(fields, None) for fields in reversed(self.messages)]
        while pending:
            fields, parent = pending.pop()
            message = _Message.model_validate(fields)
            key = message.id or str(len(messages))
            messages[key], parents[key] = message, parent or message.parent
            pending += [(child, key) for child in reversed(message.children)]
        for key in conversation.follow(parents, None):
            messages[key].add_to(conversation)
        return conversation
