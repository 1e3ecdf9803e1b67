"""The parts that a turn is made of, in the order that they were written.

A part's `step` is the number of the model request that led to it, from 1. What the user sent has step 0.
"""

import json
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from chatsvc.domain.files import scan_id
from chatsvc.domain.languages import Localised
from chatsvc.domain.memories import REMEMBER
from chatsvc.domain.quotes import Reference

TextKind = Literal["text", "reasoning", "refusal"]
# What a model writes. Commentary is text in which it says what it is about to do, apart from its answer.
OutputKind = Literal[TextKind, "commentary"]
CallState = Literal[
    "awaiting_result", "awaiting_approval", "running", "done", "failed", "denied", "unanswered", "approved", "unknown"
]
Approver = Literal["user", "agent"]
_Seldom = Annotated[str | None, Field(exclude_if=operator.not_)]  # few parts have it, so the others are stored without
_SeldomTrue = Annotated[bool, Field(exclude_if=operator.not_)]
_SeldomNumber = Annotated[int | None, Field(exclude_if=operator.not_)]


@dataclass(frozen=True)
class TextPart:
    """A message, a reply, a model's reasoning, or its refusal."""

    text: str
    type: TextKind = "text"
    step: int = 1
    role: Literal["user", "assistant", "agent", "service"] = "assistant"
    author: _Seldom = None  # the member of staff who wrote it, if its role is `agent`
    is_commentary: _SeldomTrue = False

    @property
    def paragraph(self) -> tuple[int, bool]:
        """Texts that differ in this have a blank line between them in the reply."""
        return self.step, self.is_commentary


@dataclass(frozen=True)
class FilePart:
    """A file that the user, or a member of staff, attached to their message."""

    file_id: str
    name: str
    media_type: str
    tokens: int = 0  # what the image, or the whole document, takes in a prompt
    in_excerpts: bool = False  # it is a document that is too long for a prompt, which gets passages of it instead
    type: Literal["file"] = "file"
    step: int = 0
    role: Literal["user", "agent"] = "user"
    sent_bytes: Annotated[int, Field(exclude_if=operator.not_)] = 0  # what its pictures take of a request, if known
    # For a PDF with scanned pages: those that go with it as pictures, what these take, and whether any do not.
    scans: Annotated[tuple[int, ...], Field(exclude_if=operator.not_)] = ()
    scan_tokens: Annotated[int, Field(exclude_if=operator.not_)] = 0
    lacks_scans: _SeldomTrue = False

    @property
    def image_ids(self) -> tuple[str, ...]:
        """The pictures that a model is sent for it."""
        return (self.file_id,) if self.is_image else tuple(scan_id(self.file_id, page) for page in self.scans)

    @property
    def image_tokens(self) -> int:
        """What those take in a prompt."""
        return self.tokens if self.is_image else self.scan_tokens

    @property
    def is_image(self) -> bool:
        """Whether it is an image, and not a document."""
        return self.media_type.startswith("image/")


@dataclass(frozen=True)
class SourcePart:
    """A document that the turn's own prompts were given. Later prompts do not hold it."""

    id: str
    title: str
    url: str | None
    text: str
    type: Literal["source"] = "source"
    step: int = 0
    role: Literal["user", "tool"] = "user"  # `user` if the request brought it, and `tool` if a hook or a tool did
    call_id: _Seldom = None  # the call that gave it, if one did
    page: _SeldomNumber = None
    cited: Annotated[bool, Field(exclude=True)] = False  # it is not stored; see `Turn.parts`


@dataclass(frozen=True)
class ToolCall:
    """A model's request to run a tool. `id` is chatsvc's own, since those of servers can be empty or repeated."""

    id: str
    name: str
    arguments: dict[str, Any]
    state: CallState
    step: int
    by_caller: bool = False  # the client is asked to run it
    answer_key: str | None = None  # the `Answers.fingerprint` of the request that answered or approved it
    type: Literal["tool_call"] = "tool_call"
    role: Literal["assistant"] = "assistant"
    approver: Approver | None = None  # who must approve it, if anyone
    decided_by: _Seldom = None  # the member of staff who approved or denied it
    title: Annotated[Localised | None, Field(exclude_if=operator.not_)] = None  # its tool's, for customers
    is_private: _SeldomTrue = False  # the user is not shown its result
    # These four are for a request for approval; see `domain/approvals.py`.
    expires_at: Annotated[datetime | None, Field(exclude_if=operator.not_)] = None
    is_deferred: _SeldomTrue = False  # its turn ended while it was open, so it has no result there
    settled_in: _SeldomNumber = None  # the later turn that has its outcome
    asked_in: _SeldomNumber = None  # on its copy in that turn, the one that made it

    @property
    def is_awaiting(self) -> bool:
        """Whether only the client, or staff, can take this call further."""
        return self.state in ("awaiting_result", "awaiting_approval")


