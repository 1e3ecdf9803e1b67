"""Streams all that happens in a session, whichever worker it happens on.

The events are not stored: they are the turns and the session as they now are, read when the session's counter has
risen. One task in each worker looks at the counters for all of its listeners, so a turn does nothing for them, and an
idle listener is only a sleeping thread.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from chatsvc.concurrency import PeriodicTask, cooperatively, heartbeat_seconds
from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import NotFound, Overloaded, RateLimited, StorageUnavailable
from chatsvc.domain.events import ChangeId, Heartbeat, SessionChanged, SessionDeleted, SessionEvent, TurnChanged
from chatsvc.domain.sessions import Session
from chatsvc.storage.changes import TURNS_PER_QUERY
from chatsvc.storage.stores import Stores

POLL_SECONDS = 0.2
# With very many listeners, the counters are looked at less often, so that it takes at most this share of the time.
POLL_SHARE, MAX_POLL_SECONDS = 0.05, 2
HEARTBEAT_SECONDS = 15
# A stream ends after this long, or when its token expires. So access that was taken away does not last.
MAX_STREAM_SECONDS = 900
# Listeners that wake together take only this many connections from turns.
READERS_AT_ONCE = 2


def stream_deadline(caller: Caller) -> float:
    """When a stream that begins now must end, in seconds since the epoch."""
    return min(time.time() + MAX_STREAM_SECONDS, float(caller.claims.get("exp", "inf")))


@dataclass(eq=False)
class _Listener:
    session: Session  # as it was last read
    signal: threading.Event = field(default_factory=threading.Event)
    is_idle: bool = False


class SessionListeners:
    """The listeners on this worker. `is_closing` says whether the worker is shutting down, which ends their streams."""

    def __init__(self, stores: Stores, limit: int, is_closing: Callable[[], bool]) -> None:
        self._stores = stores
        self._limit = limit
        self._is_closing = is_closing
        self._listeners: set[_Listener] = set()
        self._of_user = Counter[str]()
        self._lock = threading.Lock()
        self._readers = threading.Semaphore(READERS_AT_ONCE)
        self._next_poll_at = 0.0
        self._task = PeriodicTask(POLL_SECONDS, self._poll)

    def listen(self, caller: Caller, session: Session, after: ChangeId | None) -> Iterator[SessionEvent]:
        """The events after this ID, or else the session as it is and the events from then on.

        The caller's right to the session must have been checked. Raises Overloaded or RateLimited.
        """
        if len(self._listeners) >= self._limit or self._is_closing():
            raise Overloaded("This worker takes no more listeners now.")
        if self._of_user[caller.user] >= self._limit // 2:
            raise RateLimited(f"The limit of {self._limit // 2} listeners at once is reached.", retry_after=15)
        if after and after.change > session.changes:
            after = ChangeId(0)  # the database was restored from a backup, so the listener's events may not be ours
        return self._events(caller, _Listener(session), after)

    def close(self) -> None:
        """End every stream. Call it once `is_closing` is true."""
        self._task.close()
        self._poll()

    def _events(self, caller: Caller, listener: _Listener, after: ChangeId | None) -> Iterator[SessionEvent]:
        ends_at = stream_deadline(caller)
        try:
            with self._registered(caller.user, listener), suppress(StorageUnavailable):  # its client will reconnect
                yield from self._changes(listener.session, after) if after else ()
                while time.time() < ends_at and not self._is_closing():
                    yield SessionChanged(after := ChangeId(listener.session.changes), listener.session)
                    while not (has_changed := self._wait(listener, ends_at)) and time.time() < ends_at:
                        yield Heartbeat()
                    if has_changed and not self._is_closing():
                        listener.session = self._read_again(listener.session)
                        yield from self._changes(listener.session, after)
        except NotFound:
            yield SessionDeleted()

    def _changes(self, session: Session, after: ChangeId) -> Iterator[TurnChanged]:
        while True:
            with self._readers:
                changed = self._stores.changes.changed_turns(session, after)
            yield from (TurnChanged(*it) for it in cooperatively(changed))
            if len(changed) < TURNS_PER_QUERY:
                return
            after = changed[-1][0]

    def _read_again(self, session: Session) -> Session:
        with self._readers:
            return self._stores.sessions.get_owned(session.user, session.id)

    def _wait(self, listener: _Listener, ends_at: float) -> bool:
        """Whether the session has changed before a heartbeat was due."""
        listener.is_idle = True
        if not listener.signal.wait(min(heartbeat_seconds(HEARTBEAT_SECONDS), ends_at - time.time())):
            return False
        listener.signal.clear()
        return True

    @contextmanager
    def _registered(self, user: str, listener: _Listener) -> Iterator[None]:
        with self._lock:
            self._listeners.add(listener)
            self._of_user[user] += 1
        try:
            yield
        finally:
            with self._lock:
                self._listeners.remove(listener)
                self._of_user[user] -= 1
                if not self._of_user[user]:
                    del self._of_user[user]

    def _poll(self) -> None:
        with self._lock:
            listeners = list(self._listeners)
        if not self._is_closing():
            listeners = self._behind([it for it in listeners if it.is_idle])
        for listener in listeners:
            listener.is_idle = False
            listener.signal.set()

    def _behind(self, listeners: list[_Listener]) -> list[_Listener]:
        if not listeners or (began := time.monotonic()) < self._next_poll_at:
            return []
        seen = {it.session.key: it.session.changes for it in sorted(listeners, key=lambda it: -it.session.changes)}
        changed = self._stores.changes.changed_sessions(seen)
        self._next_poll_at = began + min((time.monotonic() - began) / POLL_SHARE, MAX_POLL_SECONDS)
        return [it for it in listeners if changed.get(it.session.key, it.session.changes) != it.session.changes]
