"""A turn while this worker generates it."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from chatsvc.chat.reply import ReplyWriter
from chatsvc.domain import Session, Turn
from chatsvc.errors import ChatError
from chatsvc.models.backend import Control


class LiveTurn:
    """One thread writes; any number follow, each at its own pace."""

    def __init__(self, session: Session, turn: Turn, writer: ReplyWriter, control: Control) -> None:
        self.session = session
        self.turn = turn
        self.writer = writer
        self.control = control
        self.text = ""
        self.heard = False
        self.first_token_ms: int | None = None
        self.stop_cause: ChatError | None = None
        self.final: Turn | None = None
        self._began = time.monotonic()
        self._ended = threading.Event()
        self._bells: list[threading.Lock] = []

    def append(self, text: str) -> None:
        self.heard = True
        if text:
            if not self.text:
                self.first_token_ms = round(1000 * (time.monotonic() - self._began))
            self.text += text
            self._ring()

    def stop(self, cause: ChatError | None = None) -> None:
        """Cancels the turn, or with a cause, fails it."""
        self.stop_cause = self.stop_cause or cause
        self.control.stop()

    def end(self, final: Turn) -> None:
        self.final = final
        self._ended.set()
        self._ring()

    def wait(self, seconds: float | None = None) -> Turn | None:
        self._ended.wait(seconds)
        return self.final

    def states(self, seconds: float) -> Iterator[tuple[str, Turn | None]]:
        """The text so far and the final turn, whenever either changes and at least every `seconds`."""
        # A bare lock is the cheapest signal there is, and this runs once for every chunk of every stream.
        self._bells.append(bell := threading.Lock())
        try:
            while True:
                bell.acquire(timeout=seconds)
                final = self.final
                yield self.text, final
        finally:
            self._bells.remove(bell)

    def _ring(self) -> None:
        for bell in tuple(self._bells):
            if bell.locked():
                with suppress(RuntimeError):
                    bell.release()
