"""The state in memory of a turn that this process is running."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from chatsvc.concurrency import Cancellation
from chatsvc.domain.callers import GUEST_PREFIX
from chatsvc.domain.errors import ChatError, NotFound, StorageUnavailable
from chatsvc.domain.parts import Content, OutputKind, TextPart
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.prompts.manifest import PromptLog, PromptManifest
from chatsvc.turns.generation import ReplyGenerator

# A model that keeps switching between reasoning and text has no more of its reasoning kept past this many parts.
MAX_TEXT_PARTS_PER_STEP = 32


class LiveTurn:
    """One thread writes to it, and any number may read it."""

    def __init__(
        self,
        session: Session,
        turn: Turn,
        stored: tuple[PromptManifest, ...],
        cancellation: Cancellation,
        read_session: Callable[[str], Session] | None = None,
    ) -> None:
        self._read_session = read_session  # None if the turn is not stored
        self.session = session
        self.turn = turn  # as it was last committed
        self.content = turn.content  # that, and what the model has written since
        self.cancellation = cancellation
        self.first_token_ms = turn.first_token_ms
        self.stop_cause: ChatError | None = None
        self.final: Turn | None = None
        self._earlier_prompts = PromptLog(stored)
        self._generator: ReplyGenerator | None = None
        self._step = 0
        self._has_output = False
        self._began = time.monotonic()
        self._ended = threading.Event()
        self._reader_signals: list[threading.Lock] = []

    @property
    def prompts(self) -> PromptLog:
        """Every prompt that the turn has sent."""
        earlier, generator = self._earlier_prompts, self._generator
        return PromptLog(earlier.stored, earlier.new + generator.prompts) if generator else earlier

    def current_user(self) -> str:
        """Whose turn it is now. A guest may sign in while it runs, and their session is then the user's."""
        if self._read_session and self.turn.user.startswith(GUEST_PREFIX):
            with suppress(NotFound, StorageUnavailable):
                user = self._read_session(self.session.id).user
                self.session, self.turn = replace(self.session, user=user), replace(self.turn, user=user)
        return self.turn.user

    def begin_step(self, number: int, generator: ReplyGenerator) -> None:
        """What is appended from now on belongs to this step. The prompts of a model that failed at it are dropped."""
        earlier, self._generator = self._earlier_prompts if number == self._step else self.prompts, None
        self._earlier_prompts, self._generator = earlier, generator
        self._step, self._has_output = number, False

    def append(self, kind: OutputKind, text: str) -> None:
        """Add to the last part, or begin one. Empty text records that the model has started."""
        self._has_output = True
        if not text:
            return
        content, is_commentary = self.content, kind == "commentary"
        new = TextPart(text, "text" if kind == "commentary" else kind, self._step, is_commentary=is_commentary)
        last = content[-1] if content else None
        if isinstance(last, TextPart) and (last.type, last.paragraph) == (new.type, new.paragraph):
            self.content = (*content[:-1], TextPart(last.text + text, new.type, new.step, is_commentary=is_commentary))
        elif kind != "reasoning":
            if self.first_token_ms is None:
                self.first_token_ms = round(1000 * (time.monotonic() - self._began))
            self.content = (*content, new)
        elif text.strip() and len(content) - len(self.turn.content) < MAX_TEXT_PARTS_PER_STEP:
            self.content = (*content, replace(new, text=text.lstrip()))
        if self._reader_signals:
            self._wake_readers()

    def advance(self, committed: Turn, version: str | None) -> None:
        """Show readers what a checkpoint has committed. `version` is the session's, if this turn alone changed it."""
        # The parts go first. A save that sees the new revision must not write older parts over the checkpoint's.
        self.content = committed.content
        self.turn = committed
        if version:
            self.session = replace(self.session, version=version)
        self._wake_readers()

    def is_waiting(self) -> bool:
        """Whether the model has produced nothing for this step yet."""
        return not (self._has_output or self.final)

    def stop(self, cause: ChatError | None = None) -> None:
        """Cancel the turn, or with a cause, make it fail."""
        self.stop_cause = self.stop_cause or cause
        self.cancellation.cancel()

    def end(self, final: Turn) -> None:
        """Tell everyone who is waiting how the turn ended."""
        self.final = final
        self._ended.set()
        self._wake_readers()

    def wait(self, seconds: float | None = None) -> Turn | None:
        """The turn as it ended, or None if it is still running after `seconds`."""
        self._ended.wait(seconds)
        return self.final

    def watch(self, seconds: float) -> Iterator[tuple[Content, Turn | None]]:
        """Yield the parts so far and the final turn, whenever either changes and at least every `seconds`."""
        # A plain lock is the cheapest way to wake a thread, and this happens for every chunk of every stream.
        self._reader_signals.append(signal := threading.Lock())
        try:
            while True:
                signal.acquire(timeout=seconds)
                final = self.final
                yield final.content if final else self.content, final
        finally:
            self._reader_signals.remove(signal)

    def _wake_readers(self) -> None:
        for signal in tuple(self._reader_signals):
            if signal.locked():
                with suppress(RuntimeError):
                    signal.release()
