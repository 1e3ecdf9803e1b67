"""Adds messages to a session one at a time, as OpenAI's conversations do."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import InvalidRequest, SessionBusy
from chatsvc.domain.parts import FilePart
from chatsvc.domain.retries import Attempt
from chatsvc.domain.sent_messages import SentFile, SentMessage
from chatsvc.domain.sessions import Session
from chatsvc.domain.transcripts import group_into_turns
from chatsvc.domain.turns import PastTurn, Turn
from chatsvc.limiter import CostlyRequestLimiter
from chatsvc.profiles import Profile, Profiles
from chatsvc.sessions.matching import HistoryMatcher
from chatsvc.sessions.retries import RetryDetector
from chatsvc.sessions.screening import MessageScreen
from chatsvc.sessions.supplied_turns import MAX_UNANSWERED_TURNS, SuppliedTurns, require_may_supply
from chatsvc.storage.rewriting import Rewrite
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.stores import Stores

MAX_ATTEMPTS = 8


@dataclass(frozen=True)
class Addition:
    """The turns that new messages have extended or made. `before` is the extended one as it was, if there is one."""

    before: Turn | None
    turns: Sequence[Turn]
    is_retry: bool = False  # the messages were there already, as the last ones of `turns`


@dataclass(frozen=True)
class TranscriptEditor:
    """Every method acts for a caller, and raises NotFound for a session that is not theirs."""

    stores: Stores
    profiles: Profiles
    supplied: SuppliedTurns
    screen: MessageScreen
    matcher: HistoryMatcher
    retries: RetryDetector
    limiter: CostlyRequestLimiter

    def add(
        self,
        caller: Caller,
        session_id: str,
        messages: Sequence[SentMessage],
        attach: Callable[[SentFile], FilePart],
        attempt: Attempt,
    ) -> Addition:
        """Append messages. A reply or a tool's output joins the last turn, so both sides may come separately."""
        for _ in range(MAX_ATTEMPTS):
            if first := self.retries.find_first_attempt(caller.user, attempt):
                turns = self.stores.turns.latest(first[0], len(messages), through=first[1].number)
                return Addition(None, turns[::-1], is_retry=True)
            with suppress(Conflict):
                session = self.stores.sessions.get_owned(caller.user, session_id)
                return self._add(caller, session, messages, attach, attempt)
        raise SessionBusy.with_turn(session_id, None)

    def _add(
        self,
        caller: Caller,
        session: Session,
        messages: Sequence[SentMessage],
        attach: Callable[[SentFile], FilePart],
        attempt: Attempt,
    ) -> Addition:
        profile = self.profiles.choose(caller, session.profile)
        latest = self.stores.turns.latest(session, 2)
        last = latest[0] if latest and _can_join(latest[0], session, messages[0]) else None
        try:
            transcript = group_into_turns(messages, attach, last.as_past if last else None)
        except ValueError as error:
            raise InvalidRequest(f"items: {error}.") from None
        if transcript.results:
            raise InvalidRequest(f"items: no call with the ID {transcript.results[0].id[:64]!r} awaits an output.")
        transcript.turns[bool(last) :] = self.screen.turns(caller, profile, session, transcript.turns[bool(last) :])
        if last:
            transcript.turns[0] = self.screen.joined(caller, profile, session, transcript.turns[0], last.content)
        with self.limiter.slot(caller.user):  # only now, since a hook may take long and costs us nothing
            if not self._is_on_record(caller, profile, latest[bool(last) :][:1], transcript.turns):
                require_may_supply(caller, profile, transcript.turns)
            counted, rewrite = self.supplied.count(caller.user, profile, transcript.turns), None
            self.stores.turn_writes.make_idle(session)
            if last:
                last = self.stores.turns.get(session, last.number) if last.status == "waiting" else last
                rewrite = Rewrite.of(last, last.with_content(counted.pop(0).turn.content))
            grown = self.stores.transcripts.append(
                session, counted, if_unchanged=True, last_turn=rewrite, attempt=attempt
            )
        added = self.stores.turns.latest(grown, len(counted) + bool(last), through=grown.turn_count)
        return Addition(last, added[::-1])

    def _is_on_record(
        self, caller: Caller, profile: Profile, before: Sequence[Turn], turns: Sequence[PastTurn]
    ) -> bool:
        """Whether another session has these turns, after the same one. Agents copy their answers in like this."""
        if profile.allows(caller, "history") or len(turns) > MAX_UNANSWERED_TURNS:
            return False
        history = [*(it.as_past for it in before), *turns]
        matches = self.matcher.find(caller.user, history, lambda session: session.profile == profile.name)
        return any(len(match.turns) == len(history) and match.is_exact for match in matches)


def _can_join(last: Turn, session: Session, first: SentMessage) -> bool:
    """A reply that a model wrote here is never added to, and neither is a turn that a later prompt has held."""
    is_wanted = first.role == "tool" or (first.role == "assistant" and last.imported)
    return (
        is_wanted
        and not (last.author or last.by_service)
        and last.number == session.turn_count
        and not last.is_under_way
    )
