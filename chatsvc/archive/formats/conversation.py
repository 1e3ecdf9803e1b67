"""What every format is read into, and what their readers share."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from chatsvc.domain.sent_messages import SentMessage
from chatsvc.domain.text import repair_text
from chatsvc.domain.validation import Instant

EDIT = "[Part of the document was changed to:]"
T = TypeVar("T")
LeftOut = Literal["system_messages", "messages_on_other_branches", "tool_messages", "attachments", "other_parts"]
# ISO 8601, or seconds or milliseconds since 1970. Some products write 0 where they have none.
Time = Annotated[Instant | None, BeforeValidator(lambda value: value or None)]
# A list that may be null, and whose validation stops at its first fault.
Many = Annotated[list[T], Field(fail_fast=True), BeforeValidator(lambda value: value or [])]


class Exported(BaseModel):
    """An object in an export. Only the fields that are imported are listed."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)


@dataclass
class Conversation:
    """One conversation, along the branch that was current."""

    title: str | None = None
    created_at: datetime | None = None
    source_id: str | None = None  # the other product's ID for it
    user: str | None = None  # a user of this service
    account: str | None = None  # the other product's ID for its owner
    messages: list[SentMessage] = field(default_factory=list)
    left_out: Counter[LeftOut] = field(default_factory=Counter)
    enclosed: dict[int, int] = field(default_factory=dict)  # by message, its characters that are a document's

    def say(
        self,
        role: Literal["user", "assistant"],
        texts: Sequence[str],
        created_at: datetime | None,
        documents: Sequence[str] = (),
    ) -> None:
        """Add a message that is made of these texts. Nobody can mend an export, so unstorable characters are.

        `documents` are those among them that the product kept apart, and so they may be of any length.
        """
        self.enclosed[len(self.messages)] = sum(map(len, documents))
        text = "\n\n".join(text for text in texts if text.strip())
        self.messages.append(SentMessage(role, repair_text(text), created_at=created_at))

    @property
    def longest_message(self) -> int:
        """Its size in characters, without any documents."""
        return max(len(it.text) - self.enclosed.get(index, 0) for index, it in enumerate(self.messages))

    def follow(self, parents: Mapping[str, str | None], leaf: str | None) -> list[str]:
        """The IDs on the way to `leaf`, given each message's parent. The others are counted as left out.

        If no leaf is known, it is the one that is reached by taking the last child at each fork.
        """
        if not any(parent in parents for parent in parents.values()):
            return list(parents)  # it is a plain list
        if leaf not in parents:
            last_child = {parent if parent in parents else None: child for child, parent in parents.items()}
            leaf = None
            while leaf in last_child:
                leaf = last_child[leaf]
        path: dict[str, None] = {}
        while leaf is not None and leaf in parents and leaf not in path:
            path[leaf], leaf = None, parents[leaf]
        self.left_out["messages_on_other_branches"] += len(parents) - len(path)
        return list(path)[::-1]
