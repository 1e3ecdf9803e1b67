"""Lets users' turns go before summaries, on a model that answers one request at a time."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from chatsvc.concurrency import Cancellation
from chatsvc.models.catalog import Model

# If a user's reply begins within this time, the server did not make it wait, so a running summary may go on.
FIRST_TOKEN_GRACE_SECONDS = 0.5
IDLE_SECONDS = 1.0
# A summary is attempted after this long even if the model is never idle.
MAX_WAIT_SECONDS = 60


class SummaryScheduler:
    """Cancels a model's summaries when they hold a user up, and from then on starts them only when it is idle."""

    def __init__(self, model: Model) -> None:
        self._parallel = bool(model.settings.parallel)
        self._grace_seconds = FIRST_TOKEN_GRACE_SECONDS if model.settings.base_url else 0
        self._known_to_queue = not model.settings.base_url
        self._running_turns = 0
        self._last_turn_at = 0.0
        self._summaries: set[Cancellation] = set()

    @contextmanager
    def user_turn(self, is_waiting: Callable[[], bool]) -> Iterator[None]:
        """Wrap a user's request to the model. `is_waiting` says whether the model has yet to start on it."""
        self._running_turns += 1
        if self._summaries and not self._parallel:
            timer = threading.Timer(self._grace_seconds, self._yield_if_waiting, [is_waiting])
            timer.daemon = True
            timer.start()
        try:
            yield
        finally:
            self._running_turns -= 1
            self._last_turn_at = time.monotonic()

    def wait_until_idle(self, cancellation: Cancellation) -> None:
        """Wait for a pause between users' turns, if the model is known to queue requests."""
        give_up_at = time.monotonic() + MAX_WAIT_SECONDS
        while self._known_to_queue and (self._running_turns or time.monotonic() - self._last_turn_at < IDLE_SECONDS):
            if time.monotonic() > give_up_at:
                return
            cancellation.sleep(IDLE_SECONDS / 10)

    @contextmanager
    def summary(self, cancellation: Cancellation) -> Iterator[None]:
        """Wrap a summary's request to the model, which may then be cancelled for a user's sake."""
        self._summaries.add(cancellation)
        try:
            yield
        finally:
            self._summaries.discard(cancellation)

    def _yield_if_waiting(self, is_waiting: Callable[[], bool]) -> None:
        if is_waiting():
            self._known_to_queue = True
            for cancellation in tuple(self._summaries):
                cancellation.cancel()
