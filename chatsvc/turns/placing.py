"""Decides what a request means for the record: where its turn goes, or which stored turn it takes further.

Most requests name their session and bring one message, and pass through unchanged. The others come from clients that
send tool results as messages, or their whole history.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import InvalidRequest, SessionBusy, StaleRequest
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.parts import (
    Content,
    ToolCall,
    before_step,
    calls_of,
    files_of,
    next_step,
    outputs_of,
    sent_sources,
    sources_of,
    with_calls_closed,
    with_result,
)
from chatsvc.domain.requests import AfterTurn, Continuation, NewSession, TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.tools import Answers, CallerResult
from chatsvc.domain.turns import PastTurn, Turn
from chatsvc.profiles import Profile, Profiles
from chatsvc.prompts.inputs import HistoryTurn
from chatsvc.sessions.recognition import Match, Recogniser, is_same_message, is_same_turn
from chatsvc.storage.stores import Stores

# A history that lacks its session's first turns identifies that session only if it has at least this many.
MIN_TURNS_OF_TRIMMED_HISTORY = 2


@dataclass(frozen=True)
class Placement:
    """Where a new turn goes. The request's `history` is what has to be stored before it."""

    session: Session | None
    request: TurnRequest
    # If this is set, the turn follows exactly that one: in a fork if it `must_fork`, or if the session grows meanwhile.
    after: int | None = None
    must_fork: bool = False
    recorded: Sequence[PastTurn] = ()  # a new session begins with these copies of the user's own turns


@dataclass(frozen=True)
class Resumption:
    """The request brings results for a stored turn. With no `answers`, the turn has them already."""

    session: Session
    turn: Turn
    answers: Answers | None


@dataclass(frozen=True)
class _Candidate:
    match: Match
    later: Sequence[Turn]  # the newest of the turns that follow the match
    repeats_message: bool  # all of them have the request's own message
    was_supplied: bool  # the match's last reply was not written in this session, so many chats may begin with it

    @property
    def can_go_on(self) -> bool:
        """Whether the turn can go into this session with no other chat's turn before it, and none lost."""
        is_free = not self.later or (self.repeats_message and not (self.was_supplied or self.later[0].is_under_way))
        return is_free and self.match.is_current and self.match.session.origin != "conversation"

    @property
    def rank(self) -> tuple[bool, ...]:
        """Twin chats each have a session, so one that has not moved on is taken before any turn is replaced."""
        return self.match.is_exact, self.match.session.origin == "messages", self.can_go_on, not self.later


