"""The one interface that every back end has."""

import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from chatsvc.domain import FinishReason, Message, Usage
from chatsvc.errors import ModelError, ModelTimeout


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    top_p: float | None = None
    schema: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Request:
    messages: Sequence[Message]
    text: str | None
    stop: Sequence[str]
    sampling: Sampling


@dataclass(frozen=True)
class Finish:
    reason: FinishReason
    usage: Usage | None = None


class PromptTooLong(ModelError):
    """The server refused the prompt for its length."""


class Stopped(Exception):
    """The reply is no longer wanted."""


class Control:
    """A reply's deadline, and the means to stop it from another thread."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._stop = threading.Event()
        self._interrupt: Callable[[], None] | None = None

    def stop(self) -> None:
        self._stop.set()
        if interrupt := self._interrupt:
            interrupt()

    @property
    def remaining(self) -> float:
        return self._deadline - time.monotonic()

    def check(self) -> float:
        """Returns the seconds left, or raises Stopped or ModelTimeout."""
        if self._stop.is_set():
            raise Stopped
        if (remaining := self.remaining) <= 0:
            raise self.timeout()
        return remaining

    def timeout(self) -> ModelTimeout:
        return ModelTimeout(f"The model did not finish its reply within {self._seconds:g} seconds.")

    def sleep(self, seconds: float) -> None:
        self._stop.wait(min(seconds, self.check()))
        self.check()

    @contextmanager
    def interrupted_by(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """While this is open, `stop` also calls `interrupt`, to wake a blocked read."""
        self._interrupt = interrupt
        try:
            yield
        finally:
            self._interrupt = None


class Backend(Protocol):
    def stream(self, request: Request, control: Control) -> Generator[str | Finish, None, None]:
        """Yields text, then one Finish. An empty string says that the model is at work, as when it reasons.

        Closing the generator ends the model's work. Raises ModelError, ModelTimeout or Stopped.
        """

    def close(self) -> None: ...