@dataclass(frozen=True)
class ToolResult:
    """What the call with this `id` gave. `output` is any JSON value."""

    id: str
    output: Any
    is_error: bool
    step: int
    type: Literal["tool_result"] = "tool_result"
    role: Literal["tool"] = "tool"
    # The passages that a search of the history found. The turn's own prompts hold their text in place of `output`.
    quotes: Annotated[tuple[Reference, ...], Field(exclude_if=operator.not_)] = ()

    @property
    def text(self) -> str:
        """The output as a model reads it."""
        return as_text(self.output)


@dataclass(frozen=True)
class ModelState:
    """What a server sent with a step and wants back unchanged, such as signed reasoning. No client is shown it."""

    model: str  # it goes back to this model alone
    step: int
    fields: dict[str, Any] = field(default_factory=dict)  # of the step's message
    call_fields: dict[str, dict[str, Any]] = field(default_factory=dict)  # of each call, by our ID for it
    tokens: int = 0
    type: Literal["model_state"] = "model_state"


@dataclass(frozen=True)
class ServiceNote:
    """It begins a turn that no message led to, and tells the model what has happened. No client is shown it."""

    text: str
    type: Literal["service_note"] = "service_note"
    step: int = 0


Part = Annotated[
    TextPart | FilePart | SourcePart | ToolCall | ToolResult | ModelState | ServiceNote, Field(discriminator="type")
]
ONLY_FOR_MODELS = ("model_state", "service_note")
Content = tuple[Part, ...]
_CONTENT = TypeAdapter[Content](Content)

# The state and result that a call gets when its turn ends without one. Past prompts are rebuilt with these words.
_UNKNOWN = (
    "The outcome of this call is not known: it was cut short, and may or may not have taken effect. "
    "Do not repeat it without checking first."
)
_ENDINGS: dict[CallState, tuple[CallState, str]] = {
    "awaiting_result": ("unanswered", "This call went unanswered."),
    "awaiting_approval": ("unanswered", "The request for approval went unanswered, so this call was not run."),
}
_DEFERRED = (
    "Pending: this call has not run, and still awaits approval. Do not make it again. "
    "If a later message gives its outcome, that is what counts."
)


def as_text(value: object) -> str:
    """Text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def reply_of(content: Sequence[Part]) -> str:
    """The visible answer: the texts and refusals, with a blank line between steps, and after commentary."""
    said = [part for part in content if isinstance(part, TextPart) and part.type != "reasoning"]
    if len(said) == 1:
        return said[0].text
    return "\n\n".join("".join(part.text for part in step) for _, step in groupby(said, lambda it: it.paragraph))


def files_of(content: Sequence[Part]) -> list[FilePart]:
    """The attachments."""
    return [part for part in content if isinstance(part, FilePart)]


def subject_of(message: str, content: Sequence[Part]) -> str:
    """What a turn's title is made from: its message, or the name of a file if it has no text."""
    return message.strip() or next((file.name for file in files_of(content)), "")


def sources_of(content: Sequence[Part]) -> list[SourcePart]:
    """The documents that came as context."""
    return [part for part in content if isinstance(part, SourcePart)]


def sent_sources(content: Sequence[Part]) -> list[SourcePart]:
    """The documents that the request brought."""
    return [source for source in sources_of(content) if source.role == "user"]


def author_of(content: Sequence[Part]) -> str | None:
    """The member of staff who wrote the turn, if one did."""
    return next((part.author for part in content if isinstance(part, TextPart)), None)


def is_by_service(content: Sequence[Part]) -> bool:
    """Whether the service began the turn: to give a notice, a decided call's result, or a late answer."""
    return bool(content) and isinstance(content[0], ServiceNote)


def is_notice(content: Sequence[Part]) -> bool:
    """Whether the turn is the service's own message to the user."""
    return bool(content) and content[-1].type == "text" and content[-1].role == "service"


def before_step(content: Content, step: int) -> Content:
    """The parts that were there when this step began. Before step 1, those are the files and the sources."""
    return tuple(part for part in content if part.step < step)


def calls_of(content: Sequence[Part]) -> list[ToolCall]:
    """The tool calls."""
    return [part for part in content if isinstance(part, ToolCall)]


def has_steps(content: Sequence[Part]) -> bool:
    """Whether a model must be shown more of its answer than the plain reply: its calls, or its commentary."""
    return any(isinstance(part, ToolCall) or (isinstance(part, TextPart) and part.is_commentary) for part in content)


def open_calls(content: Sequence[Part]) -> list[ToolCall]:
    """The calls that have no result, and are to get one in this turn."""
    answered = {part.id for part in content if isinstance(part, ToolResult)}
    return [call for call in calls_of(content) if not (call.id in answered or call.is_deferred)]


