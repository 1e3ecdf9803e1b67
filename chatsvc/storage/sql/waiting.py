"""The queue for a database's connections, or for its one writer."""

import threading
from collections import deque


class WaitingLine:
    """Gives out a number of places strictly in turn, which neither a lock nor SQLAlchemy's pool does.

    Whoever waits `behind_others` gets one only when nobody else wants it.
    """

    def __init__(self, places: int) -> None:
        self._free = places
        self._lock = threading.Lock()
        self._first, self._last = deque[threading.Lock](), deque[threading.Lock]()

    def take(self, seconds: float, *, behind_others: bool = False) -> bool:
        """Wait for a place. Returns False if none has come within `seconds`."""
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            waiting = self._last if behind_others else self._first
            waiting.append(signal := threading.Lock())
            signal.acquire()
        try:
            return signal.acquire(timeout=seconds) or not self._leave(waiting, signal)
        except BaseException:  # a greenlet can be killed while it waits
            if not self._leave(waiting, signal):
                self.give_back()
            raise

    def give_back(self) -> None:
        """Pass a place on to whoever is next."""
        with self._lock:
            if waiting := self._first or self._last:
                waiting.popleft().release()
            else:
                self._free += 1

    def _leave(self, waiting: "deque[threading.Lock]", signal: "threading.Lock") -> bool:
        """Returns False if it is too late, because the waiter has just been given a place."""
        with self._lock:
            if is_waiting := signal in waiting:
                waiting.remove(signal)
            return is_waiting
