"""An inverted index from keywords to passages, in NumPy arrays, and BM25 over it.

A posting is one 64-bit number: the keyword, the passage's position, and how often the keyword is in the passage. So
sorting the postings groups them by keyword. They are kept in a few sorted segments, which makes adding some cheap.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from chatsvc.storage.search.keywords import possible_keywords
from chatsvc.storage.search.passages import Passages

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

K1, B = 1.2, 0.75  # the usual parameters of BM25
# A word is a reason to recall a passage only if it is in no more than this share of them, or in only a few.
DISTINCTIVE_SHARE, FEW_PASSAGES = 0.25, 8
# A search reads about this many postings at most, of its rarest words. The commonest add little to any score.
MAX_POSTINGS_READ = 20_000
# Merging more than this would hold up other requests.
MAX_SEGMENT = 1_000_000
_PASSAGE_SHIFT, _KEYWORD_SHIFT, _MAX_COUNT, _LOW_HALF = 8, 32, 0xFF, 0xFFFF_FFFF


class Scores(NamedTuple):
    """For each passage, how well it matches, and whether that is more than by common words."""

    values: Floats
    is_distinctive: Flags


def rarity(found_in: NDArray[np.int64] | int, total: int) -> Floats:
    """The weight of something that is found in this many of `total` passages, as in BM25."""
    return np.asarray(np.log1p((total - found_in + 0.5) / (found_in + 0.5)))


def is_distinctive(found_in: NDArray[np.int64] | int, total: int) -> Flags:
    """Whether something that is found in this many of `total` passages sets them apart."""
    return np.asarray(found_in <= max(FEW_PASSAGES, DISTINCTIVE_SHARE * total))


@dataclass(frozen=True)
class Postings:
    """Passages are known by their positions, in the order that they were added."""

    segments: tuple[NDArray[np.uint64], ...] = ()
    lengths: NDArray[np.uint16] = field(default_factory=lambda: np.empty(0, np.uint16))
    languages: frozenset[str] = frozenset()

    @property
    def size(self) -> int:
        """The bytes that it takes."""
        return sum(segment.nbytes for segment in self.segments)

    def adding(self, passages: Passages) -> Self:
        """A copy with these passages too."""
        lengths = passages.spans["length"]
        positions = np.repeat(np.arange(len(lengths), dtype=np.uint64) + len(self.lengths), lengths)
        pairs = passages.keywords.astype(np.uint64) << _KEYWORD_SHIFT | positions << _PASSAGE_SHIFT
        distinct, counts = np.unique(pairs, return_counts=True)
        segments = [*self.segments, distinct | np.minimum(counts, _MAX_COUNT).astype(np.uint64)]
        while len(segments) > 1 and len(segments[-2]) <= min(4 * len(segments[-1]), MAX_SEGMENT - len(segments[-1])):
            segments[-2:] = [np.sort(np.concatenate(segments[-2:]), kind="stable")]
        return type(self)(tuple(segments), np.concatenate([self.lengths, lengths]), self.languages | passages.languages)

    def score(self, words: Mapping[str, float], counts: Flags, is_message: Flags | None = None) -> Scores:
        """Score each passage against weighted words. Those for which `counts` is false are treated as absent.

        Replies repeat the user's words, so a word is distinctive too if only a few of the user's messages have it.
        """
        weights = self._keyword_weights(words)
        postings, keyword = self._read(np.fromiter(weights, np.uint64, len(weights)))
        passage = ((postings & _LOW_HALF) >> _PASSAGE_SHIFT).astype(np.int64)
        if not (kept := counts[passage]).all():
            postings, passage, keyword = postings[kept], passage[kept], keyword[kept]
        repeats = (postings & _MAX_COUNT).astype(np.float64)
        total, found_in = int(np.count_nonzero(counts)), np.bincount(keyword, minlength=len(weights))
        average_length = max(1, int(self.lengths.sum(where=counts))) / max(1, total)
        damping = K1 * (1 - B + B * self.lengths[passage] / average_length)
        worth = np.fromiter(weights.values(), np.float64, len(weights)) * rarity(found_in, total)
        gains = worth[keyword] * repeats * (K1 + 1) / (repeats + damping)
        distinctive = np.zeros(len(counts), np.bool_)
        sets_apart = is_distinctive(found_in, total)
        distinctive[passage if sets_apart.all() else passage[sets_apart[keyword]]] = True
        if is_message is not None and not sets_apart.all():
            passage_is_message = is_message[passage]
            is_rare = np.bincount(keyword[passage_is_message], minlength=len(weights)) <= FEW_PASSAGES
            distinctive[passage[passage_is_message & is_rare[keyword]]] = True
        return Scores(np.bincount(passage, gains, len(counts)).astype(np.float64, copy=False), distinctive)

    def _keyword_weights(self, words: Mapping[str, float]) -> dict[int, float]:
        weights: dict[int, float] = {}
        for word, weight in words.items():
            for keyword in possible_keywords(word, self.languages):
                weights[keyword] = max(weight, weights.get(keyword, 0))
        return weights

    def _read(self, keywords: NDArray[np.uint64]) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """The postings of the rarest of these keywords, and for each posting the position of its keyword."""
        lowest = keywords << _KEYWORD_SHIFT
        bounds = [(it.searchsorted(lowest), it.searchsorted(lowest | _LOW_HALF, "right")) for it in self.segments]
        sizes = sum((ends - starts for starts, ends in bounds), np.zeros(len(keywords), np.int64))
        rarest = np.argsort(sizes, kind="stable")
        wanted = rarest[np.cumsum(sizes[rarest]) - sizes[rarest] < MAX_POSTINGS_READ]
        found, owners = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
        for segment, (starts, ends) in zip(self.segments, bounds, strict=True):
            lengths = (ends - starts)[wanted]
            found.append(segment[ranges(starts[wanted], lengths)])
            owners.append(np.repeat(wanted, lengths))
        return np.concatenate(found), np.concatenate(owners)


def ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """The numbers of several ranges, one after another."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
