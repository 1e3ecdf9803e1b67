"""Keeps the indexes that recall has lately used in this worker, and brings one up to date from SQL before each use."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from chatsvc.concurrency import cooperatively, pause
from chatsvc.domain.sessions import Session
from chatsvc.memory.index import PassageIndex
from chatsvc.settings import Settings
from chatsvc.storage.recall import PackedTurn, SessionState, TurnRange
from chatsvc.storage.stores import Stores

TURNS_PER_READ = 250
# One index holds the newest turns that fit into this share of the cache. It is made anew when it has doubled.
SHARE_OF_ONE_INDEX = 0.25
_BYTES_PER_ENTRY = 4096


class Scope(NamedTuple):
    """What one index covers."""

    user: str
    session_key: int | None  # None for all of the user's sessions
    embedding_model: str | None
    profiles: frozenset[str] | None  # only the sessions of these, if it is set


class _Progress(NamedTuple):
    """How far a session has been read: its state at the time, and the number and revision of its last usable turn."""

    state: SessionState
    last: int = 0
    revision: int = 0


@dataclass
class _Entry:
    index: PassageIndex = field(default_factory=PassageIndex)
    progress: dict[int, _Progress] = field(default_factory=dict)  # by session key
    lock: threading.Lock = field(default_factory=threading.Lock)
    used_at: float = 0
    counted_bytes: int = 0


class IndexCache:
    """Indexes are derived from SQL, so any may be dropped at any time. The least recently used go first."""

    def __init__(self, stores: Stores, settings: Settings) -> None:
        self.store, self._vectors = stores.recall, stores.vectors
        self._timezone = settings.timezone
        self._max_bytes = settings.limits.recall_cache_bytes
        self._keep_seconds = settings.sessions.hot_ttl_seconds
        self._entries = OrderedDict[Scope, _Entry]()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, scope: Scope, session: Session, dimensions: int = 0) -> PassageIndex:
        """The index as of now. With `dimensions`, it also has whatever vectors of that size have been stored."""
        with self._lock:
            entry = self._entries.setdefault(scope, _Entry())
            self._entries.move_to_end(scope)
            entry.used_at = time.monotonic()
        own = SessionState(session.key, session.cache_token, session.turn_count, session.rewrites)
        with entry.lock:
            states = [own] if scope.session_key else self.store.sessions_of(scope.user, scope.profiles)
            index, progress = entry.index, dict(entry.progress)
            if self._is_bloated(index):
                index, progress = PassageIndex(), {}
            index = self._catch_up(scope.user, index, progress, states)
            if scope.embedding_model and dimensions:
                index = self._with_vectors(index, scope.embedding_model, dimensions)
            entry.index, entry.progress = index, progress
        with self._lock:
            if self._entries.get(scope) is entry:
                size = index.size + _BYTES_PER_ENTRY
                self._bytes, entry.counted_bytes = self._bytes + size - entry.counted_bytes, size
        self.evict()
        return index

    def forget(self, scope: Scope) -> None:
        """Drop an index, so that it is read anew."""
        with self._lock:
            self._bytes -= self._entries.pop(scope, _Entry()).counted_bytes

    def evict(self) -> None:
        """Drop the indexes that have not been used for as long as a hot copy lives, and any that do not fit."""
        with self._lock:
            while oldest := next(iter(self._entries.values()), None):
                if self._bytes <= self._max_bytes and time.monotonic() - oldest.used_at < self._keep_seconds:
                    return
                self._bytes -= self._entries.popitem(last=False)[1].counted_bytes

    def _is_bloated(self, index: PassageIndex) -> bool:
        is_mostly_gone = len(index.turns) > TURNS_PER_READ + 2 * index.is_present.sum()
        return bool(is_mostly_gone) or index.postings.size > 2 * SHARE_OF_ONE_INDEX * self._max_bytes

    def _catch_up(
        self, user: str, index: PassageIndex, progress: dict[int, _Progress], states: Sequence[SessionState]
    ) -> PassageIndex:
        """Read the turns that are new since `progress`, and update that."""
        if gone := progress.keys() - {state.key for state in states}:
            index = index.without(gone)
            for key in gone:
                del progress[key]
        changed = [it for it in states if it.key not in progress or progress[it.key].state != it]
        before = {state.key: progress.get(state.key, _Progress(state)) for state in changed}
        # A session's last known turn is read again. If it stands as it was, so do all the turns before it.
        unconfirmed = {key for key, it in before.items() if it.last}
        wanted = [TurnRange(it.key, max(1, before[it.key].last), it.turn_count) for it in changed]
        progress |= {state.key: before[state.key]._replace(state=state) for state in changed}
        room = index.postings.size + SHARE_OF_ONE_INDEX * self._max_bytes
        for batch in cooperatively(_batches(wanted)):
            turns = self.store.passages(user, batch)
            for turn in turns:
                known = before[turn.session_key]
                if (turn.number, turn.revision, progress[turn.session_key].state.rewrites) == (
                    known.last,
                    known.revision,
                    known.state.rewrites,
                ):
                    unconfirmed.discard(turn.session_key)
            index = self._add(index, progress, [it for it in turns if it.number > before[it.session_key].last])
            if index.postings.size > room:
                break
        for key in unconfirmed:
            index = self._correct(user, index, progress, key)
        return index

    def _correct(self, user: str, index: PassageIndex, progress: dict[int, _Progress], key: int) -> PassageIndex:
        """After an edit, a selected version or an erased item, read a session again from its first changed turn."""
        held, stored, state = index.revisions(key), self.store.revisions(key), progress[key].state
        if (first := min((n for n, revision in held.items() if stored.get(n) != revision), default=None)) is None:
            return index
        last = max((number for number in held if number < first), default=0)
        index, progress[key] = index.without([key], first), _Progress(state, last, held.get(last, 0))
        room = index.postings.size + SHARE_OF_ONE_INDEX * self._max_bytes
        for batch in cooperatively(_batches([TurnRange(key, last + 1, state.turn_count)])):
            index = self._add(index, progress, self.store.passages(user, batch))
            if index.postings.size > room:
                break
        return index

    def _add(self, index: PassageIndex, progress: dict[int, _Progress], turns: Sequence[PackedTurn]) -> PassageIndex:
        for turn in turns:
            if turn.number > (known := progress[turn.session_key]).last:
                progress[turn.session_key] = _Progress(known.state, turn.number, turn.revision)
        return index.adding(sorted(turns), self._timezone)

    def _with_vectors(self, index: PassageIndex, model: str, dimensions: int) -> PassageIndex:
        """Vectors are made newest first, so if the newest turns that lack them still do, so do the older ones."""
        while index.size < 2 * SHARE_OF_ONE_INDEX * self._max_bytes:
            lacking = index.lacking_vectors(TURNS_PER_READ)
            if not (found := lacking and self._vectors.read(model, lacking)):
                break
            index = index.with_vectors({lacking[turn]: data for turn, data in found.items()}, dimensions)
            pause()
        return index


def _batches(wanted: Iterable[TurnRange]) -> Iterator[list[TurnRange]]:
    """Cut and group ranges into reads of about equal size. Each session's newest turns come first."""
    batch, size = list[TurnRange](), 0
    for session, low, highest in wanted:
        for high in range(highest, low - 1, -TURNS_PER_READ):
            batch.append(TurnRange(session, max(low, high - TURNS_PER_READ + 1), high))
            if (size := size + high - batch[-1].low + 1) >= TURNS_PER_READ:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
