"""Limits how many costly requests, such as forks, imports and searches, one worker runs at once."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from chatsvc.domain.errors import Overloaded, RateLimited

# A request waits this long for a place, so that a burst of small ones is served in turn and not refused.
USER_WAIT_SECONDS, WORKER_WAIT_SECONDS = 2, 10


class CostlyRequestLimiter:
    """Each user gets `per_user` places, or any number if that is 0. All together get `in_total`."""

    def __init__(
        self,
        per_user: int,
        in_total: int,
        what: str = "forks, imports or searches",
        user_wait_seconds: float = USER_WAIT_SECONDS,
        worker_wait_seconds: float = WORKER_WAIT_SECONDS,
    ) -> None:
        self._what = what
        self._user_wait_seconds = user_wait_seconds
        self._worker_wait_seconds = worker_wait_seconds
        self._per_user = per_user
        self._running = Counter[str]()
        self._changed = threading.Condition()
        self._shared = threading.Semaphore(in_total)

    @contextmanager
    def slot(self, user: str) -> Iterator[None]:
        """Hold a place for the length of the block. Raises RateLimited or Overloaded if none comes free in time."""
        with self._changed:
            if self._per_user and not self._changed.wait_for(
                lambda: self._running[user] < self._per_user, self._user_wait_seconds
            ):
                raise RateLimited(f"The limit of {self._per_user} {self._what} at once is reached.", retry_after=1)
            self._running[user] += 1
        try:
            if not self._shared.acquire(timeout=self._worker_wait_seconds):
                raise Overloaded(f"This worker is busy with other {self._what}.")
            try:
                yield
            finally:
                self._shared.release()
        finally:
            with self._changed:
                self._running -= Counter([user])
                self._changed.notify_all()