def next_step(content: Sequence[Part]) -> int:
    """The number of the step that follows the last one with tool calls."""
    return 1 + max((call.step for call in calls_of(content)), default=0)


def with_call(content: Content, changed: ToolCall) -> Content:
    """`content` with a new version of one of its calls."""
    return tuple(changed if isinstance(part, ToolCall) and part.id == changed.id else part for part in content)


def with_result(
    content: Content, call: ToolCall, state: CallState, output: object, quotes: tuple[Reference, ...] = ()
) -> Content:
    """`content` with one call ended in `state`. The result is an error unless that is `done`."""
    result = ToolResult(call.id, output, state != "done", call.step, quotes=quotes)
    return (*with_call(content, replace(call, state=state)), result)


def with_outcomes_unknown(content: Content) -> Content:
    """`content` as it stands once no worker runs the turn: nobody will learn how its running calls ended."""
    for call in calls_of(content):
        if call.state == "running":
            content = with_call(content, replace(call, state="unknown"))
    return content


def with_calls_closed(content: Content, calls: Sequence[ToolCall] | None = None) -> Content:
    """`content` with a result for each of `calls`, or for every open one, that says why there is no real one."""
    for call in open_calls(content) if calls is None else calls:
        content = with_result(content, call, *_ENDINGS.get(call.state, ("unknown", _UNKNOWN)))
    return content


def with_calls_reopened(content: Content) -> Content:
    """`content` in which the client's calls that were closed as unanswered await their results again."""
    closed = {it.id for it in content if isinstance(it, ToolResult) and it.output == _ENDINGS["awaiting_result"][1]}
    return tuple(
        replace(part, state="awaiting_result") if isinstance(part, ToolCall) and part.id in closed else part
        for part in content
        if not (isinstance(part, ToolResult) and part.id in closed)
    )


def outputs_of(content: Content) -> dict[str, str]:
    """What each call gave, as text and by its ID. One that went unanswered is left out."""
    return {part.id: part.text for part in with_calls_reopened(content) if isinstance(part, ToolResult)}


def for_prompts(content: Content) -> Content:
    """What later prompts need besides the turn's message and reply. Reasoning and sources are never among it."""
    if has_steps(content):
        deferred = {it.id: it for it in calls_of(content) if it.is_deferred}
        kept = (it for it in with_calls_closed(content) if it.type not in ("reasoning", "source"))
        pending = (ToolResult(it.id, _DEFERRED, False, it.step) for it in deferred.values())
        return (*(it for it in kept if not (it.type == "tool_result" and it.id in deferred)), *pending)
    if author := author_of(content):
        lines = [reply_of(content), *(f'[Attached the file "{it.name}".]' for it in files_of(content))]
        return (TextPart("\n".join(filter(None, lines)), role="agent", author=author),)
    return content if is_notice(content) else tuple(it for it in content if it.type in ("service_note", "file"))


def without_private_results(content: Content) -> Content:
    """`content` with no output for its private calls, and none of the documents that those gave."""
    if not (private := {call.id for call in calls_of(content) if call.is_private}):
        return content
    kept = (it for it in content if not (it.type == "source" and it.call_id in private))
    return tuple(replace(it, output=None) if it.type == "tool_result" and it.id in private else it for it in kept)


def tool_transcript(content: Sequence[Part]) -> str:
    """Each call with its result on a line, for summaries and exports."""
    results = {part.id: part.text for part in content if isinstance(part, ToolResult)}
    return "\n".join(
        f"{call.name} {as_text(call.arguments)} gave: {results.get(call.id, '')}" for call in calls_of(content)
    )


def quotable_tools(content: Sequence[Part]) -> str:
    """The tool transcript for search and recall. Stored prompts hold offsets into it.

    Calls that saved a memory are left out, or recall would bring back one that the user has deleted.
    """
    return tool_transcript([part for part in content if not (isinstance(part, ToolCall) and part.name == REMEMBER)])


def text_size(content: Sequence[Part]) -> int:
    """The characters of text and of tool results, by which work is split into batches."""
    return sum(len(part.text) for part in content if isinstance(part, TextPart | SourcePart | ToolResult))


def dump_content(content: Content) -> str | None:
    """The parts as JSON, or None if the turn's reply says all that they do."""
    match content:
        case () | (TextPart(type="text", step=1, author=None, is_commentary=False),):
            return None
    return _CONTENT.dump_json(content).decode()


def load_content(stored: str | None, reply: str) -> Content:
    """The parts of a turn, from what `dump_content` gave and its reply."""
    if stored:
        return _CONTENT.validate_json(stored)
    return (TextPart(reply),) if reply else ()
