"""What a hook is told and what it may answer, and the documents that hooks and tools can supply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from chatsvc.domain.parts import SourcePart
from chatsvc.domain.validation import Comment, Name, SourceUrl, Text, Title

HookName = Literal["before_turn", "after_reply"]
InputKind = Literal["instructions", "context", "reply_schema", "tool_result", "reply", "reason", "memory"]
MAX_SOURCES = 50
# What a Python function returns is checked as an answer over HTTP is. Many knowledge bases number their documents.
_CHECKED = ConfigDict(revalidate_instances="always", coerce_numbers_to_str=True)


@dataclass(frozen=True)
class Document:
    """A document for one turn's prompts. It is recorded as a `source` part. `url` is only shown, and never fetched."""

    __pydantic_config__ = _CHECKED

    id: Name
    text: Text
    title: Title = ""
    url: SourceUrl | None = None
    page: Annotated[int, Field(ge=1, lt=2**31)] | None = None


Documents = Annotated[Sequence[Document], Field(max_length=MAX_SOURCES)]


@dataclass(frozen=True)
class HookCall:
    """What a hook is given. `session_id` is None if the request names no session.

    `kind` is set if `before_turn` is given something other than a message, such as a `memory` or a `tool_result`.
    """

    hook: HookName
    text: str
    user: str
    session_id: str | None
    profile: str
    backend_metadata: Mapping[str, Any] = field(default_factory=dict)
    kind: InputKind | None = None


@dataclass(frozen=True)
class Allow:
    """The text may pass. `before_turn` can add documents for the prompt, best first."""

    __pydantic_config__ = _CHECKED

    context: Documents = ()
    action: Literal["allow"] = field(default="allow", kw_only=True, repr=False)


@dataclass(frozen=True)
class Replace:
    """This text is used in place of the original, which is not stored. `context` is as for `Allow`."""

    __pydantic_config__ = _CHECKED

    text: Text
    context: Documents = ()
    action: Literal["replace"] = field(default="replace", kw_only=True, repr=False)


@dataclass(frozen=True)
class Block:
    """The text may not pass, and the user is told this instead."""

    __pydantic_config__ = _CHECKED

    text: Comment = ""
    action: Literal["block"] = field(default="block", kw_only=True, repr=False)


Verdict = Allow | Replace | Block


def as_sources(documents: Sequence[Document], step: int = 0, call_id: str | None = None) -> list[SourcePart]:
    """The parts for a hook's documents, or with `step` and `call_id`, for a tool's."""
    return [
        SourcePart(it.id, it.title, it.url, it.text, step=step, role="tool", call_id=call_id, page=it.page)
        for it in documents
    ]


@dataclass(frozen=True)
class PythonHook:
    """A function that is registered as a hook. With no `profiles`, it applies to all."""

    name: HookName
    function: Callable[[HookCall], Verdict | None]
    profiles: Sequence[str] = ()
