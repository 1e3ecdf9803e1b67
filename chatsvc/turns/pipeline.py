"""The path from a request to a running turn, whatever its protocol: screen, plan, admit, store, run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import assert_never

from chatsvc.concurrency import spawn
from chatsvc.domain import approvals
from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import (
    BudgetExceeded,
    ChatError,
    InvalidRequest,
    NotFound,
    Overloaded,
    QuotaExceeded,
    RateLimited,
    SessionBusy,
    StorageUnavailable,
)
from chatsvc.domain.parts import as_text, files_of, next_step
from chatsvc.domain.requests import NewSession, TurnOptions, TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import require_length
from chatsvc.domain.tools import Answers
from chatsvc.domain.turns import PastTurn, Step, Turn, Usage
from chatsvc.models.backend import MAX_CALLS
from chatsvc.prompts.manifest import PromptManifest
from chatsvc.sessions.retries import RetryDetector
from chatsvc.sessions.service import SessionService
from chatsvc.sessions.supplied_turns import require_may_supply
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.stores import Stores
from chatsvc.storage.turns.writes import IdempotencyKey, NewTurn
from chatsvc.tools.calls import after_failure, with_answers
from chatsvc.turns.admission import Admission, AdmittedTurn
from chatsvc.turns.answer_planner import AnswerPlanner
from chatsvc.turns.message_planner import MessagePlanner
from chatsvc.turns.plan import Append, Create, Fork, Plan, Repeat, Resume, SetAside, Settle, Stop, Wait
from chatsvc.turns.recorder import SqlRecorder
from chatsvc.turns.run import RunContext, TurnRun
from chatsvc.turns.stream import TurnHandle, TurnStreams
from chatsvc.turns.worker import TurnWorker

# Each of a step's other calls may be answered by a request of its own, and one request may have to wait for them all.
MAX_PLANS = MAX_CALLS + 1
# Many identical requests that are no retries of each other cannot all be recorded as attempts, and need not be.
MAX_PLANS_WITH_ATTEMPT = 3
SESSIONS_PER_POLL = 50


@dataclass(frozen=True)
class TurnPipeline:
    """Takes turns. A reply is generated whether or not anyone uses the handle that a method returns."""

    stores: Stores
    admission: Admission
    retries: RetryDetector
    message_planner: MessagePlanner
    answer_planner: AnswerPlanner
    sessions: SessionService
    worker: TurnWorker
    streams: TurnStreams
    recorder: SqlRecorder
    context: RunContext

    def start(self, caller: Caller, request: TurnRequest) -> TurnHandle:
        """Store the message and start on the reply. A request that is refused changes nothing."""
        if not request.continues_turn:  # a turn that was taken is not held back
            self.stores.database.wait_for_spare_capacity()
        session = self.admission.find_session(caller, request.target)
        request = self.retries.with_attempt_if_useful(session, request)
        first_attempt = self.retries.find_turn(caller.user, request)
        if first_attempt and first_attempt[1].status != "failed":
            return self.streams.of(*first_attempt, is_repeat=True)
        if not (first_attempt and first_attempt[1].used_tools):  # such a turn has stored all that it needs
            request = self.admission.screen(caller, session, request)

        def plan(number: int) -> Plan:
            nonlocal session, first_attempt
            own = request if number < MAX_PLANS_WITH_ATTEMPT else replace(request, attempt=None)
            if number:
                session = self.admission.find_session(caller, own.target)
                first_attempt = self.retries.find_turn(caller.user, own)
            match first_attempt:
                case (its_session, turn) if turn.status != "failed":
                    return Repeat(its_session, turn)
                case (its_session, turn):
                    return self.answer_planner.resuming(its_session, turn, Answers(), None if turn.used_tools else own)
            return self.message_planner.for_request(caller, session, own)

        try:
            return self._carry_out(caller, plan)
        except ChatError as refusal:
            # Another attempt at this request may have got in since this one looked, and be the very cause.
            other_attempt = refusal.status < 500 and self.retries.find_turn(caller.user, request)
            if not other_attempt or other_attempt[1].status == "failed":
                raise
            return self.streams.of(*other_attempt, is_repeat=True)

    def run(self, caller: Caller, request: TurnRequest) -> Turn:
        """Take a turn and wait until it ends or waits. Raises the turn's error if it fails."""
        handle = self.start(caller, request)
        turn = handle.wait()
        if turn.error and handle.is_repeat:
            turn = self.start(caller, request).wait()  # this runs it anew, or on from its tool calls
        turn.raise_if_failed()
        return turn

    def check(self, caller: Caller, request: TurnRequest) -> None:
        """Raise the error that would refuse a new session's first turn, apart from a hook's. Nothing is stored."""
        self.admission.admit(caller, None, request)
        self.stores.quotas.require_turn_allowed(caller.user)

    def resume(self, caller: Caller, session_id: str, number: int, answers: Answers) -> TurnHandle:
        """Give a turn the results and approvals that it is waiting for, or retry one that failed after a call."""
        session = self.stores.sessions.get_owned(caller.user, session_id)
        return self.resume_in(caller, session, number, self.admission.screen_answers(caller, session, number, answers))

    def resume_in(self, caller: Caller, session: Session, number: int, answers: Answers) -> TurnHandle:
        """The same as `resume`, for staff, whose right to the session has been checked."""
        for index, result in enumerate(answers.results):
            require_length(f"results.{index}.output", as_text(result.output), self.context.max_result_chars)
        try:
            return self._carry_out(
                caller, lambda _: self.answer_planner.for_answers(self._as_now(session), number, answers)
            )
        except NotFound:
            if (now := self._as_now(session)).user == session.user:
                raise
            return self.resume_in(caller, now, number, answers)  # the guest signed in between the plan and its write

    def cancel(self, caller: Caller, session_id: str, number: int) -> Turn:
        """Stop a running, queued or waiting turn, or withdraw the requests that it has left open. Returns the turn."""
        session = self.stores.sessions.get_owned(caller.user, session_id)
        if not (turn := self.streams.of(session, self.stores.turns.get(session, number)).cancel()).open_requests:
            return turn
        self._carry_out(
            caller, lambda _: self.answer_planner.for_lapse(self._as_now(session), number, "request_withdrawn")
        )
        return self.stores.turns.get(session, number)

    def expire_requests(self) -> None:
        """Tell users of their requests that nobody has decided in time. A busy session is left for a later poll."""
        for session_id, number in self.stores.approvals.expired(SESSIONS_PER_POLL):
            with suppress(NotFound, Conflict):
                session = self.stores.sessions.get(session_id)
                self.stores.turn_writes.make_idle(session, keep=approvals.EVERYONE)
                if isinstance(plan := self.answer_planner.for_lapse(session, number, "request_expired"), Settle):
                    self._lapse(plan, "request_expired")

    def advance_queue(self, session: Session) -> None:
        """Start the session's next queued turn if it is free. If this worker cannot, a later poll will."""
        with suppress(Overloaded, StorageUnavailable, NotFound, Conflict):
            while queued := self.stores.turns.queued(session):
                # The message was written before any request appeared, so it is no answer to that.
                self.stores.turn_writes.make_idle(session, queued[0].number, keep=approvals.EVERYONE)
                try:
                    self._resume(session, queued[0], Answers(), {}, for_request=False)
                    return
                except (InvalidRequest, QuotaExceeded, BudgetExceeded) as error:  # things have changed meanwhile
                    self.stores.turn_writes.close(session, queued[0], queued[0].failed(error))

    def advance_stalled_queues(self) -> None:
        """Take up the queues that a worker has left, as when it died or was shutting down."""
        for session in self.stores.sessions.with_stalled_queues(SESSIONS_PER_POLL):
            self.advance_queue(session)

    def _carry_out(self, caller: Caller, make_plan: Callable[[int], Plan]) -> TurnHandle:
        """The one retry loop. A write raises Conflict if the record has changed since its plan was made."""
        successors: dict[int, int] = {}  # edits that took effect as they were stopped, by the turns that they replaced
        for number in count():
            plan = make_plan(number)
            try:
                match plan:
                    case Repeat(session, turn):
                        return self.streams.of(session, turn, is_repeat=True)
                    case Resume(session, turn, answers, request):
                        return self._resume_for(caller, session, turn, answers, request)
                    case Append(request=request):
                        replaces = successors.get(request.replaces or 0, request.replaces)
                        return self._append(caller, replace(plan, request=replace(request, replaces=replaces)))
                    case Fork() | Create():
                        return self._in_new_session(caller, plan)
                    case Stop():
                        successors |= self._stop(caller, plan)
                    case Wait(session, turn):
                        self.streams.of(session, turn).wait()
                    case SetAside(session):
                        self.stores.turn_writes.make_idle(session, keep=approvals.EVERYONE)
                    case Settle(outcome=outcome):
                        return (
                            self._decide(caller, plan, outcome)
                            if isinstance(outcome, Answers)
                            else self._lapse(plan, outcome)
                        )
                    case _:
                        assert_never(plan)
            except Conflict:
                self.stores.turn_writes.expire()  # the turn in the way may be one whose worker has died
            if number == MAX_PLANS:
                break
        raise SessionBusy("The session keeps changing. Try again.")

    def _as_now(self, session: Session) -> Session:
        """A guest may have signed in since it was read."""
        return self.stores.sessions.get_undeleted(session.id)

    def _append(self, caller: Caller, plan: Append) -> TurnHandle:
        session, request = plan.session, plan.request
        admitted = self.admission.admit(caller, session, request)
        with self.worker.reserve_slot():
            if request.history:
                require_may_supply(caller, admitted.profile, request.history)
                self.stores.quotas.require_turn_allowed(caller.user)
                if plan.closes:
                    self.stores.turn_writes.close(session, *plan.closes)
                plan = replace(
                    plan, session=self._with_history(caller, session, request.history, admitted), closes=None
                )
            handle = self._begin(plan, admitted)
        if plan.is_queued:
            self.advance_queue(handle.session)  # the turn ahead of it may have ended just now
        return handle

    def _in_new_session(self, caller: Caller, plan: Fork | Create) -> TurnHandle:
        """If the turn is refused after all, the new session is erased."""
        request = plan.request
        admitted = self.admission.admit(caller, plan.session if isinstance(plan, Fork) else None, request)
        require_may_supply(caller, admitted.profile, request.history)
        origin = request.target.origin if isinstance(request.target, NewSession) else "messages"
        with self.worker.reserve_slot():
            if isinstance(plan, Fork):
                new, history = self.sessions.fork(caller, plan.session.id, plan.after, origin), request.history
            else:
                name, history = admitted.profile.name, ()
                new = self.sessions.create(caller, name, None, None, request.history, origin, plan.copies)
            try:
                return self._begin(Append(self._with_history(caller, new, history, admitted), request), admitted)
            except StorageUnavailable:
                raise  # the turn may have been stored
            except (ChatError, Conflict):
                self.stores.transcripts.erase(new)
                raise

    def _with_history(
        self, caller: Caller, session: Session, history: Sequence[PastTurn], admitted: AdmittedTurn
    ) -> Session:
        if not history:
            return session
        return self.sessions.append(caller, replace(session, profile=admitted.profile.name), history, if_unchanged=True)

    def _begin(self, plan: Append, admitted: AdmittedTurn) -> TurnHandle:
        session, request, stores = plan.session, plan.request, self.stores
        draft = replace(
            admitted.draft(session.id, session.user, request, stores.clock()),
            number=session.turn_count + 1 if plan.is_pinned else 0,
            status="queued" if plan.is_queued else "running",
        )
        key = IdempotencyKey(request.idempotency_key, request.fingerprint) if request.idempotency_key else None
        new = NewTurn(draft, admitted.options, key, request.attempt, request.sent_history)
        if session.handler == "human":
            for_human = replace(draft, profile=session.profile, model=None, content=tuple(files_of(draft.content)))
            return self.streams.of(session, stores.handovers.add_turn(session, replace(new, draft=for_human)))
        if plan.closes:
            session, turn = stores.turn_writes.begin_after_closing(session, new, *plan.closes)
        else:
            session, turn = stores.turn_writes.begin(session, new)
        return self.streams.of(session, turn) if plan.is_queued else self._launch(session, turn, admitted)

    def _stop(self, caller: Caller, plan: Stop) -> dict[int, int]:
        """Returns the stopped edits that took effect, by the numbers of the turns that they replaced."""
        then = plan.then
        admitted = self.admission.admit(caller, None if isinstance(then, Create) else then.session, then.request)
        require_may_supply(caller, admitted.profile, then.request.history)
        self.stores.quotas.require_turn_allowed(caller.user)
        for queued in (it for it in plan.turns if it.status == "queued"):
            self.stores.turn_writes.close(plan.session, queued, replace(queued, status="cancelled"))
        stopped = [
            self.streams.of(plan.session, it).cancel(even_if_waiting=False)
            for it in plan.turns
            if it.status == "running"
        ]
        return {it.replaces: it.number for it in stopped if it.replaces and it.usable}

    def _decide(self, caller: Caller, plan: Settle, answers: Answers) -> TurnHandle:
        session, asked, number = plan.session, plan.turn, plan.session.turn_count + 1
        content = with_answers(approvals.carried_over(plan.calls, asked.number), answers)
        draft = Turn(session.id, number, session.user, asked.profile, "", self.stores.clock(), content=content)
        options = self.stores.turns.options(session, asked.number).for_later_turn
        try:
            self.admission.require_budget(session.user, asked.profile, session, "")
            self.stores.quotas.require_turn_allowed(session.user)
        except (BudgetExceeded, QuotaExceeded, RateLimited):  # it is carried out and reported, and leads to no other
            options = replace(options, overrides=replace(options.overrides, tool_choice="none"))
        admitted = self.admission.readmit(session, draft, options)
        admitted = replace(admitted, claims=self._claims_for(caller, asked, answers))
        is_human = session.handler == "human"
        draft = replace(
            draft,
            steps=(Step("tool_calls", Usage()),),
            handed_over=is_human,
            model=None if is_human else admitted.profile.model.name,
        )
        asked = asked.with_content(approvals.with_settled(asked.content, plan.calls, answers, number))
        with self.worker.reserve_slot():
            return self._launch(
                *self.stores.approvals.decide(session, asked, NewTurn(draft, admitted.options)), admitted
            )

    def _lapse(self, plan: Settle, lapse: approvals.Lapse) -> TurnHandle:
        session, asked = plan.session, plan.turn
        asked = asked.with_content(approvals.with_settled(asked.content, plan.calls, lapse, session.turn_count + 1))
        text, note = self.context.wording.say(lapse, session.id), approvals.lapse_note(plan.calls, lapse)
        notice = NewTurn.notice(session, text, note, self.stores.clock())
        self.stores.approvals.lapse(session, asked, notice, has_expired=lapse == "request_expired")
        return self.streams.of(session, asked)

    def _claims_for(self, caller: Caller, turn: Turn, answers: Answers) -> Mapping[str, object]:
        """A call never gets the claims of the member of staff who approves it."""
        if answers.staff_member:
            return {}
        self.admission.profile_of(turn).require_claims(caller)
        return caller.claims

    def _resume_for(
        self, caller: Caller, session: Session, turn: Turn, answers: Answers, request: TurnRequest | None
    ) -> TurnHandle:
        """The request that brings a turn's results also brings the tools and instructions for its next steps."""
        claims = self._claims_for(caller, turn, answers)
        if not request:
            return self._resume(session, turn, answers, claims)
        options = self.admission.options_for(caller, self.admission.profile_of(turn), request, request.first_step(turn))
        fields = {options.first_step: request.response_fields} if request.response_fields else {}
        return self._resume(
            session, replace(turn, response_fields=turn.response_fields | fields), answers, claims, options
        )

    def _resume(
        self,
        session: Session,
        turn: Turn,
        answers: Answers,
        claims: Mapping[str, object],
        options: TurnOptions | None = None,
        *,
        for_request: bool = True,
    ) -> TurnHandle:
        if session.handler == "bot" and (options or turn.status != "waiting"):  # a decision is carried out regardless
            self.admission.require_budget(session.user, turn.profile, session, turn.message)
        admitted = replace(self.admission.readmit(session, turn, options), claims=claims)
        content = after_failure(turn.content, admitted.tools) if turn.status == "failed" else turn.content
        changed = replace(
            turn.with_content(with_answers(content, answers)),
            steps=turn.steps[: next_step(content) - 1],
            attempt=turn.attempt + (turn.status == "failed"),
            opening=admitted.question.opening,
            model=turn.model if turn.steps else admitted.profile.model.name,
        )
        # These are read first, since nothing may fail between taking the lease and running the turn.
        manifests = tuple(self.stores.history.manifests(session, turn.number)) if turn.used_tools else ()
        with self.worker.reserve_slot():
            session, turn = self.stores.turn_writes.claim(session, turn, changed)
            return self._launch(session, turn, admitted, manifests, for_request=for_request)

    def _launch(
        self,
        session: Session,
        turn: Turn,
        admitted: AdmittedTurn,
        manifests: tuple[PromptManifest, ...] = (),
        *,
        for_request: bool = True,
    ) -> TurnHandle:
        run = TurnRun(session, turn, admitted, self.recorder, self.context, manifests)
        self.worker.add(run)
        handle = self.streams.of(session, turn)
        spawn(lambda: self.worker.execute(run, lambda: self.advance_queue(run.session)), for_request=for_request)
        return handle
