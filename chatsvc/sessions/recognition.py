"""Finds the session that a history belongs to, for clients that send all of it each time and name no session.

One of its last turns is looked up by a digest. Each stored turn that is found is then checked against all the others,
so the work depends on the length of the history and not on the size of the archive.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from chatsvc.concurrency import cooperatively
from chatsvc.domain.parts import Part, TextPart, author_of, calls_of, files_of, outputs_of, reply_of
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import without_spaces
from chatsvc.domain.turns import PastTurn, Turn
from chatsvc.prompts.inputs import HistoryTurn
from chatsvc.storage.history import StoredTurn
from chatsvc.storage.lookalikes import MAX_LOOKALIKES, Lookalike
from chatsvc.storage.stores import Stores

MAX_LOOKUPS = 8


@dataclass(frozen=True)
class Match:
    """A run of stored turns that equals the start of a history, turn for turn."""

    session: Session
    turns: Sequence[HistoryTurn]
    is_whole: bool  # the run begins where its session does; otherwise the client has dropped its oldest turns
    is_exact: bool  # no reply was sent shorter than it is stored
    is_current: bool  # no edit has superseded it
    has_unseen_rivals: bool = False  # other sessions that were not looked at may match as well

    @property
    def number(self) -> int:
        """The number of the run's last turn."""
        return self.turns[-1].number


class Recogniser:
    """Compares a history with one user's record. It writes nothing."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores

    def find(self, user: str, history: Sequence[PastTurn], is_eligible: Callable[[Session], bool]) -> list[Match]:
        """The matches for all of `history`, or else those for as much of its start as possible.

        A greeting or an unanswered message alone never matches, since many chats begin with the same one.
        """
        found: dict[tuple[int, int], Match] = {}
        for index, lookalikes in self._lookups(user, history):
            is_exhaustive = len(lookalikes) < MAX_LOOKALIKES
            for lookalike in cooperatively(it for it in lookalikes if is_eligible(it.session)):
                if match := self._match(history, index, lookalike):
                    found[match.session.key, match.number] = replace(match, has_unseen_rivals=not is_exhaustive)
            # If this turn is so common that not all its lookalikes were seen, an earlier one may find a better match.
            is_best = any(it.is_whole and len(it.turns) == len(history) for it in found.values())
            if is_best or (found and lookalikes and is_exhaustive):
                break
        usable = [it for it in found.values() if it.is_whole or len(it.turns) == len(history)]
        best = max(((len(it.turns), it.is_whole) for it in usable), default=None)
        return [it for it in usable if (len(it.turns), it.is_whole) == best]

    def without_staff_messages(self, user: str, history: Sequence[PastTurn]) -> Sequence[PastTurn]:
        """A client that shows a message from staff sends it back as the assistant's. The record has it already."""
        if not (written := set(map(without_spaces, self._stores.lookalikes.staff_messages(user)))):
            return history

        def is_staffs(part: Part) -> bool:
            return isinstance(part, TextPart) and without_spaces(part.text) in written

        # A model may happen to have said the same.
        suspects = [turn for turn in cooperatively(history) if any(map(is_staffs, turn.content))]
        mixed, kept = self._stores.lookalikes.not_on_record(user, None, suspects), []
        for turn in cooperatively(history):
            if turn.message in mixed or not turn.message:
                content = tuple(part for part in turn.content if not is_staffs(part))
                turn = replace(turn, content=content, reply=reply_of(content))
            kept += [turn] if turn.message or turn.content else []
        return kept

    def _lookups(self, user: str, history: Sequence[PastTurn]) -> Iterator[tuple[int, list[Lookalike]]]:
        exchanges = (index for index in reversed(range(len(history))) if _is_exchange(history[index]))
        for index in islice(exchanges, MAX_LOOKUPS):
            yield from ((index, found) for found in self._stores.lookalikes.find(user, history[:index], history[index]))

    def _match(self, history: Sequence[PastTurn], index: int, lookalike: Lookalike) -> Match | None:
        """Check the turns before and after a lookalike of `history[index]`."""
        session, turn = lookalike
        if not (_has_counted(turn) and is_same_turn(history[index], anchor := HistoryTurn.of(turn))):
            return None
        earlier = self._earlier_turns(session, turn)
        before = list(_equal_run(history[:index][::-1], earlier))
        if len(before) < index:
            return None
        is_whole = all(map(_may_be_left_out, earlier))
        after: Iterable[HistoryTurn] = ()
        if not turn.superseded_by:
            later = self._stores.history.iter_turns(session, turn.number + 1, session.turn_count)
            after = _equal_run(history[index + 1 :], later)
        turns = [*before[::-1], anchor, *after]
        is_whole = is_whole and bool(history[0].message) == bool(turns[0].message)
        is_exact = all(_has_whole_steps(sent, stored) for sent, stored in zip(history, turns, strict=False))
        return Match(session, turns, is_whole, is_exact, is_current=not turn.superseded_by)

    def _earlier_turns(self, session: Session, turn: Turn) -> Iterator[StoredTurn]:
        if turn.superseded_by:
            return self._stores.history.iter_branch(
                session, self._stores.branches.tree(session).path_to(turn.number)[:-1]
            )
        return self._stores.history.iter_turns(session, 1, turn.number - 1, backwards=True)


