"""Enforces `delete_after_days`. Any number of workers may do so at once: each erasure checks again under a lock."""

import math
import time
from datetime import datetime, timedelta
from functools import partial

from chatsvc.cooperation import cooperatively
from chatsvc.domain import Erased
from chatsvc.logs import audit
from chatsvc.storage.allowances import forget_ended
from chatsvc.storage.paging import pages
from chatsvc.storage.scrubbing import scrub
from chatsvc.storage.stores import Stores

BATCH = 50
LONGEST_PAUSE_SECONDS = 60
# A backlog is worked off a little at a time, so that closing the service never waits long for it.
SWEEP_SECONDS = 3


class Retention:
    def __init__(self, stores: Stores, days: float) -> None:
        self._stores = stores
        self._keep = timedelta(days=days)
        self.pause_seconds = min(max(1, self._keep.total_seconds()), 10) if days else LONGEST_PAUSE_SECONDS

    def due(self) -> Erased:
        if not self._keep:
            return Erased()
        batches = pages(partial(self._stores.finder.idle, self._cutoff()), 1000)
        return sum((Erased(1, session.turn_count) for batch in batches for session in batch), Erased())

    def enforce(self, seconds: float = math.inf) -> Erased:
        """Also completes erasures that a crash cut short, and clears away what any erasure has left in the file."""
        deadline, cutoff = time.monotonic() + seconds, self._cutoff()
        erased = sum(map(self._stores.erase, self._stores.finder.half_erased(BATCH)), Erased())
        for batch in pages(partial(self._stores.finder.idle, cutoff), BATCH) if self._keep else ():
            erased = sum((self._stores.erase(session, cutoff) for session in cooperatively(batch)), erased)
            if time.monotonic() > deadline:
                break
        scrub(self._stores.database, deadline)
        return erased

    def sweep(self) -> None:
        """The service's own round."""
        if (erased := self.enforce(SWEEP_SECONDS)).sessions:
            audit.info("audit", action="prune", actor="chatsvc", **vars(erased))
        with self._stores.database.write() as connection:
            forget_ended(connection, self._stores.clock())

    def _cutoff(self) -> datetime:
        return self._stores.clock() - self._keep
