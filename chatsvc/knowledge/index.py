"""A worker's index of some collections. It is derived from SQL, and only suggests chunks."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from chatsvc.concurrency import cooperatively
from chatsvc.logs import log
from chatsvc.memory.index import VectorBlock
from chatsvc.memory.postings import Flags, Postings, ranges
from chatsvc.memory.ranking import with_meaning
from chatsvc.storage.chunks import ChunkStore
from chatsvc.storage.search.passages import unpack

ARTICLES_PER_READ = 500


@dataclass(frozen=True)
class ChunkIndex:
    """Chunks are known by their positions, in the order that they were added."""

    versions: Mapping[str, str] | None = None
    postings: Postings = field(default_factory=Postings)
    places: Mapping[int, range] = field(default_factory=dict)  # the positions of each article's chunks, by its key
    article_of: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    published: frozenset[int] = frozenset()
    vectors: tuple[VectorBlock, ...] = ()
    embedded: frozenset[int] = frozenset()

    def best(
        self, words: Mapping[str, float], meaning: NDArray[np.float32] | None, min_share: float, limit: int
    ) -> list[tuple[int, int]]:
        """The article's key and the number of each of the best chunks, among those with this share of the top score."""
        if not self._is_published.any():
            return []
        scores = self.postings.score(words, self._is_published)
        values = (scores if meaning is None else with_meaning(scores, self.vectors, meaning, self._is_published)).values
        good = np.flatnonzero(values > min_share * values.max())
        if len(good) > limit:
            good = good[np.argpartition(values[good], -limit)[-limit:]]
        best = good[np.argsort(-values[good], kind="stable")]
        keys = self.article_of[best].tolist()
        return [(key, position - self.places[key].start) for key, position in zip(keys, best.tolist(), strict=True)]

    def adding(self, packed: Mapping[int, bytes]) -> Self:
        """A copy with the keywords of these articles."""
        passages, places, start = unpack(packed.values()), dict(self.places), len(self.article_of)
        for key, count in zip(packed, passages.counts.tolist(), strict=True):
            places[key] = range(start, start := start + count)
        article_of = np.concatenate([self.article_of, np.repeat(np.fromiter(packed, np.int64), passages.counts)])
        return replace(self, postings=self.postings.adding(passages), places=places, article_of=article_of)

    def with_vectors(self, by_key: Mapping[int, bytes]) -> Self:
        """A copy with the vectors of these articles."""
        by_size = defaultdict[int, list[int]](list)  # a server may have changed the model behind its name
        for key, data in by_key.items():
            if data:
                by_size[len(data) // len(self.places[key])].append(key)
        blocks = []
        for size, keys in by_size.items():
            starts, counts = np.array([(self.places[it].start, len(self.places[it])) for it in keys], np.int64).T
            rows = np.frombuffer(b"".join(by_key[it] for it in keys), np.int8).reshape(-1, size)
            blocks.append(VectorBlock(ranges(starts, counts), rows))
        return replace(self, vectors=(*self.vectors, *blocks), embedded=self.embedded.union(by_key))

    @cached_property
    def is_whole(self) -> bool:
        """False if a sync removed some of its articles while they were being read."""
        return self.published <= self.places.keys()

    @cached_property
    def _is_published(self) -> Flags:
        return np.isin(self.article_of, np.fromiter(self.published, np.int64))


class LiveIndex:
    """Keeps the index of some collections up to date. After a change, it reads only the articles that are new."""

    def __init__(self, store: ChunkStore, names: Sequence[str], model: str | None) -> None:
        self._store = store
        self._names = names
        self._model = model
        self._index = ChunkIndex()
        self._lock = threading.Lock()

    def get(self, *, stale: ChunkIndex | None = None) -> ChunkIndex:
        """The index as it was last read. It is read again if it is one that the caller has found to be `stale`."""
        if self._index is stale or self._index.versions is None:
            with self._lock:
                if self._index is stale or self._index.versions is None:
                    self._index = self._caught_up(self._index)
        return self._index

    def _caught_up(self, index: ChunkIndex) -> ChunkIndex:
        versions, embedded = self._store.contents(self._names, self._model)
        for name in set(self._names) - versions.keys():
            log.warning("collection_missing", collection=name, advice="Fill it with `chatsvc knowledge sync`.")
        if 2 * len(index.places.keys() - embedded.keys()) > len(index.places):  # most of it is gone
            index = ChunkIndex()
        for keys in _batches([key for key in embedded if key not in index.places]):
            index = index.adding(self._store.passages(keys))
        for keys in _batches([key for key in index.places if embedded.get(key) and key not in index.embedded]):
            index = index.with_vectors(self._store.vectors(keys, self._model or ""))
        return replace(index, versions=versions, published=frozenset(embedded))


def _batches(keys: Sequence[int]) -> Iterator[Sequence[int]]:
    return (keys[start : start + ARTICLES_PER_READ] for start in cooperatively(range(0, len(keys), ARTICLES_PER_READ)))
