"""Compares the history that a client sends with what its session holds, since many clients send all of it each time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.turns import PastTurn
from chatsvc.prompts.inputs import HistoryTurn

# One turn such as "ok" can occur anywhere. This many equal turns in a row identify a place in the session.
COMPARED_TURNS = 8
MAX_TURNS_BACK = 1000


@dataclass(frozen=True)
class Alignment:
    """What a resent history means for its session: turns to add, or a turn to replace."""

    new_turns: Sequence[PastTurn] = ()
    # Set when the history ends before the session's end: the client is editing, regenerating or retrying.
    replaces: int | None = None


def align_history(history: Sequence[PastTurn], newest_first: Iterator[HistoryTurn]) -> Alignment:
    """Find where `history` ends in relation to the stored turns. Raises InvalidRequest if the two contradict each
    other.
    """
    # A client may have left out a message that got no reply.
    unanswered = {turn.message.strip() for turn in history if not turn.reply}
    newest_first = (turn for turn in newest_first if turn.reply or turn.message.strip() in unanswered)
    if not (stored := list(islice(newest_first, COMPARED_TURNS))):
        return Alignment(history)
    sent, known = _texts(history[::-1]), _texts(stored)
    for ahead in range(len(sent)):
        if _match(sent[ahead : ahead + COMPARED_TURNS], known):
            return Alignment(history[len(history) - ahead :])
    if not any(turn.is_answered for turn in history):
        return Alignment(history)  # several new messages, which may well repeat earlier ones
    known = _texts(stored := [*stored, *islice(newest_first, MAX_TURNS_BACK)])
    for behind in range(1, len(known)):
        if _match(sent, known[behind : behind + COMPARED_TURNS]):
            return Alignment(replaces=stored[behind - 1].number)
    if not set(known).isdisjoint(sent):
        raise InvalidRequest("The history repeats some of this session's turns and departs from others.")
    return Alignment(history)


def _texts(turns: Sequence[PastTurn | HistoryTurn]) -> list[tuple[str, str]]:
    return [(turn.message.strip(), turn.reply.strip()) for turn in turns]


def _match(sent: Sequence[tuple[str, str]], known: Sequence[tuple[str, str]]) -> bool:
    """Whether the turns that both lists have are equal. Either may be shorter, since clients trim their history."""
    return all(one == other for one, other in zip(sent, known, strict=False))
