"""Plans where a request's messages belong.

Most requests name their session and bring one message. The others come from clients that send tool results as
messages, or their whole history.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from chatsvc.domain.approvals import STAFF, for_copy
from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import HandedOver, InvalidRequest, SessionBusy, StaleRequest
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.parts import (
    Content,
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
from chatsvc.domain.text import without_spaces
from chatsvc.domain.tools import Answers, CallerResult
from chatsvc.domain.turns import PastTurn, Turn
from chatsvc.profiles import Profile, Profiles
from chatsvc.prompts.inputs import HistoryTurn
from chatsvc.sessions.matching import HistoryMatcher, Match, is_same_message, is_same_turn
from chatsvc.storage.turns.branches import BranchStore
from chatsvc.storage.turns.reads import TurnStore
from chatsvc.tools.calls import with_answers
from chatsvc.turns.answer_planner import AnswerPlanner
from chatsvc.turns.plan import Append, Create, Fork, Plan, Repeat, Resume, Stop, Wait
from chatsvc.turns.stream import TurnStreams

# A history that lacks its session's first turns identifies that session only if it has at least this many.
MIN_TURNS_OF_TRIMMED_HISTORY = 2


@dataclass(frozen=True)
class _Candidate:
    match: Match
    later: Sequence[Turn]  # the newest of the turns that follow the match
    repeats_message: bool  # all of them have the request's own message
    was_supplied: bool  # the match's last reply was not written in this session, so many chats may begin with it

    @property
    def can_append(self) -> bool:
        """Whether the turn can go into this session with no other chat's turn before it, and none lost."""
        is_free = not self.later or (self.repeats_message and not (self.was_supplied or self.later[0].is_under_way))
        return is_free and self.match.is_current and self.match.session.origin != "conversation"

    @property
    def rank(self) -> tuple[bool, ...]:
        """If several sessions match, prefer one with no later turns, so that nothing is overwritten."""
        return self.match.is_exact, self.match.session.origin == "messages", self.can_append, not self.later


