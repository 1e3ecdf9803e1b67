"""Lines up the history that a client sends with what its session holds, since many clients send it all each time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from chatsvc.domain import PastTurn
from chatsvc.errors import InvalidRequest
from chatsvc.prompts.frame import Exchange

# One turn could be "ok" and "ok" anywhere; this many in a row are the same place.
COMPARED_TURNS = 8
FARTHEST_BACK = 1000


@dataclass(frozen=True)
class Alignment:
    unseen: Sequence[PastTurn] = ()
    # Set when the history stops short of the session's end: the client is editing, regenerating or retrying.
    replaces: int | None = None


def align(history: Sequence[PastTurn], newest_first: Iterator[Exchange]) -> Alignment:
    if not (stored := list(islice(newest_first, COMPARED_TURNS))):
        return Alignment(history)
    theirs, ours = _texts(history[::-1]), _texts(stored)
    for ahead in range(len(theirs)):
        if _alike(theirs[ahead : ahead + COMPARED_TURNS], ours):
            return Alignment(history[len(history) - ahead :])
    ours = _texts(stored := [*stored, *islice(newest_first, FARTHEST_BACK)])
    for behind in range(1, len(ours)):
        if _alike(theirs, ours[behind : behind + COMPARED_TURNS]):
            return Alignment(replaces=stored[behind - 1].number)
    if not set(ours).isdisjoint(theirs):
        raise InvalidRequest("The history repeats some of this session's turns and departs from others.")
    return Alignment(history)


def _texts(turns: Sequence[PastTurn | Exchange]) -> list[tuple[str, str]]:
    return [(turn.message.strip(), turn.reply.strip()) for turn in turns]


def _alike(theirs: Sequence[tuple[str, str]], ours: Sequence[tuple[str, str]]) -> bool:
    """Either may be the shorter: clients trim their history, and may have begun it elsewhere."""
    return all(one == other for one, other in zip(theirs, ours, strict=False))
