"""Rebuilds an earlier version's search index in the background, and reports how far it has come."""

import math
import time

from chatsvc import metrics
from chatsvc.logs import log
from chatsvc.storage.indexing import Indexer

# A worker spends a third of its time on it.
REBUILD_SECONDS, REBUILD_PAUSE_SECONDS = 0.5, 1
REPORT_SECONDS = 10
# With nothing to do, it looks again this seldom. An earlier version may still be adding sessions.
IDLE_SECONDS = 60


class IndexRebuild:
    """One worker's part in the rebuild."""

    def __init__(self, indexer: Indexer) -> None:
        self._indexer = indexer
        self._idle_until = self._reported_at = -math.inf
        self._left = 0

    def step(self) -> None:
        """Do a little of it, if there is any to do."""
        if time.monotonic() < self._idle_until:
            return
        if time.monotonic() - self._reported_at >= REPORT_SECONDS:
            self._report()
        if not self._indexer.rebuild(REBUILD_SECONDS):
            self._report()
            self._idle_until = time.monotonic() + IDLE_SECONDS

    def _report(self) -> None:
        left, self._reported_at = self._indexer.sessions_left(), time.monotonic()
        metrics.sessions_to_reindex.set(left)
        if left or self._left:
            log.info("reindexing", sessions_left=left)
        self._left = left
