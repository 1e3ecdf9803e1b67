"""The interface that every model back end implements."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from chatsvc.concurrency import Cancellation
from chatsvc.domain.errors import ModelError
from chatsvc.domain.messages import Message
from chatsvc.domain.tools import ToolDefinition
from chatsvc.domain.turns import FinishReason, Usage

# What one answer may hold besides its text.
MAX_CALLS = 32
MAX_STEP_DATA_CHARS = 4_000_000


@dataclass(frozen=True)
class Sampling:
    """How a reply is to be generated."""

    max_tokens: int
    temperature: float
    top_p: float | None = None
    schema: Mapping[str, Any] | None = None
    stop: Sequence[str] = ()  # the caller's, beside the model's own
    parameters: Mapping[str, Any] = field(default_factory=dict)  # see `TurnOverrides`
    must_call: bool | str = False  # the model must call a tool, or the tool with this name
    parallel_tool_calls: bool | None = None
    cache_key: str | None = None  # the same for all of a conversation's requests. Without one, no caching is asked for.
    is_one_off: bool = False  # no request will repeat its prompt, so a server that charges for caching is told not to


@dataclass(frozen=True)
class CompletionRequest:
    """A prompt to complete: `text` if it is set, and `messages` otherwise."""

    messages: Sequence[Message]
    text: str | None
    stop: Sequence[str]
    sampling: Sampling
    tools: Sequence[ToolDefinition] = ()
    must_answer: bool = False  # the model is told of the tools, but may not call them
    images: Mapping[str, str] = field(default_factory=dict)  # a `data:` URL for each file ID in `messages`
    stable_messages: int = 0  # the next turn's prompt will begin with this many of the messages


@dataclass(frozen=True)
class RequestedCall:
    """A tool call as the model wrote it. Nothing about it has been checked."""

    name: str
    arguments: str
    fields: dict[str, Any]  # the server's own `id` for it, and anything else that must go back with it


@dataclass(frozen=True)
class Finish:
    """The end of a model's output. `usage` is None if the back end does not know it."""

    reason: FinishReason
    usage: Usage | None = None
    calls: tuple[RequestedCall, ...] = ()
    fields: dict[str, Any] = field(default_factory=dict)  # see `ModelState`
    has_phases: bool = False  # the model labels its messages as commentary or answers, and wants the labels back


@dataclass(frozen=True)
class Reasoning:
    """A piece of reasoning that the server sent apart from the reply."""

    text: str


@dataclass(frozen=True)
class Refusal:
    """A piece of a refusal that the server sent in place of the reply."""

    text: str


@dataclass(frozen=True)
class Commentary:
    """A piece of text that the server marked as coming before the answer."""

    text: str


# An empty string says only that the model is at work, as on a tool call.
ModelOutput = str | Reasoning | Refusal | Commentary | Finish


class RequestRefused(ModelError):
    """The server objects to something in this request, and may well answer others."""


class PromptRefused(RequestRefused):
    """The server refused the request. Its history may be the cause, so it is worth trying with less."""


class PromptTooLong(PromptRefused):
    """The server refused the prompt because of its length."""

    window: int | None = None  # the real one, if the error names it


class ImagesRefused(PromptRefused):
    """The server says that its model cannot read images."""


class Backend(Protocol):
    """Turns a prompt into a stream of text. One instance serves many requests at once."""

    def stream(self, request: CompletionRequest, cancellation: Cancellation) -> Generator[ModelOutput, None, None]:
        """Yield pieces of reasoning and of text, and then one Finish. `cancellation.confirm` precedes each request.

        Closing the generator stops the model. Raises ModelError, Cancelled or DeadlineExceeded.
        """

    def close(self) -> None:
        """Release the connections or the loaded model."""