def is_same_turn(sent: PastTurn, stored: HistoryTurn) -> bool:
    """Whether a turn that a client sent is this stored one, or the part of it that the client saw.

    A client that was stopped has only the start of the reply, and no client sees the calls that the service ran.
    """
    is_reply_alone = not (sent.message or files_of(sent.content))  # the client has dropped the message before it
    if not (is_reply_alone or is_same_message(sent, stored)):
        return False
    if not without_spaces(stored.reply).startswith(without_spaces(sent.reply)) or (
        is_reply_alone and not _has_whole_steps(sent, stored)
    ):
        return False
    outputs, stored_outputs, stored_calls = (
        outputs_of(sent.content),
        outputs_of(stored.content),
        iter(calls_of(stored.content)),
    )
    return all(
        any(
            (call.name, call.arguments) == (known.name, known.arguments)
            and len({outputs.get(call.id), stored_outputs.get(known.id)} - {None}) < 2
            for known in stored_calls
        )
        for call in calls_of(sent.content)
    )


def is_same_message(sent: PastTurn, stored: HistoryTurn | Turn) -> bool:
    """Whether the user said the same in both, with the same files."""
    sent_files, stored_files = ([file.file_id for file in files_of(it.content)] for it in (sent, stored))
    return sent.message.strip() == stored.message.strip() and sent_files == stored_files


def _equal_run(sent: Iterable[PastTurn], stored: Iterator[StoredTurn]) -> Iterator[HistoryTurn]:
    """The stored turn for each sent one, up to the first that has none."""
    for turn in sent:
        for candidate in chain(stored, [None]):
            if candidate and is_same_turn(turn, candidate.turn):
                yield candidate.turn
                break
            if not (candidate and _may_be_left_out(candidate)):
                return


def _may_be_left_out(stored: StoredTurn) -> bool:
    """Clients drop a message that got no reply, or whose request failed. Those from staff have been taken out."""
    if author_of(stored.turn.content):
        return True
    return not stored.turn.reply if not calls_of(stored.turn.content) else not stored.is_completed


def _is_exchange(turn: PastTurn) -> bool:
    return turn.is_answered and bool(turn.message or files_of(turn.content))


def _has_counted(turn: Turn) -> bool:
    """Whether it is part of the conversation, or was until an edit."""
    return turn.used_tools or (turn.status in ("completed", "cancelled") and not turn.withdrawn)


def _has_whole_steps(sent: PastTurn, stored: HistoryTurn) -> bool:
    """Whether the reply that was sent is the stored one, or that of its first steps."""
    is_unfinished = sent.awaits_model and f"{stored.reply}\n\n".startswith(sent.reply and f"{sent.reply}\n\n")
    return is_unfinished or without_spaces(sent.reply) == without_spaces(stored.reply)