class TurnPlacer:
    """It only reads."""

    def __init__(self, stores: Stores, profiles: Profiles, recogniser: Recogniser) -> None:
        self._stores = stores
        self._profiles = profiles
        self._recogniser = recogniser

    def without_staff_messages(self, caller: Caller, request: TurnRequest) -> TurnRequest:
        """The request with only the user's and the model's share of its history."""
        history = request.history and self._recogniser.without_staff_messages(caller.user, request.history)
        if history is request.history:
            return request
        return replace(request, history=history, fingerprint_as_sent=request.fingerprint)

    def place(self, caller: Caller, session: Session | None, request: TurnRequest) -> Placement | Resumption:
        """Place a request for the session that it names, if any. Raises InvalidRequest, Forbidden or SessionBusy."""
        if request.continues:
            return self._continuing(request, *self._cut_off_turn(caller, session, request, request.continues))
        if isinstance(target := request.target, NewSession):
            if request.results:
                raise _no_such_call(request.results[0])
            if not (request.history or request.steps):
                return Placement(None, request)
            return self._by_history(caller, self._profiles.choose(caller, target.profile), request)
        assert session
        if not (isinstance(target, AfterTurn) or request.goes_on or request.results or request.history):
            return Placement(session, self._with_finished_steps(session, request))
        if isinstance(target, AfterTurn):
            last: Turn | None = self._stores.turns.get(session, target.number)
        else:
            last = next(iter(self._stores.turns.latest(session, 1)), None)
        return self._after(caller, session, last, request)

    def _cut_off_turn(
        self, caller: Caller, session: Session | None, request: TurnRequest, wanted: Continuation
    ) -> tuple[Session, Turn]:
        """The turn whose reply is to be continued. Raises InvalidRequest if it has none that was cut off."""
        if session and wanted.number:
            if not (turn := self._stores.turns.get(session, wanted.number)).is_cut_off:
                raise InvalidRequest(f"Turn {turn.number} has no reply that was cut off at its length limit.")
            return session, turn
        assert wanted.sent
        sent = replace(wanted.sent, message=request.message)  # as any hook has left it
        if session:
            found = [
                (session, it) for it in self._stores.turns.latest(session, 1) if is_same_turn(sent, HistoryTurn.of(it))
            ]
        else:
            matches = self._recogniser.find(
                caller.user, [*request.history, sent], lambda it: it.profile == request.profile
            )
            matches.sort(key=lambda it: (it.is_exact, it.is_current, it.number == it.session.turn_count), reverse=True)
            whole = (it for it in matches if len(it.turns) > len(request.history))
            found = [(it.session, self._stores.turns.get(it.session, it.number)) for it in whole]
        if cut_off := next((it for it in found if it[1].is_cut_off), None):
            return cut_off
        raise InvalidRequest(
            "messages: the last message should be the user's, a tool's output, or a reply that was cut off."
        )

    def _continuing(self, request: TurnRequest, session: Session, turn: Turn) -> Placement:
        """The longer reply is a new version of the turn, so the short one stays if the model fails."""
        [last] = self._stores.turns.list_for_session(session, PageRequest(1, descending=True)).items
        content = before_step(turn.content, next_step(turn.content))
        given = request.hook_sources or [it for it in sources_of(content) if it.role == "tool" and not it.step]
        request = _derived(request, begun=turn.last_text, hook_sources=given, message_id=turn.message_id)
        placement = self._again(session, turn, request, content)
        if not placement.must_fork:
            return replace(placement, request=replace(placement.request, last_turn=last.number))
        if isinstance(request.target, NewSession):
            return placement
        raise StaleRequest(
            f"Turn {turn.number} is no longer the last, so it cannot be continued.", session_id=session.id
        )

    def _with_finished_steps(self, session: Session, request: TurnRequest) -> TurnRequest:
        """Regenerating a turn that failed after a call is how most frontends retry, so the call is not made again."""
        if not (request.replaces and request.replaces <= session.turn_count):
            return request
        turn = self._stores.turns.get(session, request.replaces)
        if not (turn.can_carry_on and is_same_message(request.new_turn, turn)):
            return request
        return _derived(request, steps=_closed_steps(before_step(turn.content, next_step(turn.content))))

    def _after(
        self, caller: Caller, session: Session, last: Turn | None, request: TurnRequest
    ) -> Placement | Resumption:
        """Place a request that is for a named session, and comes after its turn `last`."""
        known = {call.id for call in calls_of(last.content) if call.by_caller} if last else set()
        if unknown := [result for result in request.results if result.id not in known]:
            raise _no_such_call(unknown[0])
        if last and request.goes_on:
            sent = request.new_turn
            is_this_turn = known.issuperset(outputs_of(sent.content)) and (
                not request.has_message or is_same_message(sent, last)
            )
            if is_this_turn and not (request.results and request.history):
                return self._take_further(session, last, request, [*request.results, *_results(sent)])
        if request.steps:
            self._profiles.choose(caller, request.profile or session.profile).require_allowed(caller, "history")
        if last and last.status == "waiting" and request.history and is_same_message(request.history[-1], last):
            request = _derived(request, results=[*request.results, *_results(request.history[-1])])
        if not (last and isinstance(request.target, AfterTurn)):
            return Placement(session, request)
        if last.is_under_way:
            raise SessionBusy.with_turn(session.id, last.number)
        has_moved_on = last.number < session.turn_count and self._stores.turns.has_moved_on(session, last.number)
        return Placement(session, request, last.number, has_moved_on or bool(last.superseded_by))

    def _by_history(self, caller: Caller, profile: Profile, request: TurnRequest) -> Placement | Resumption:
        """Place a request that names no session, by what its history has in common with the user's sessions."""
        history = [*request.history, request.new_turn] if request.steps else request.history
        # Carrying one profile's replies into another is the same as supplying them.
        may_supply = profile.allows(caller, "history")
        matches = self._recogniser.find(caller.user, history, lambda it: may_supply or it.profile == profile.name)
        if request.steps:
            for match in (it for it in matches if len(it.turns) == len(history)):
                turn = self._stores.turns.get(match.session, match.number)
                if match.is_whole or not any(call.id in outputs_of(turn.content) for call in _last_calls(request)):
                    return self._take_further(match.session, turn, request, _results(history[-1]))
            profile.require_allowed(caller, "history")
            matches = [match for match in matches if len(match.turns) < len(history)]
        return self._after_best(matches, request, history) if matches else Placement(None, request)

    def _after_best(
        self, matches: Sequence[Match], request: TurnRequest, history: Sequence[PastTurn]
    ) -> Placement | Resumption:
        """Place the turn after the best match: in its session if that is safe, or else in a fork or a new one."""
        candidates = sorted((self._candidate(it, request) for it in matches), key=lambda it: it.rank, reverse=True)
        best, match = candidates[0], candidates[0].match
        rest = _derived(request, history=request.history[len(match.turns) :])
        if not (match.is_whole or _is_certain(candidates)):
            copies = [PastTurn(it.message, it.reply, None, it.opening, it.content) for it in match.turns]
            return Placement(None, rest, recorded=copies)
        if not best.can_go_on or (best.later and rest.history):
            return Placement(match.session, rest, match.number, must_fork=True)
        # A turn that was cut short after the service ran a tool stays, so that the model does not run that again.
        replaced = best.later[0].number if best.later and not _was_cut_short(best.later[0]) else None
        results = _results(history[len(match.turns) - 1])
        return Placement(match.session, replace(rest, replaces=replaced, results=results), match.number)

    def _candidate(self, match: Match, request: TurnRequest) -> _Candidate:
        session = match.session
        later = (
            self._stores.turns.latest_by_model(session, 3, match.number) if match.number < session.turn_count else []
        )
        is_one_attempt = len(later) < 3 and all(map(_was_cut_short, later[1:]))
        repeats_message = is_one_attempt and all(is_same_message(request.new_turn, it) for it in later)
        is_answered = bool(later) and not _was_cut_short(later[0])
        was_supplied = is_answered and self._stores.turns.get(session, match.number).imported
        return _Candidate(match, later, repeats_message, was_supplied)

    def _take_further(
        self, session: Session, turn: Turn, request: TurnRequest, results: Sequence[CallerResult]
    ) -> Placement | Resumption:
        """Go on from a turn's calls with these results; or with none, from wherever the turn has ended."""
        given = {result.id: result for result in results}
        step = max((call.step for call in calls_of(turn.content) if call.id in given), default=None)
        if step is None:
            if turn.is_under_way:
                raise SessionBusy.with_turn(session.id, turn.number)
            if results or not PastTurn(turn.message, turn.reply, content=turn.content).awaits_model:
                raise InvalidRequest("There is nothing to answer: end with a user's message or a tool's output.")
            return self._again(session, turn, request, turn.content)
        due, outputs = (
            [it for it in calls_of(turn.content) if it.step == step and it.by_caller],
            outputs_of(turn.content),
        )
        if missing := [call for call in due if call.id not in given and call.id not in outputs]:
            raise InvalidRequest(f"There is no output for the call '{missing[0].id}'.")
        is_last = turn.number == session.turn_count or turn.status == "waiting"
        is_as_before = all(outputs.get(call.id) == given[call.id].output for call in due if call.id in given)
        awaited = [given[call.id] for call in due if call.is_awaiting]
        if request.profile in (None, turn.profile):
            if is_last and not turn.cancel_requested and (awaited or (is_as_before and turn.can_carry_on)):
                # Requests that bring the same results are repeats of each other, with or without a key.
                return Resumption(session, turn, Answers(awaited, (), request.idempotency_key or "results"))
            has_run_tools = any(call.step > step and not call.by_caller for call in calls_of(turn.content))
            answered_at = turn.finished_at or session.last_active_at
            is_retry = request.attempt and request.attempt.looks_like_retry(answered_at, answered_at)
            if is_as_before and (turn.is_under_way or has_run_tools or is_retry):
                return Resumption(session, turn, None)
        content = before_step(turn.content, step + 1)
        for call in (it for it in due if it.id in given):
            others = tuple(part for part in content if not (part.type == "tool_result" and part.id == call.id))
            content = with_result(others, call, "done", given[call.id].output)
        return self._again(session, turn, request, content)

    def _again(self, session: Session, turn: Turn, request: TurnRequest, content: Content) -> Placement:
        """A new version of a turn, which starts from some of its parts. Later turns keep their session."""
        again = _derived(
            request,
            message=turn.message,
            attachments=[file.file_id for file in files_of(content)],
            sources=sent_sources(content),
            steps=_closed_steps(content),
            history=(),
            results=(),
        )
        if not (turn.superseded_by or turn.is_under_way or self._stores.turns.latest(session, 1, after=turn.number)):
            return Placement(session, replace(again, replaces=turn.number))
        parent = [0, *self._stores.branches.tree(session).path_to(turn.number)][-2]
        return Placement(session, again, parent, must_fork=True)


