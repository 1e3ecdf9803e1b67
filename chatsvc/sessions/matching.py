"""Compares a history that a client sends with the record, since many clients send all of it each time.

`is_same_turn` says what counts as the same turn, and `_equal_run` which stored turns a client may have left out. With
a named session, the candidates are that session's last turns. With none, one of the history's last turns is looked up
by a digest, and each stored turn that is found is checked against all the others. So the work depends on the length of
the history, and not on the size of the archive.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import cast

from chatsvc.concurrency import cooperatively
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.lifecycle import took_effect
from chatsvc.domain.parts import Part, TextPart, author_of, calls_of, files_of, is_by_service, outputs_of, reply_of
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import without_spaces
from chatsvc.domain.turns import PastTurn, Turn
from chatsvc.prompts.inputs import HistoryTurn
from chatsvc.storage.history import StoredTurn
from chatsvc.storage.stores import Stores
from chatsvc.storage.turns.match_candidates import MAX_CANDIDATES, MatchCandidate

MAX_LOOKUPS = 8
# One turn such as "ok" can occur anywhere. This many equal turns in a row identify a place in a named session.
COMPARED_TURNS = 8
MAX_TURNS_BACK = 1000
MIN_UNTAGGED_WRAPPER_CHARS = 500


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


class HistoryMatcher:
    """Compares a history with one user's record. It writes nothing."""

    def __init__(self, stores: Stores, notices: Iterable[str]) -> None:
        self._notices = frozenset(map(without_spaces, notices))
        self._max_notice_chars = 2 * max(map(len, self._notices))
        self._stores = stores

    def find(self, user: str, history: Sequence[PastTurn], is_eligible: Callable[[Session], bool]) -> list[Match]:
        """The matches for all of `history`, or else those for as much of its start as possible.

        A greeting or an unanswered message alone never matches, since many chats begin with the same one.
        """
        found: dict[tuple[int, int], Match] = {}
        for index, candidates in self._lookups(user, history):
            is_exhaustive = len(candidates) < MAX_CANDIDATES
            for candidate in cooperatively(it for it in candidates if is_eligible(it.session)):
                if match := self._match(history, index, candidate):
                    found[match.session.key, match.number] = replace(match, has_unseen_rivals=not is_exhaustive)
            # If this turn is so common that not all its candidates were seen, an earlier one may find a better match.
            is_best = any(it.is_whole and len(it.turns) == len(history) for it in found.values())
            if is_best or (found and candidates and is_exhaustive):
                break
        usable = [it for it in found.values() if it.is_whole or len(it.turns) == len(history)]
        best = max(((len(it.turns), it.is_whole) for it in usable), default=None)
        return [it for it in usable if (len(it.turns), it.is_whole) == best]

    def align(self, session: Session, history: Sequence[PastTurn]) -> tuple[int, int | None]:
        """How many of the history's turns the session has, and the first stored turn that the history stops short of.

        A client stops short when it edits or regenerates. Raises InvalidRequest if the two contradict each other.
        """
        has_answers = any(turn.is_answered for turn in history)
        newest = (it for it in islice(self._newest_turns(session), MAX_TURNS_BACK) if not _is_unasked(it))
        stored = list(islice(newest, 2 * COMPARED_TURNS))
        # Several new messages may well repeat earlier ones, so they are taken only for turns that have no reply either.
        if has_answers or (stored and not stored[0].turn.reply):
            for end in range(len(history), 0, -1):
                if _ends_alike(history[max(0, end - COMPARED_TURNS) : end], stored):
                    return end, None
        if not has_answers:
            return 0, None
        stored += newest
        for behind in cooperatively(range(1, len(stored))):
            if _ends_alike(history[-COMPARED_TURNS:], stored[behind : behind + 2 * COMPARED_TURNS]):
                later = (it.turn.number for it in stored[behind - 1 :: -1] if not _may_be_left_out(it))
                return len(history), next(later, None)
        known = {(it.turn.message.strip(), it.turn.reply.strip()) for it in stored}
        if any((it.message.strip(), it.reply.strip()) in known for it in history if it.reply):
            raise InvalidRequest("The history repeats some of this session's turns and departs from others.")
        return 0, None

    def unfinished(self, user: str, session: Session | None, sent: PastTurn) -> list[MatchCandidate]:
        """The user's latest turns that have this message and are running or have failed.

        They are in this session, or with none, they are the first of theirs.
        """
        latest = self._stores.match_candidates.latest(user)
        in_place = (it for it in latest if (it.session.key == session.key if session else it.turn.number == 1))
        return [it for it in in_place if it.turn.status in ("running", "failed") and is_same_message(sent, it.turn)]

    def _newest_turns(self, session: Session) -> Iterator[StoredTurn]:
        if session.has_open_turn and (turn := self._stores.turns.open(session)) and turn.status == "waiting":
            yield StoredTurn(HistoryTurn.of(turn), None, turn.created_at, is_completed=False)
        yield from self._stores.history.iter_turns(session, 1, session.turn_count, backwards=True)

    def without_staff_messages(self, user: str, history: Sequence[PastTurn]) -> Sequence[PastTurn]:
        """A client that shows a message from staff sends it back as the assistant's. The record has it already.

        The same goes for the service's own turns, and for a notice that stood in for a reply.
        """
        history = self._without_notices(history)
        if not (written := set(map(without_spaces, self._stores.match_candidates.staff_messages(user)))):
            return history

        def is_staffs(part: Part) -> bool:
            return isinstance(part, TextPart) and without_spaces(part.text) in written

        # A model may happen to have said the same.
        suspects = [turn for turn in cooperatively(history) if any(map(is_staffs, turn.content))]
        mixed, kept = self._stores.match_candidates.not_on_record(user, None, suspects), []
        for turn in cooperatively(history):
            if turn.message in mixed or not turn.message:
                content = tuple(part for part in turn.content if not is_staffs(part))
                turn = replace(turn, content=content, reply=reply_of(content))
            kept += [turn] if turn.message or turn.content else []
        return kept

    def _without_notices(self, history: Sequence[PastTurn]) -> Sequence[PastTurn]:
        def is_notice(part: Part) -> bool:
            is_short = isinstance(part, TextPart) and len(part.text) <= self._max_notice_chars
            return is_short and without_spaces(cast(TextPart, part).text) in self._notices

        def without(turn: PastTurn) -> PastTurn:
            content = tuple(part for part in turn.content if not is_notice(part))
            return replace(turn, content=content, reply=reply_of(content), had_notice=True)

        noticed = [any(map(is_notice, turn.content)) for turn in cooperatively(history)]
        if not any(noticed):
            return history
        kept = (without(turn) if has else turn for turn, has in zip(history, noticed, strict=True))
        return [turn for turn in kept if turn.message or turn.content]

    def _lookups(self, user: str, history: Sequence[PastTurn]) -> Iterator[tuple[int, list[MatchCandidate]]]:
        exchanges = (index for index in reversed(range(len(history))) if _is_exchange(history[index]))
        for nth, index in enumerate(islice(exchanges, MAX_LOOKUPS)):
            # A first reply may have been cut short, and the last message may have been sent with context around it.
            found = self._stores.match_candidates.find(
                user, history[:index], history[index], or_latest=not (nth and index)
            )
            yield from ((index, it) for it in found)

    def _match(self, history: Sequence[PastTurn], index: int, candidate: MatchCandidate) -> Match | None:
        """Check the turns before and after a candidate of `history[index]`."""
        session, turn = candidate
        if not (
            (turn.used_tools or took_effect(turn)) and is_same_turn(history[index], anchor := HistoryTurn.of(turn))
        ):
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
    if not (is_reply_alone or is_same_message(sent, stored) or _was_wrapped(sent, stored)):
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


