"""Ranks earlier turns, and then passages of them, against a new message."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import TypeVar

from chatsvc.concurrency import cooperatively
from chatsvc.prompts.inputs import HistoryTurn, Passage, Side
from chatsvc.storage.search.analysis import PAIR_SEPARATOR, analyse
from chatsvc.storage.search.index import MAX_TOOL_CHARS
from chatsvc.storage.search.passages import passage_spans

K = TypeVar("K")
MAX_TERMS = 48
# A term in more than this share of the turns is not a reason to recall any of them.
DISTINCTIVE_SHARE = 0.25
# What is said just before and after a match often holds the answer, in other words.
NEIGHBOUR_SHARES = (0.4, 0.3, 0.1)
# Passages that score below this share of the best one are left out.
MIN_SHARE_OF_BEST = 0.1
_K1, _B = 1.2, 0.5  # the parameters of BM25

_STOP_WORDS = frozenset(
    analyse(
        """a about after again all also am an and any anything are as at be because been before being both but by can
        could d did didn do does doesn doing don for from had has have having he her here hers him his how i if in into
        is isn it its just ll m me more most my no nor not now of on once one only or other our out over re s same she
        should so some such t than that the their them then there these they this those through to too up us ve very
        was wasn we were what when where which while who whom why with would you your yours will
        bye cheers continue cool fine go good goodbye got great hello hey hi lot many much nice oh ok okay perfect
        please remind right see sorry sounds sure tell thank thanks thx well wow yeah yep yes"""
    )
)
_STOP_CHARACTERS = frozenset(
    "的了吗呢吧啊呀哦嗯哈我你您他她它们是在有和与就都也很太不没这那哪个些一么什怎样为请问好谢感多少可以再见对行继续还"
)


def query_terms(message: str) -> list[str]:
    """The terms of a message that are worth searching for.

    If there are too many, identifiers are kept first, and then the terms nearest to either end of the message.
    """
    useful = [
        term
        for term in cooperatively(dict.fromkeys(analyse(message)))
        if term not in _STOP_WORDS and not _STOP_CHARACTERS.issuperset(term)
    ]
    ranked = (
        (PAIR_SEPARATOR not in term and not any(map(str.isdigit, term)), min(index, len(useful) - 1 - index), index)
        for index, term in enumerate(useful)
    )
    return [useful[index] for *_, index in heapq.nsmallest(MAX_TERMS, cooperatively(ranked))]


@dataclass(frozen=True)
class TermMatches:
    """The turns that contain each term of a query. A term has None if more than `max_postings` turns contain it."""

    postings: Mapping[str, Collection[int] | None]
    turn_count: int
    max_postings: int

    def weights(self) -> dict[str, float]:
        """Each term's inverse document frequency, as in BM25."""
        counts = {term: 2 * self.max_postings if hits is None else len(hits) for term, hits in self.postings.items()}
        return {
            term: math.log(1 + (max(self.turn_count - count, 0) + 0.5) / (count + 0.5))
            for term, count in counts.items()
            if count
        }

    def best_turns(self, before: int, limit: int) -> list[int]:
        """The numbers of the best turns below `before`, best first. Each contains at least one distinctive term."""
        weights, scores = self.weights(), defaultdict[int, float](float)
        distinctive: set[int] = set()
        for term, hits in self.postings.items():
            for number in hits or ():
                scores[number] += weights[term]
            if hits and len(hits) <= max(2, DISTINCTIVE_SHARE * self.turn_count):
                distinctive.update(hits)
        return sorted((n for n in distinctive if n < before), key=lambda n: (-scores[n], -n))[:limit]


def rank_passages(turns: Sequence[tuple[HistoryTurn, date]], weights: Mapping[str, float]) -> list[Passage]:
    """Split `turns` into passages and rank those, best first, by BM25 plus a share of their neighbours' scores."""
    passages = [
        passage
        for turn, day in sorted(turns, key=lambda pair: pair[0].number)
        for passage in _split_into_passages(turn, day)
    ]
    if not passages:
        return []
    counts = [Counter(analyse(passage.text)) for passage in cooperatively(passages)]
    average_length = sum(count.total() for count in counts) / len(counts) or 1
    own = [_bm25(count, weights, average_length) for count in counts]
    scores = list(own)
    for distance, share in enumerate(NEIGHBOUR_SHARES, 1):
        for index in range(len(passages) - distance):
            if passages[index + distance].number - passages[index].number <= (distance + 1) // 2:
                scores[index] += share * own[index + distance]
                scores[index + distance] += share * own[index]
    threshold = MIN_SHARE_OF_BEST * max(scores)
    ranked = sorted(range(len(passages)), key=lambda index: (-scores[index], -index))
    return [passages[index] for index in ranked if scores[index] > threshold]


def best_matches(found: Mapping[K, Counter[str]], terms: Collection[str], count: int) -> list[K]:
    """Rank the passages that hold any of `terms`, best first, by BM25. They were found among `count` passages."""
    hits = {term: [index for index, it in enumerate(found.values()) if term in it] for term in cooperatively(terms)}
    weights = TermMatches(hits, count, count).weights()
    average_length = sum(it.total() for it in found.values()) / max(1, len(found))
    scores = {key: _bm25(counts, weights, average_length) for key, counts in cooperatively(found.items())}
    threshold = MIN_SHARE_OF_BEST * max(scores.values(), default=0)
    return sorted((key for key in scores if scores[key] > threshold), key=lambda key: -scores[key])


def _bm25(counts: Counter[str], weights: Mapping[str, float], average_length: float) -> float:
    damping = _K1 * (1 - _B + _B * counts.total() / average_length)
    return math.fsum(weights[t] * counts[t] * (_K1 + 1) / (counts[t] + damping) for t in weights.keys() & counts.keys())


def _split_into_passages(turn: HistoryTurn, day: date) -> Iterator[Passage]:
    sides: tuple[Side, ...] = ("message", "reply", "tools")
    for side in sides:
        text = getattr(turn, side)[: MAX_TOOL_CHARS if side == "tools" else None]
        for start, end in passage_spans(text):
            yield Passage(turn.number, side, start, end, day, text[start:end])