def _is_certain(candidates: Sequence[_Candidate]) -> bool:
    """Whether a history that lacks its first turns can be of only one chat."""
    match = candidates[0].match
    is_alone = all(it.match.session.key == match.session.key for it in candidates) and not match.has_unseen_rivals
    is_long_enough = len(match.turns) >= MIN_TURNS_OF_TRIMMED_HISTORY
    return is_alone and is_long_enough and match.session.origin == "messages" and candidates[0].can_go_on


def _was_cut_short(turn: Turn) -> bool:
    return turn.status != "completed" and any(not call.by_caller for call in calls_of(turn.content))


def _closed_steps(content: Content) -> Content:
    return tuple(part for part in with_calls_closed(content) if part.step and calls_of(content))


def _derived(request: TurnRequest, **changes: Any) -> TurnRequest:
    return replace(request, original=request.original or request, **changes)


def _last_calls(request: TurnRequest) -> list[ToolCall]:
    return [call for call in calls_of(request.steps) if call.step == request.steps[-1].step]


def _results(turn: PastTurn) -> list[CallerResult]:
    return [CallerResult(call_id, output) for call_id, output in outputs_of(turn.content).items()]


def _no_such_call(result: CallerResult) -> InvalidRequest:
    return InvalidRequest(f"No call with the ID {result.id[:64]!r} awaits an output.")
