"""Ranks the passages of an index against a query, by their words, their dates, their meaning and their neighbours."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from chatsvc.concurrency import cooperatively
from chatsvc.memory.index import Hit, PassageIndex, Positions, VectorBlock
from chatsvc.memory.postings import Flags, Floats, Scores, is_distinctive, rarity
from chatsvc.memory.query import Query

# What is said near a match often holds the answer in other words. So each of the six messages on either side gets a
# share of its score.
NEIGHBOUR_SHARES = (0.35, 0.3, 0.15, 0.15, 0.1, 0.1)
# Passages that score below this share of the best one are left out.
MIN_SHARE_OF_BEST = 0.1
# The closest passage in meaning gains this share of the best score by words.
MEANING_SHARE = 0.6
# Models differ in the range of their similarities, so those are judged in standard deviations above the average.
SIMILAR, VERY_SIMILAR = 1.0, 2.0
MAX_HITS = 400
_SPREAD = np.array([*reversed(NEIGHBOUR_SHARES), 0, *NEIGHBOUR_SHARES])


@dataclass(frozen=True)
class Ranking:
    """Each passage's own score for one query. Which of them are in the window is told later, as that may change."""

    index: PassageIndex
    session_key: int
    scores: Scores
    without_meaning: Floats  # the scores by words and dates alone
    counts: Flags  # the passages that the query is matched against
    _ranked: dict[int, Positions] = field(default_factory=dict)

    @classmethod
    def of(
        cls, index: PassageIndex, session_key: int, end: int, query: Query, meaning: NDArray[np.float32] | None
    ) -> "Ranking":
        """Score the passages, leaving out this session's from turn number `end` on. `meaning` is the query's vector."""
        counts = index.before(session_key, end)
        if query.days:
            days, (first, last) = index.turns["day"], query.days
            counts &= ((days >= first.toordinal()) & (days <= last.toordinal()))[index.turn_of]
        scores = index.postings.score(query.words, counts, index.spans["side"] == 0)
        if query.days:  # the model has asked for this itself, so a common word will do, or the days alone
            values = scores.values if query.words else counts * (1 + np.maximum(0, index.importance))
            scores = Scores(values, values > 0)
        for unit, values in (("year", query.years), ("month", query.months)):
            if values:
                scores = _with_date(scores, counts & np.isin(index.turns[unit], list(values))[index.turn_of], counts)
        in_all = scores if meaning is None else with_meaning(scores, index.vectors, meaning, counts)
        return cls(index, session_key, in_all, scores.values, counts)

    def is_best_before(self, number: int) -> bool:
        """Whether the best match is in another session, or in a turn below this number.

        That may be the best by its own score, or the best once long texts are discounted.
        """
        index, values = self.index, self.scores.values
        if not values.any():
            return False
        best = [values.argmax(), (values * index.discounts).argmax()]
        return bool(index.before(self.session_key, number)[best].any())

    def best(self, before: int) -> Iterator[Hit]:
        """Yield the best passages first, of other sessions and of this one's turns below number `before`."""
        return self.index.hits(self._best_positions(before))

    def total_tokens(self, before: int) -> int:
        """About what quoting all that `best` yields would take."""
        return int(self.index.tokens(self._best_positions(before)).sum())

    def _best_positions(self, before: int) -> Positions:
        if before not in self._ranked:
            self._ranked[before] = self._rank(before)
        return self._ranked[before]

    def _rank(self, before: int) -> Positions:
        index = self.index
        is_quotable = self.counts & index.before(self.session_key, before)
        if not (is_quotable & self.scores.is_distinctive).any():
            return np.empty(0, np.int64)
        own, of_places = self.scores.values * is_quotable, np.zeros(int(index.places.max()) + len(_SPREAD))
        matching = np.flatnonzero(own > 0)  # NumPy searches flags much faster than numbers
        np.maximum.at(of_places, index.places[matching], own[matching])
        scores = (own + np.convolve(of_places, _SPREAD, "same")[index.places]) * is_quotable * index.discounts
        best = _highest(scores, np.flatnonzero(scores > MIN_SHARE_OF_BEST * scores.max()), MAX_HITS, index.places)
        # The closest match by words comes first, however long its text is and whatever is near it.
        by_words = self.without_meaning * is_quotable
        closest = _highest(by_words, np.flatnonzero(by_words == (by_words.max() or -1)), 1, index.places)
        return np.concatenate([closest, best[best != closest[0]]]) if len(closest) else best


def _highest(scores: Floats, among: Positions, count: int, places: NDArray[np.int64]) -> Positions:
    """The positions of the `count` highest scores, from the highest. Of two that are the same, the later is first."""
    if len(among) > count:
        among = among[scores[among] >= np.partition(scores[among], -count)[-count]]
    return among[np.lexsort((places[among], scores[among]))[::-1][:count]]


def _with_date(scores: Scores, is_of_date: Flags, counts: Flags) -> Scores:
    """A month or year that the query names counts like one more of its words, which each passage of that time has."""
    found_in, total = int(is_of_date.sum()), int(counts.sum())
    distinctive = scores.is_distinctive | (is_of_date & is_distinctive(found_in, total) & (found_in < total))
    return Scores(scores.values + is_of_date * rarity(found_in, total), distinctive)


def with_meaning(scores: Scores, vectors: Iterable[VectorBlock], meaning: NDArray[np.float32], counts: Flags) -> Scores:
    """The scores, raised for the passages whose vectors are close to `meaning`."""
    similarity: Floats = np.full(len(counts), np.nan)
    for block in cooperatively(vectors):
        if block.rows.shape[1] == len(meaning):
            similarity[block.positions] = block.rows.astype(np.float32) @ meaning
    known = similarity[counts & ~np.isnan(similarity)]
    if len(known) < 2 or not known.std():
        return scores
    standard = np.nan_to_num((similarity - known.mean()) / known.std()) * counts
    # Among a few passages, none can stand far above their average.
    similar, very_similar = (min(it, standard.max() * it / VERY_SIMILAR) for it in (SIMILAR, VERY_SIMILAR))
    gains = np.maximum(0, standard - similar) / (standard.max() - similar)
    values = scores.values + MEANING_SHARE * max(1, scores.values.max()) * gains
    return Scores(values, scores.is_distinctive | (standard >= very_similar))