@dataclass(frozen=True)
class MessagePlanner:
    """Makes plans, or raises the error that refuses the request."""

    turns: TurnStore
    branches: BranchStore
    profiles: Profiles
    matcher: HistoryMatcher
    streams: TurnStreams
    answer_planner: AnswerPlanner

    def for_request(self, caller: Caller, session: Session | None, request: TurnRequest) -> Plan:
        """The plan for a request, in the session that it names, if any."""
        plan: Plan
        if request.continues:
            plan = self._continuing(request, *self._cut_off_turn(caller, session, request, request.continues))
        elif session:
            plan = self._in_named_session(caller, session, request)
        elif request.results:
            raise _no_such_call(request.results[0])
        elif request.history or request.steps:
            assert isinstance(request.target, NewSession)
            plan = self._by_history(caller, self.profiles.choose(caller, request.target.profile), request)
        else:
            return Create(request)
        if isinstance(plan, Append | Fork | Create) and plan.request.history:
            plan = self._with_unfinished_reply(caller.user, plan)
        if isinstance(plan, Append) and plan.request.replaces:
            self.branches.require_may_replace(plan.session, plan.request.replaces)
            plan = replace(plan, is_pinned=True)  # a request may be settled meanwhile
        return self._around_other_turns(plan) if isinstance(plan, Append) else plan

    def _around_other_turns(self, plan: Append) -> Plan:
        """Decide what becomes of the session's turns that have not ended."""
        session, request = plan.session, plan.request
        if session.handler == "human":
            if request.replaces or request.steps:
                raise HandedOver.no_edits(session.id)
            return plan
        if not (session.has_open_turn or session.queued_turns):
            return plan
        current = self.turns.open(session)
        if current and current.status == "waiting":
            plan = replace(plan, closes=(current, _giving_way(current, request.results)))
        under_way = [it for it in (current, *self.turns.queued(session)) if it and it.is_under_way]
        if not under_way:
            return plan
        # An edit is never queued: by its time, it would take the turns that were ahead of it out of the conversation.
        if request.if_busy == "enqueue" and not (request.replaces or request.history):
            return replace(plan, is_queued=True)
        if all(it.by_service for it in under_way):  # the user did not start it, and may not know of it
            return Wait(session, under_way[-1])
        if request.if_busy == "interrupt":
            self._require_replaceable(session, request.replaces, under_way)
            return Stop(session, under_way, plan)
        raise SessionBusy.with_turn(session.id, under_way[0].number)

    def _require_replaceable(self, session: Session, number: int | None, under_way: Sequence[Turn]) -> None:
        """A turn that the running edit has replaced still counts, since stopping that edit is a way to edit again."""
        allowed = (None, *(it.number for it in under_way))
        if number and (number > session.turn_count or self.turns.get(session, number).superseded_by not in allowed):
            raise InvalidRequest.not_replaceable(number)

    def _in_named_session(self, caller: Caller, session: Session, request: TurnRequest) -> Plan:
        target = request.target
        if not (isinstance(target, AfterTurn) or request.continues_turn or request.results or request.history):
            return self._as_retry_if_failed(self._at_end(session, request))
        if isinstance(target, AfterTurn):
            last: Turn | None = self.turns.get(session, target.number)
        else:
            last = next(iter(self.turns.latest(session, 1)), None)
        known = {call.id for call in calls_of(last.content) if call.by_caller} if last else set()
        if unknown := [result for result in request.results if result.id not in known]:
            raise _no_such_call(unknown[0])
        if last and request.continues_turn:
            sent = request.new_turn
            is_this_turn = known.issuperset(outputs_of(sent.content)) and (
                not request.has_message or is_same_message(sent, last)
            )
            if is_this_turn and not (request.results and request.history):
                return self._after_results(session, last, request, [*request.results, *_results(sent)])
        if request.steps:
            self.profiles.choose(caller, request.profile or session.profile).require_allowed(caller, "history")
        if last and last.status == "waiting" and request.history and is_same_message(request.history[-1], last):
            request = _derived(request, results=[*request.results, *_results(request.history[-1])])
        if last and isinstance(target, AfterTurn):
            if last.is_under_way:
                raise SessionBusy.with_turn(session.id, last.number)
            has_moved_on = last.number < session.turn_count and self.turns.has_moved_on(session, last.number)
            if has_moved_on or last.superseded_by:
                return Fork(session, request, last.number)
            return Append(session, request, is_pinned=True)
        if not request.history:
            return Append(session, request)
        recorded, replaces = self.matcher.align(session, request.history)
        return Append(session, _derived(request, history=request.history[recorded:], replaces=replaces), is_pinned=True)

    def _at_end(self, session: Session, request: TurnRequest) -> Append:
        """Raises StaleRequest if the client has not seen the end of the conversation, which an edit would remove."""
        if request.last_turn and self._last_listed(session) != request.last_turn:
            message = f"The conversation has changed: turn {request.last_turn} is not its last. Read its turns again."
            raise StaleRequest(message, session_id=session.id)
        return Append(session, request, is_pinned=bool(request.last_turn))

    def _last_listed(self, session: Session) -> int | None:
        last = self.turns.list_for_session(session, PageRequest(1, descending=True)).items
        return last[0].number if last else None

    def _as_retry_if_failed(self, plan: Append) -> Plan:
        """Regenerating a turn that failed after a call is how most frontends retry, so the call is not made again.

        A new version would take a request to staff out of the conversation, so a turn that has one goes on itself.
        """
        session, request = plan.session, plan.request
        if not (request.replaces and request.replaces <= session.turn_count):
            return plan
        turn = self.turns.get(session, request.replaces)
        was_retried = turn.status == "waiting" and turn.attempt > 0
        if not ((turn.is_retryable or was_retried) and is_same_message(request.new_turn, turn)):
            return plan
        is_own_profile = self.profiles.is_same(request.profile or turn.profile, turn.profile)
        if turn.awaits_staff and is_own_profile and self.turns.may_claim(session, turn):
            return Repeat(session, turn) if was_retried else Resume(session, turn, Answers())
        if was_retried:
            return plan
        steps = _closed_steps(before_step(turn.content, next_step(turn.content)))
        return replace(plan, request=_derived(request, steps=steps))

    def _by_history(self, caller: Caller, profile: Profile, request: TurnRequest) -> Plan:
        """Plan a request that names no session, by what its history has in common with the user's sessions."""
        history = [*request.history, request.new_turn] if request.steps else request.history
        # Carrying one profile's replies into another is the same as supplying them.
        may_supply = profile.allows(caller, "history")
        matches = self.matcher.find(caller.user, history, lambda it: may_supply or it.profile == profile.name)
        if request.steps:
            last_calls = [call for call in calls_of(request.steps) if call.step == request.steps[-1].step]
            for match in (it for it in matches if len(it.turns) == len(history)):
                turn = self.turns.get(match.session, match.number)
                if match.is_whole or not any(call.id in outputs_of(turn.content) for call in last_calls):
                    return self._after_results(match.session, turn, request, _results(history[-1]))
            profile.require_allowed(caller, "history")
            matches = [match for match in matches if len(match.turns) < len(history)]
        return self._after_best(matches, request, history) if matches else Create(request)

    def _after_best(self, matches: Sequence[Match], request: TurnRequest, history: Sequence[PastTurn]) -> Plan:
        """Put the turn after the best match: in its session if that is safe, or else in a fork or a new one."""
        candidates = sorted((self._candidate(it, request) for it in matches), key=lambda it: it.rank, reverse=True)
        best, match = candidates[0], candidates[0].match
        rest = _derived(request, history=request.history[len(match.turns) :])
        if not (match.is_whole or _is_certain(candidates)):
            return Create(rest, [PastTurn(it.message, it.reply, None, it.opening, it.content) for it in match.turns])
        if not best.can_append or (best.later and rest.history):
            return Fork(match.session, rest, match.number)
        # A turn that was cut short after the service ran a tool stays, so that the model does not run that again.
        replaced = best.later[0].number if best.later and not _was_cut_short(best.later[0]) else None
        results = _results(history[len(match.turns) - 1])
        return Append(match.session, replace(rest, replaces=replaced, results=results), is_pinned=True)

    def _candidate(self, match: Match, request: TurnRequest) -> _Candidate:
        session = match.session
        later = self.turns.latest_by_model(session, 3, match.number) if match.number < session.turn_count else []
        is_one_attempt = len(later) < 3 and all(map(_was_cut_short, later[1:]))
        repeats_message = is_one_attempt and all(is_same_message(request.new_turn, it) for it in later)
        is_answered = bool(later) and not _was_cut_short(later[0])
        was_supplied = is_answered and self.turns.get(session, match.number).imported
        return _Candidate(match, later, repeats_message, was_supplied)

    def _with_unfinished_reply(self, user: str, plan: Append | Fork | Create) -> Plan:
        """Account for a resent reply that is in no conversation, because its turn is still running or has failed.

        A chat UI's stop button only closes the connection, and the UI keeps the text that it had by then.
        """
        request, (sent, *rest) = plan.request, plan.request.history
        if not sent.reply.strip() or calls_of(sent.content):
            return plan
        for session, turn in self.matcher.unfinished(user, None if isinstance(plan, Create) else plan.session, sent):
            is_own_profile = self.profiles.is_same(turn.profile, request.profile or session.profile)
            if is_own_profile and self.streams.of(session, turn).reply_begins_with(without_spaces(sent.reply)):
                # The model did write this text, so anyone may send it.
                plan = replace(plan, request=replace(request, history=[replace(sent, on_record=True), *rest]))
                return Stop(session, [turn], plan) if turn.status == "running" else plan  # its user has moved on
        return plan

    def _after_results(
        self, session: Session, turn: Turn, request: TurnRequest, results: Sequence[CallerResult]
    ) -> Plan:
        """Go on from a turn's calls with these results; or with none, from wherever the turn has ended."""
        given = {result.id: result for result in results}
        step = max((call.step for call in calls_of(turn.content) if call.id in given), default=None)
        if step is None:
            if turn.is_under_way:
                raise SessionBusy.with_turn(session.id, turn.number)
            if results or not turn.as_past.awaits_model:
                raise InvalidRequest("There is nothing to answer: end with a user's message or a tool's output.")
            return self._new_version(session, turn, request, turn.content)
        due = [it for it in calls_of(turn.content) if it.step == step and it.by_caller]
        outputs = outputs_of(turn.content)
        if missing := [call for call in due if call.id not in given and call.id not in outputs]:
            raise InvalidRequest(f"There is no output for the call '{missing[0].id}'.")
        is_last = turn.number == session.turn_count or turn.status == "waiting"
        is_as_before = all(outputs.get(call.id) == given[call.id].output for call in due if call.id in given)
        awaited = [given[call.id] for call in due if call.is_awaiting]
        if self.profiles.is_same(request.profile or turn.profile, turn.profile):
            if is_last and not turn.cancel_requested and (awaited or (is_as_before and turn.is_retryable)):
                # Requests that bring the same results are repeats of each other, with or without a key.
                answers = Answers(awaited, (), request.idempotency_key or "results")
                return self.answer_planner.for_answers(session, turn.number, answers, request)
            has_run_tools = any(call.step > step and not call.by_caller for call in calls_of(turn.content))
            answered_at = turn.finished_at or session.last_active_at
            is_retry = request.attempt and request.attempt.looks_like_retry(answered_at, answered_at)
            if is_as_before and (turn.is_under_way or has_run_tools or is_retry):
                return Repeat(session, turn)
        content = before_step(turn.content, step + 1)
        for call in (it for it in due if it.id in given):
            others = tuple(part for part in content if not (part.type == "tool_result" and part.id == call.id))
            content = with_result(others, call, "done", given[call.id].output)
        return self._new_version(session, turn, request, content)

    def _cut_off_turn(
        self, caller: Caller, session: Session | None, request: TurnRequest, wanted: Continuation
    ) -> tuple[Session, Turn]:
        """The turn whose reply is to be continued. Raises InvalidRequest if it has none that was cut off."""
        if session and wanted.number:
            if not (turn := self.turns.get(session, wanted.number)).is_cut_off:
                raise InvalidRequest(f"Turn {turn.number} has no reply that was cut off at its length limit.")
            return session, turn
        assert wanted.sent
        sent = replace(wanted.sent, message=request.message)  # as any hook has left it
        if session:
            found = [(session, it) for it in self.turns.latest(session, 1) if is_same_turn(sent, HistoryTurn.of(it))]
        else:
            matches = self.matcher.find(
                caller.user,
                [*request.history, sent],
                lambda it: self.profiles.is_same(it.profile, request.profile or ""),
            )
            matches.sort(key=lambda it: (it.is_exact, it.is_current, it.number == it.session.turn_count), reverse=True)
            whole = (it for it in matches if len(it.turns) > len(request.history))
            found = [(it.session, self.turns.get(it.session, it.number)) for it in whole]
        if cut_off := next((it for it in found if it[1].is_cut_off), None):
            return cut_off
        raise InvalidRequest(
            "messages: the last message should be the user's, a tool's output, or a reply that was cut off."
        )

    def _continuing(self, request: TurnRequest, session: Session, turn: Turn) -> Plan:
        """The longer reply is a new version of the turn, so the short one stays if the model fails."""
        content = before_step(turn.content, next_step(turn.content))
        given = request.hook_sources or [it for it in sources_of(content) if it.role == "tool" and not it.step]
        request = _derived(request, begun=turn.last_text, hook_sources=given, message_id=turn.message_id)
        if request.continues and request.continues.number:  # only a client that resends the reply resends these too
            request = replace(request, overrides=self.turns.options(session, turn.number).overrides)
        plan = self._new_version(session, turn, request, content)
        if isinstance(plan, Fork) and not isinstance(request.target, NewSession):
            message = f"Turn {turn.number} is no longer the last, so it cannot be continued."
            raise StaleRequest(message, session_id=session.id)
        return plan

    def _new_version(self, session: Session, turn: Turn, request: TurnRequest, content: Content) -> Append | Fork:
        """A version of a turn that starts from some of its parts. Later turns keep their session."""
        again = _derived(
            request,
            message=turn.message,
            attachments=[file.file_id for file in files_of(content)],
            sources=sent_sources(content),
            steps=_closed_steps(content),
            history=(),
            results=(),
        )
        if not (turn.superseded_by or turn.is_under_way or self.turns.latest(session, 1, after=turn.number)):
            return Append(session, replace(again, replaces=turn.number), is_pinned=True)
        return Fork(session, again, [0, *self.branches.tree(session).path_to(turn.number)][-2])


