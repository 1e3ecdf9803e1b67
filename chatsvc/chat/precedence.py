"""On a model that answers one request at a time, a waiting user goes before a summary."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from chatsvc.chat.live import LiveTurn
from chatsvc.models.backend import Control
from chatsvc.models.catalog import Model

# A server that begins its reply within this time was not kept waiting, so the summary may go on.
PATIENCE_SECONDS = 0.5
QUIET_SECONDS = 1.0
# A model that is never quiet still gets to try.
LONGEST_WAIT_SECONDS = 60


class Precedence:
    def __init__(self, model: Model) -> None:
        self._parallel = bool(model.settings.parallel)
        self._patience = PATIENCE_SECONDS if model.settings.base_url else 0
        self._contended = not model.settings.base_url
        self._users = 0
        self._last_user_at = 0.0
        self._summaries: set[Control] = set()

    @contextmanager
    def user(self, live: LiveTurn) -> Iterator[None]:
        self._users += 1
        if self._summaries and not self._parallel:
            timer = threading.Timer(self._patience, self._give_way, [live])
            timer.daemon = True
            timer.start()
        try:
            yield
        finally:
            self._users -= 1
            self._last_user_at = time.monotonic()

    def wait_for_quiet(self, closed: threading.Event) -> None:
        """Once a summary has had to give way, the next ones do not start in the middle of a conversation."""
        give_up_at = time.monotonic() + LONGEST_WAIT_SECONDS
        while self._contended and (self._users or time.monotonic() - self._last_user_at < QUIET_SECONDS):
            if closed.wait(QUIET_SECONDS / 10) or time.monotonic() > give_up_at:
                return

    @contextmanager
    def summary(self, control: Control) -> Iterator[None]:
        self._summaries.add(control)
        try:
            yield
        finally:
            self._summaries.discard(control)

    def stop_summaries(self) -> None:
        for control in tuple(self._summaries):
            control.stop()

    def _give_way(self, live: LiveTurn) -> None:
        if not (live.heard or live.final):
            self._contended = True
            self.stop_summaries()
