"""Adds messages to a session and erases them from it one at a time, as OpenAI's conversations do."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import InvalidRequest, SessionBusy
from chatsvc.domain.parts import Content, FilePart, with_calls_closed
from chatsvc.domain.sent_messages import SentFile, SentMessage
from chatsvc.domain.sessions import Session, SessionDraft
from chatsvc.domain.transcripts import group_into_turns
from chatsvc.domain.turns import PastTurn, Turn
from chatsvc.limiter import CostlyRequestLimiter
from chatsvc.profiles import Profile, Profiles
from chatsvc.sessions.recognition import Recogniser
from chatsvc.sessions.screening import MessageScreen
from chatsvc.sessions.supplied_turns import MAX_UNANSWERED_TURNS, SuppliedTurns, require_may_supply
from chatsvc.storage.rewriting import Rewrite
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.stores import Stores
from chatsvc.storage.transcripts import CountedTurn

MAX_ATTEMPTS = 8


@dataclass(frozen=True)
class Addition:
    """The turns that new messages have extended or made. `before` is the extended one as it was, if there is one."""

    before: Turn | None
    turns: Sequence[Turn]


@dataclass(frozen=True)
class TranscriptEditor:
    """Every method acts for a caller, and raises NotFound for a session that is not theirs."""

    stores: Stores
    profiles: Profiles
    supplied: SuppliedTurns
    screen: MessageScreen
    recogniser: Recogniser
    limiter: CostlyRequestLimiter
    keep_deleted: bool

    def add(
        self, caller: Caller, session_id: str, messages: Sequence[SentMessage], attach: Callable[[SentFile], FilePart]
    ) -> Addition:
        """Append messages. A reply or a tool's output joins the last turn, so both sides may come separately."""
        with self.limiter.slot(caller.user):
            for _ in range(MAX_ATTEMPTS):
                with suppress(Conflict):
                    return self._add(caller, self.stores.sessions.get_owned(caller.user, session_id), messages, attach)
        raise SessionBusy.with_turn(session_id, None)

    def erase(self, caller: Caller, session_id: str, number: int, without: Callable[[Turn], Turn]) -> Session:
        """Erase part of a turn for good. `without` gives what is left of it. Raises SessionBusy."""
        session = self.stores.sessions.get_owned(caller.user, session_id)
        without(self.stores.turns.get(session, number))  # a request for something that is not there changes nothing
        with self.limiter.slot(caller.user):
            self.stores.end_waiting_turn(session)
            for _ in range(MAX_ATTEMPTS):
                rest = without(turn := self.stores.turns.get(session, number))
                rest = replace(rest.with_content(_in_order(rest)), withdraw_if_unanswered=not rest.subject)
                if self.keep_deleted and not turn.is_under_way:
                    self._keep_for_admins(session, turn)
                with suppress(Conflict):
                    self.stores.erasure.erase_from_turn(session, turn, rest)
                    self.stores.hot_copies.delete(session.id)
                    return session
        raise SessionBusy.with_turn(session_id, None)

    def has_only(self, session: Session, number: int) -> bool:
        """Whether a session was made for the request of this turn, and has nothing but that request's input besides."""
        is_last = session.origin == "messages" and number == session.turn_count
        return is_last and not self.stores.turns.has_own_before(session, number)

    def _add(
        self, caller: Caller, session: Session, messages: Sequence[SentMessage], attach: Callable[[SentFile], FilePart]
    ) -> Addition:
        profile = self.profiles.choose(caller, session.profile)
        latest = self.stores.turns.latest(session, 2)
        last = latest[0] if latest and _can_join(latest[0], session, messages[0]) else None
        try:
            transcript = group_into_turns(messages, attach, _as_past(last) if last else None)
        except ValueError as error:
            raise InvalidRequest(f"items: {error}.") from None
        if transcript.results:
            raise InvalidRequest(f"items: no call with the ID {transcript.results[0].id[:64]!r} awaits an output.")
        transcript.turns[bool(last) :] = self.screen.turns(caller, profile, session, transcript.turns[bool(last) :])
        if not self._is_on_record(caller, profile, latest[bool(last) :][:1], transcript.turns):
            require_may_supply(caller, profile, transcript.turns)
        counted, rewrite = self.supplied.count(caller.user, profile, transcript.turns), None
        self.stores.end_waiting_turn(session)
        if last:
            last = self.stores.turns.get(session, last.number) if last.status == "waiting" else last
            rewrite = Rewrite.of(last, last.with_content(counted.pop(0).turn.content))
        grown = self.stores.transcripts.append(session, counted, if_unchanged=True, last_turn=rewrite)
        added = self.stores.turns.latest(grown, len(counted) + bool(last), through=grown.turn_count)
        return Addition(last, added[::-1])

    def _is_on_record(
        self, caller: Caller, profile: Profile, before: Sequence[Turn], turns: Sequence[PastTurn]
    ) -> bool:
        """Whether another session has these turns, after the same one. Agents copy their answers in like this."""
        if profile.allows(caller, "history") or len(turns) > MAX_UNANSWERED_TURNS:
            return False
        history = [*map(_as_past, before), *turns]
        matches = self.recogniser.find(caller.user, history, lambda session: session.profile == profile.name)
        return any(len(match.turns) == len(history) and match.is_exact for match in matches)

    def _keep_for_admins(self, session: Session, turn: Turn) -> None:
        draft = SessionDraft(session.user, session.profile, metadata={"deleted_from": session.id, "turn": turn.number})
        self.stores.sessions.soft_delete(self.stores.transcripts.create(draft, [CountedTurn(_as_past(turn))]))


def _can_join(last: Turn, session: Session, first: SentMessage) -> bool:
    """A reply that a model wrote here is never added to, and neither is a turn that a later prompt has held."""
    is_wanted = first.role == "tool" or (first.role == "assistant" and last.imported)
    return is_wanted and not last.author and last.number == session.turn_count and not last.is_under_way


def _as_past(turn: Turn) -> PastTurn:
    return PastTurn(turn.message, turn.reply, turn.created_at, turn.opening, turn.content)


def _in_order(turn: Turn) -> Content:
    """A call whose result has been erased is closed as unanswered, within its own step."""
    return tuple(sorted(with_calls_closed(turn.content), key=lambda part: part.step))
