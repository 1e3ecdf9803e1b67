"""The passages of one session, or of all of one user's, as a worker holds them for recall. It holds no text.

An index never changes: each method returns a new one, so a search needs no lock. Turns are only ever added at the end.
One that is no longer part of its conversation stays, and is marked as gone.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from chatsvc.concurrency import cooperatively
from chatsvc.memory.importance import importance
from chatsvc.memory.postings import Flags, Floats, Postings, ranges
from chatsvc.storage.recall import PackedTurn, TurnId
from chatsvc.storage.search.passages import SPAN, Passages, unpack

TURN = np.dtype(
    [
        ("session", "i8"),
        ("number", "i4"),
        ("revision", "i4"),
        ("day", "i4"),  # as `date.toordinal` gives it
        ("time", "i8"),  # in microseconds
        ("year", "i2"),
        ("month", "i2"),
        ("first", "i4"),  # the position of its first passage
        ("count", "i4"),  # how many passages it has
    ]
)
# Each turn has two places in the order of a conversation: one for its message, and one for its reply and tools.
PLACES_PER_TURN = 2
PLACES_BETWEEN_SESSIONS = 8
# A score is divided by the number of passages in its text, to this power. Otherwise a long reply, which repeats the
# user's words many times, would crowd out what the user said.
LENGTH_PENALTY = 0.5
_BYTES_PER_PASSAGE = 80  # besides its postings and its vector
_MAX_BLOCK = 2048
_HITS_AT_ONCE = 200
_LINE_TOKENS = 4
_TURN_FIELDS_OF_HIT = ("session", "number", "revision", "day", "time")

Positions = NDArray[np.int64]


class Hit(NamedTuple):
    """Where a passage is, when it was said, and about how many tokens quoting it takes."""

    session_key: int
    number: int
    revision: int
    day: int  # see `TURN`, as for `time`
    time: int
    side: int
    start: int
    end: int
    tokens: int


@dataclass(frozen=True)
class VectorBlock:
    """The vectors of some passages, one to a row, and the positions of those passages."""

    positions: NDArray[np.int64]
    rows: NDArray[np.int8]


@dataclass(frozen=True)
class PassageIndex:
    """Arrays with one item for each turn, and arrays with one for each passage."""

    turns: NDArray[np.void] = field(default_factory=lambda: np.empty(0, TURN))
    is_present: Flags = field(default_factory=lambda: np.empty(0, np.bool_))
    has_vectors: Flags = field(default_factory=lambda: np.empty(0, np.bool_))

    spans: NDArray[np.void] = field(default_factory=lambda: np.empty(0, SPAN))
    turn_of: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    discounts: Floats = field(default_factory=lambda: np.empty(0))  # see LENGTH_PENALTY
    # These two are for the digest. Passages that have the same text have the same fingerprint.
    importance: Floats = field(default_factory=lambda: np.empty(0))
    fingerprints: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    postings: Postings = field(default_factory=Postings)
    vectors: tuple[VectorBlock, ...] = ()

    @property
    def size(self) -> int:
        """About how many bytes it takes."""
        return self.postings.size + _BYTES_PER_PASSAGE * len(self.spans) + sum(it.rows.nbytes for it in self.vectors)

    def adding(self, added: Sequence[PackedTurn], timezone: ZoneInfo) -> Self:
        """A copy with these turns too."""
        if not added:
            return self
        new = unpack(turn.passages for turn in added)
        firsts = len(self.spans) + np.cumsum(new.counts) - new.counts
        times = (turn.created_at.astimezone(timezone) for turn in added)
        rows = [
            (*turn[:3], at.toordinal(), round(at.timestamp() * 1e6), at.year, at.month, first, count)
            for turn, at, first, count in zip(added, times, firsts.tolist(), new.counts.tolist(), strict=True)
        ]
        turn_of = np.repeat(np.arange(len(added)), new.counts)
        text_of = 3 * turn_of + new.spans["side"]
        importances, fingerprints = _judged(added, new)
        return replace(
            self,
            turns=_joined(self.turns, np.array(rows, TURN)),
            is_present=np.concatenate([self.is_present, np.ones(len(added), np.bool_)]),
            has_vectors=np.concatenate([self.has_vectors, new.counts == 0]),
            spans=_joined(self.spans, new.spans),
            turn_of=np.concatenate([self.turn_of, turn_of + len(self.turns)]),
            discounts=np.concatenate([self.discounts, np.bincount(text_of)[text_of] ** -LENGTH_PENALTY]),
            importance=np.concatenate([self.importance, importances]),
            fingerprints=np.concatenate([self.fingerprints, fingerprints]),
            postings=self.postings.adding(new),
        )

    def without(self, sessions: Collection[int], first: int = 1) -> Self:
        """A copy in which the turns of these sessions are gone, from a number on."""
        gone = np.isin(self.turns["session"], list(sessions)) & (self.turns["number"] >= first)
        return replace(self, is_present=self.is_present & ~gone)

    def until(self, moment: datetime, session: int) -> Self:
        """A copy in which other sessions' turns from this moment on are gone."""
        gone = (self.turns["session"] != session) & (self.turns["time"] >= round(moment.timestamp() * 1e6))
        return replace(self, is_present=self.is_present & ~gone)

    def before(self, session: int, number: int) -> Flags:
        """Which passages are present, and either of another session or of this one's turns below `number`."""
        is_later = (self.turns["session"] == session) & (self.turns["number"] >= number)
        return np.asarray((self.is_present & ~is_later)[self.turn_of])

    def hits(self, positions: Positions) -> Iterator[Hit]:
        """Yield the passages in these positions."""
        for some in (positions[first : first + _HITS_AT_ONCE] for first in range(0, len(positions), _HITS_AT_ONCE)):
            of_turns = (self.turns[name][self.turn_of[some]].tolist() for name in _TURN_FIELDS_OF_HIT)
            of_spans = (self.spans[name][some].tolist() for name in ("side", "start", "end"))
            yield from map(Hit._make, zip(*of_turns, *of_spans, self.tokens(some).tolist(), strict=True))

    def tokens(self, positions: Positions) -> NDArray[np.int64]:
        """English has about four characters to a token. Chinese has one, and two keywords for each."""
        start, end, keywords = (self.spans[name][positions] for name in ("start", "end", "length"))
        return np.asarray(_LINE_TOKENS + np.maximum((end - start) // 4, keywords // 2))

    def revisions(self, session: int) -> dict[int, int]:
        """The revision of each of a session's turns, by its number."""
        turns = self.turns[self.is_present & (self.turns["session"] == session)]
        return dict(zip(turns["number"].tolist(), turns["revision"].tolist(), strict=True))

    def lacking_vectors(self, limit: int) -> dict[TurnId, int]:
        """The positions of the newest turns that have no vectors."""
        newest = self._order[~self.has_vectors[self._order]][-limit:]
        ids = zip(self.turns["session"][newest].tolist(), self.turns["number"][newest].tolist(), strict=True)
        return dict(zip(ids, newest.tolist(), strict=True))

    def with_vectors(self, by_position: Mapping[int, bytes], dimensions: int) -> Self:
        """A copy with the vectors of these turns. Any of another size are of no use, and are not asked for again."""
        has_vectors, counts = self.has_vectors.copy(), self.turns["count"]
        has_vectors[list(by_position)] = True
        fitting = [turn for turn, data in by_position.items() if len(data) == counts[turn] * dimensions]
        rows = np.frombuffer(b"".join(by_position[turn] for turn in fitting), np.int8).reshape(-1, dimensions)
        new = VectorBlock(ranges(self.turns["first"][fitting].astype(np.int64), counts[fitting].astype(np.int64)), rows)
        blocks = [block for block in self.vectors if block.rows.shape[1] == dimensions]
        if blocks and len(blocks[-1].rows) < _MAX_BLOCK:
            last = blocks.pop()
            new = VectorBlock(np.concatenate([last.positions, new.positions]), np.concatenate([last.rows, new.rows]))
        return replace(self, has_vectors=has_vectors, vectors=(*blocks, new))

    @cached_property
    def places(self) -> NDArray[np.int64]:
        """Each passage's place when the conversations are read one after another. Neighbours are next to each other."""
        sessions = self.turns["session"][self._order]
        steps = PLACES_PER_TURN + PLACES_BETWEEN_SESSIONS * (np.diff(sessions, prepend=0) != 0)
        of_turns = np.zeros(len(self.turns), np.int64)
        of_turns[self._order] = np.cumsum(steps)
        return np.asarray(of_turns[self.turn_of] + (self.spans["side"] > 0))

    @cached_property
    def _order(self) -> NDArray[np.int64]:
        """The positions of the turns that are present, by session and number."""
        order = np.argsort(self.turns["session"] << 32 | self.turns["number"], kind="stable")
        return order[self.is_present[order]]


def _judged(turns: Sequence[PackedTurn], passages: Passages) -> tuple[Floats, NDArray[np.int64]]:
    """Each passage's importance and fingerprint. What a model or a tool wrote has an importance of minus infinity."""
    importances, fingerprints = np.full(len(passages.spans), -np.inf), np.zeros(len(passages.spans), np.int64)
    spans = enumerate(passages.spans.tolist())
    for turn, count in cooperatively(zip(turns, passages.counts.tolist(), strict=True)):
        own = [(at, start, end) for at, (side, start, end, _) in islice(spans, count) if side == turn.is_by_staff]
        for at, start, end in own:
            text = turn.said[start:end] if end <= len(turn.said) else ""
            importances[at] = importance(text, own[-1][2], is_by_staff=turn.is_by_staff)
            fingerprints[at] = hash((turn.is_by_staff, text) if text else (turn.session_key, turn.number, start))
    return importances, fingerprints


def _joined(first: NDArray[np.void], second: NDArray[np.void]) -> NDArray[np.void]:
    """NumPy copies records field by field, which is many times slower than copying their bytes."""
    return np.frombuffer(b"".join([first.data, second.data]), first.dtype)
