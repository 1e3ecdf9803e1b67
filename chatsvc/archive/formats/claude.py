"""A conversation in Claude's `conversations.json`: a list of messages, which newer exports link into a tree."""

from typing import Any, Literal

from chatsvc.archive.formats.conversation import EDIT, Conversation, Exported, Many, Time


class _Block(Exported):
    type: str = "text"
    text: str | None = None
    name: str | None = None
    input: Any = None

    @property
    def document(self) -> str | None:
        """What a call has written for the user: an artifact, a change to one, or a file."""
        match self.name, self.input:
            case ("artifacts", {"content": str(text)}) | ("create_file", {"file_text": str(text)}):
                return text
            case ("artifacts", {"new_str": str(text)}):
                return f"{EDIT}\n{text}"
        return None


class _Attachment(Exported):
    file_name: str | None = None
    extracted_content: str | None = None


class _Message(Exported):
    uuid: str | None = None
    parent_message_uuid: str | None = None
    sender: Literal["human", "assistant"]
    text: str | None = None
    content: Many[_Block] = []
    attachments: Many[_Attachment] = []
    files: Many[Any] = []
    created_at: Time = None

    def add_to(self, conversation: Conversation) -> None:
        # Where there are blocks, `text` repeats them, with reasoning and placeholders mixed in.
        texts = [it.text if it.type == "text" else it.document for it in self.content] or [self.text]
        for block in (it for it in self.content if it.type != "text" and not it.document):
            conversation.left_out["tool_messages" if block.type.startswith("tool_") else "other_parts"] += 1
        attached = [
            f"[Attached: {it.file_name or 'pasted text'}]\n{it.extracted_content}"
            for it in self.attachments
            if it.extracted_content
        ]
        conversation.left_out["attachments"] += len(self.attachments) - len(attached) + len(self.files)
        documents = [*attached, *filter(None, (it.document for it in self.content))]
        role: Literal["user", "assistant"] = "user" if self.sender == "human" else "assistant"
        conversation.say(role, [*attached, *filter(None, texts)], self.created_at, documents)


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