def _was_wrapped(sent: PastTurn, stored: HistoryTurn) -> bool:
    """Some UIs send their newest message inside retrieved context, and resend it bare."""
    if not (sent.reply.strip() and without_spaces(sent.reply) == without_spaces(stored.reply)):
        return False
    # A message that the user has merely shortened must not pass, or the model would get what they took out.
    bare = re.escape(sent.message.strip())
    wrapper, found = re.subn(rf"(?:^|(?<=>)|(?<=: )){bare}(?=$|<)", "", stored.message, count=1, flags=re.MULTILINE)
    is_context = re.search(r"</\w+>", wrapper) or len(wrapper) >= MIN_UNTAGGED_WRAPPER_CHARS
    return bool(found and is_context) and is_same_message(replace(sent, message=stored.message), stored)


def _ends_alike(sent: Sequence[PastTurn], newest_first: Sequence[StoredTurn]) -> bool:
    """Whether the two end with the same turns. Either may be shorter, since clients trim their history."""
    run = list(_equal_run(sent[::-1], iter(newest_first)))
    rest = [it for it in newest_first if run and it.turn.number < run[-1].number]
    return bool(run) and (len(run) == len(sent) or all(map(_may_be_left_out, rest)))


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
    if _is_unasked(stored):
        return True
    return not stored.turn.reply if not calls_of(stored.turn.content) else not stored.is_completed


def _is_unasked(stored: StoredTurn) -> bool:
    return bool(author_of(stored.turn.content)) or is_by_service(stored.turn.content)


def _is_exchange(turn: PastTurn) -> bool:
    return (turn.is_answered or turn.had_notice) and bool(turn.message or files_of(turn.content))


def _has_whole_steps(sent: PastTurn, stored: HistoryTurn) -> bool:
    """Whether the reply that was sent is the stored one, or that of its first steps."""
    is_unfinished = sent.awaits_model and f"{stored.reply}\n\n".startswith(sent.reply and f"{sent.reply}\n\n")
    return is_unfinished or without_spaces(sent.reply) == without_spaces(stored.reply)
