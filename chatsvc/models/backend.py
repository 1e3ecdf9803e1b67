"""The interface that every model back end implements."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from chatsvc.concurrency import Cancellation
from chatsvc.domain.errors import ModelError
from chatsvc.domain.messages import Message
from chatsvc.domain.turns import FinishReason, Usage


@dataclass(frozen=True)
class Sampling:
    """How a reply is to be generated."""

    max_tokens: int
    temperature: float
    top_p: float | None = None
    schema: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class CompletionRequest:
    """A prompt to complete: `text` if it is set, and `messages` otherwise."""

    messages: Sequence[Message]
    text: str | None
    stop: Sequence[str]
    sampling: Sampling


@dataclass(frozen=True)
class Finish:
    """The end of a model's output. `usage` is None if the back end does not know it."""

    reason: FinishReason
    usage: Usage | None = None
    reasoned: bool = False  # the server reported tokens of reasoning, whether or not it showed them


@dataclass(frozen=True)
class Reasoning:
    """A piece of reasoning that the server sent apart from the reply."""

    text: str


ModelOutput = str | Reasoning | Finish


class PromptRefused(ModelError):
    """The server refused the request. Its history may be the cause, so it is worth trying with less."""


class PromptTooLong(PromptRefused):
    """The server refused the prompt because of its length."""


class Backend(Protocol):
    """Turns a prompt into a stream of text. One instance serves many requests at once."""

    def stream(self, request: CompletionRequest, cancellation: Cancellation) -> Generator[ModelOutput, None, None]:
        """Yield pieces of reasoning and of text, and then one Finish. `cancellation.confirm` precedes each request.

        Closing the generator stops the model. Raises ModelError, Cancelled or DeadlineExceeded.
        """

    def close(self) -> None:
        """Release the connections or the loaded model."""
