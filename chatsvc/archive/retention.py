"""Erases the sessions that have been idle for `delete_after_days`."""

import math
import time
from dataclasses import asdict
from datetime import datetime, timedelta
from functools import partial

from chatsvc.concurrency import cooperatively
from chatsvc.domain.paging import iter_pages
from chatsvc.domain.sessions import Erased
from chatsvc.logs import audit
from chatsvc.storage.search.scrubbing import scrub
from chatsvc.storage.stores import Stores

BATCH = 50
MAX_SWEEP_INTERVAL_SECONDS = 60
# A backlog is worked off a little at a time, so that closing the service never waits long for it.
SWEEP_SECONDS = 3


class Retention:
    """Applies the retention period. Many workers may do so at once, since each erasure checks again under a lock."""

    def __init__(self, stores: Stores, days: float) -> None:
        self._stores = stores
        self._keep = timedelta(days=days)
        self.sweep_interval_seconds = (
            min(max(1, self._keep.total_seconds()), 10) if days else MAX_SWEEP_INTERVAL_SECONDS
        )

    def count_due(self) -> Erased:
        """Count the sessions and turns that `enforce` would erase."""
        if not self._keep:
            return Erased()
        batches = iter_pages(partial(self._stores.archive.idle_sessions, self._cutoff()), 1000)
        return sum((Erased(1, session.turn_count) for batch in batches for session in batch), Erased())

    def enforce(self, seconds: float = math.inf) -> Erased:
        """Erase what is due, stopping after about `seconds`.

        It also completes erasures that a crash cut short, deletes expired uploads, and scrubs erased words from SQLite.
        """
        deadline, cutoff = time.monotonic() + seconds, self._cutoff()
        erased = sum(map(self._stores.erase, self._stores.archive.partly_erased_sessions(BATCH)), Erased())
        for batch in iter_pages(partial(self._stores.archive.idle_sessions, cutoff), BATCH) if self._keep else ():
            erased = sum((self._stores.erase(session, cutoff) for session in cooperatively(batch)), erased)
            if time.monotonic() > deadline:
                break
        if self._keep:
            erased += Erased(memories=self._stores.memories.delete_abandoned(cutoff))
        self._stores.files.delete_expired(BATCH if seconds < math.inf else None)
        scrub(self._stores.database, deadline)
        return erased

    def sweep(self) -> None:
        """The periodic clean-up of a running service."""
        if (erased := self.enforce(SWEEP_SECONDS)).sessions or erased.memories:
            audit.info("audit", action="prune", actor="chatsvc", **asdict(erased))
        self._stores.quotas.delete_expired()
        self._stores.recent_requests.delete_expired()

    def _cutoff(self) -> datetime:
        return self._stores.clock() - self._keep
