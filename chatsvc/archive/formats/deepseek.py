"""A conversation in DeepSeek's `conversations.json`: a tree of nodes, whose messages are made of typed fragments."""

from typing import Any

from chatsvc.archive.formats.conversation import Conversation, Exported, Many, Time


class _Fragment(Exported):
    type: str
    content: Any = None


class _Message(Exported):
    inserted_at: Time = None
    fragments: Many[_Fragment] = []
    files: Many[Any] = []

    def add_to(self, conversation: Conversation) -> None:
        asked, answered = (
            [it.content for it in self.fragments if it.type == kind and isinstance(it.content, str)]
            for kind in ("REQUEST", "RESPONSE")
        )
        conversation.left_out["other_parts"] += len(self.fragments) - len(asked) - len(answered)
        conversation.left_out["attachments"] += len(self.files)
        if asked:
            conversation.say("user", asked, self.inserted_at)
        if answered:
            conversation.say("assistant", answered, self.inserted_at)


class _Node(Exported):
    parent: str | None = None
    message: _Message | None = None


class DeepSeekConversation(Exported):
    """One item of the file."""

    id: str | None = None
    title: str | None = None
    inserted_at: Time = None
    mapping: dict[str, _Node]

    def read(self) -> Conversation:
        """The messages of its last branch, since the file does not say which was current."""
        conversation = Conversation(self.title, self.inserted_at, f"deepseek {self.id}")
        for node_id in conversation.follow({key: node.parent for key, node in self.mapping.items()}, None):
            if message := self.mapping[node_id].message:
                message.add_to(conversation)
        return conversation


def has_fragments(mapping: dict[str, Any]) -> bool:
    """Whether a `mapping` is DeepSeek's, and not ChatGPT's."""
    messages = (node.get("message") for node in mapping.values() if isinstance(node, dict))
    return any(isinstance(it, dict) and "fragments" in it for it in messages)
