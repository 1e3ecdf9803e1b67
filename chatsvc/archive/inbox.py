"""The sessions that need staff: those that a human has, open cases, and those in which a call awaits approval."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from chatsvc.concurrency import heartbeat_seconds
from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import StorageUnavailable
from chatsvc.domain.sessions import Session
from chatsvc.logs import audit
from chatsvc.sessions.listening import HEARTBEAT_SECONDS, stream_deadline
from chatsvc.storage.archive.queries import Filters
from chatsvc.storage.stores import Stores

POLL_SECONDS = 1
# Of each kind: waiting for staff, taken by staff, left for a follow-up, and awaiting an approval.
MAX_SESSIONS = 200
_KINDS = (
    Filters(handler="human", assigned=False),
    Filters(handler="human", assigned=True),
    Filters(handler="bot", needs_follow_up=True),
)


@dataclass(frozen=True)
class InboxEntry:
    """One session, and since when it has needed staff."""

    session: Session
    since: datetime
    awaits_approval: bool


@dataclass(frozen=True)
class Inbox:
    """Its entries, the longest waiting first."""

    items: list[InboxEntry]
    has_more: bool


class InboxWatcher:
    """All the staff on this worker share one reading of the inbox. `is_closing` ends their streams."""

    def __init__(self, stores: Stores, is_closing: Callable[[], bool]) -> None:
        self._stores = stores
        self._is_closing = is_closing
        self._lock = threading.Lock()
        self._latest, self._stale_at = Inbox([], has_more=False), 0.0

    def watch(self, caller: Caller) -> Iterator[Inbox | None]:
        """The inbox now, and again whenever it has changed. None stands for a heartbeat."""
        caller.require(Scope.REVIEWER, "Reading the archive")
        audit.info("audit", action="watch_inbox", actor=caller.user)
        return self._changes(self._read(), stream_deadline(caller))

    def current(self) -> Inbox:
        """The inbox as it was at most a second ago."""
        with self._lock:
            return self._latest if time.monotonic() < self._stale_at else self._read()

    def _changes(self, inbox: Inbox, ends_at: float) -> Iterator[Inbox | None]:
        sent, sent_at = None, 0.0
        with suppress(StorageUnavailable):  # its client will reconnect
            while time.time() < ends_at and not self._is_closing():
                if inbox != sent or time.monotonic() - sent_at > heartbeat_seconds(HEARTBEAT_SECONDS):
                    yield inbox if inbox != sent else None
                    sent, sent_at = inbox, time.monotonic()
                time.sleep(POLL_SECONDS)
                inbox = self.current()

    def _read(self) -> Inbox:
        began, archive = time.monotonic(), self._stores.archive
        kinds = [archive.longest_waiting(MAX_SESSIONS + 1, it) for it in _KINDS]
        approvals = archive.awaiting_staff(MAX_SESSIONS + 1)
        entries = {it.id: InboxEntry(it, since, awaits_approval=True) for it, since in approvals[:MAX_SESSIONS][::-1]}
        awaiting = set(entries)
        for session in (it for found in kinds for it in found[:MAX_SESSIONS]):
            since = session.waiting_since or session.handed_over_at or session.last_active_at
            entries[session.id] = InboxEntry(session, since, session.id in awaiting)
        has_more = max(len(approvals), *map(len, kinds)) > MAX_SESSIONS
        self._latest = Inbox(sorted(entries.values(), key=lambda it: it.since), has_more)
        self._stale_at = began + POLL_SECONDS
        return self._latest