def _giving_way(waiting: Turn, results: Sequence[CallerResult]) -> Turn:
    """A waiting turn as a new message leaves it. A client may send its calls' results together with that message."""
    awaited = {call.id for call in calls_of(waiting.content) if call.state == "awaiting_result"}
    answers = Answers(list({it.id: it for it in results if it.id in awaited}.values()))
    content = with_answers(waiting.content, answers)
    return waiting.with_content(content).set_aside(STAFF)


def _is_certain(candidates: Sequence[_Candidate]) -> bool:
    """Whether a history that lacks its first turns can be of only one chat."""
    match = candidates[0].match
    is_alone = all(it.match.session.key == match.session.key for it in candidates) and not match.has_unseen_rivals
    is_long_enough = len(match.turns) >= MIN_TURNS_OF_TRIMMED_HISTORY
    return is_alone and is_long_enough and match.session.origin == "messages" and candidates[0].can_append


def _was_cut_short(turn: Turn) -> bool:
    return turn.status != "completed" and any(not call.by_caller for call in calls_of(turn.content))


def _closed_steps(content: Content) -> Content:
    return tuple(part for part in with_calls_closed(for_copy(content)) if part.step and calls_of(content))


def _derived(request: TurnRequest, **changes: Any) -> TurnRequest:
    return replace(request, original=request.original or request, **changes)


def _results(turn: PastTurn) -> list[CallerResult]:
    return [CallerResult(call_id, output) for call_id, output in outputs_of(turn.content).items()]


def _no_such_call(result: CallerResult) -> InvalidRequest:
    return InvalidRequest(f"No call with the ID {result.id[:64]!r} awaits an output.")
