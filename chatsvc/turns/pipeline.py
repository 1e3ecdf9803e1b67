"""The path that every turn takes, whatever its protocol: screen, place, admit, begin, take steps, finish."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from chatsvc.concurrency import Cancellation, spawn
from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import NotFound, Overloaded, StorageUnavailable
from chatsvc.domain.requests import TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.tools import Answers
from chatsvc.domain.turns import Turn
from chatsvc.memory.summary_scheduler import SummaryScheduler
from chatsvc.storage.stores import Stores
from chatsvc.storage.turn_rows import WORKER_LOST
from chatsvc.turns.admission import Admission, AdmittedTurn
from chatsvc.turns.answering import StepAnswerer
from chatsvc.turns.committing import TurnCommitter
from chatsvc.turns.cut_replies import CutReplies
from chatsvc.turns.handle import TurnHandle
from chatsvc.turns.live import LiveTurn
from chatsvc.turns.placing import Placement, Resumption, TurnPlacer
from chatsvc.turns.prompting import PromptBuilder
from chatsvc.turns.resuming import Renewal, TurnResumer
from chatsvc.turns.starting import StartedTurn, TurnStarter
from chatsvc.turns.steps import StepLoop
from chatsvc.turns.worker import TurnWorker

STALLED_QUEUES_PER_POLL = 50


@dataclass(frozen=True)
class TurnPipeline:
    """Takes turns. Its fields are the parts that do each step, in the order that they are used."""

    placer: TurnPlacer
    cut_replies: CutReplies
    admission: Admission
    starter: TurnStarter
    resumer: TurnResumer
    worker: TurnWorker
    prompts: PromptBuilder
    schedulers: Mapping[str, SummaryScheduler]
    committer: TurnCommitter
    stores: Stores
    max_result_chars: int

    def start(self, caller: Caller, request: TurnRequest) -> TurnHandle:
        """Store the message and start on the reply, which is generated whether or not anyone uses the handle."""
        if not request.goes_on:  # a turn that was taken is not held back
            self.stores.database.wait_for_spare_capacity()
        session = self.admission.find_session(caller, request.target)
        request = self.starter.with_retries_tracked(session, request)
        repeat = self.starter.find_repeat(caller, request)
        if repeat and repeat.turn.status != "failed":
            return self._handle(repeat)
        if repeat and repeat.turn.used_tools:
            return self._launch(lambda: self.resumer.carry_on(repeat.session, repeat.turn))
        request = self.admission.screen(caller, session, self.placer.without_staff_messages(caller, request))
        if repeat:  # a turn with no tool call has not stored its options, so they come from the request again
            renewal = self._renewal(caller, request, repeat.turn)
            return self._launch(lambda: self.resumer.carry_on(repeat.session, repeat.turn, renewal))
        if isinstance(placed := self._place(caller, session, request), Resumption):
            return self._take_further(caller, placed, request)
        admitted = self.admission.admit(caller, placed.session, placed.request)
        handle = self._launch(lambda: self.starter.begin(caller, placed, admitted))
        if handle.turn.status == "queued":
            self.advance_queue(handle.session)  # the turn ahead of it may have ended just now
        return handle

    def check(self, caller: Caller, request: TurnRequest) -> None:
        """Raise the error that would refuse a new session's first turn, apart from a hook's. Nothing is stored."""
        self.admission.admit(caller, None, request)
        self.stores.quotas.require_turn_allowed(caller.user)

    def run(self, caller: Caller, request: TurnRequest) -> Turn:
        """Take a turn and wait until it ends or waits. Raises the turn's error if it fails."""
        handle = self.start(caller, request)
        turn = handle.wait()
        if turn.error and handle.is_repeat:
            turn = self.start(caller, request).wait()  # this runs it anew, or carries on from its tool calls
        turn.raise_if_failed()
        return turn

    def resume(self, caller: Caller, session_id: str, number: int, answers: Answers) -> TurnHandle:
        """Give a turn the results and approvals that it is waiting for, and go on with it."""
        session = self.stores.sessions.get_owned(caller.user, session_id)
        return self.resume_in(session, number, self.admission.screen_answers(caller, session, number, answers))

    def resume_in(self, session: Session, number: int, answers: Answers) -> TurnHandle:
        """The same as `resume`, for staff, whose right to the session has been checked."""
        return self._launch(lambda: self.resumer.resume(session, number, answers))

    def advance_queue(self, session: Session) -> None:
        """Start the session's next queued turn if it is free. If this worker cannot, a later poll will."""
        with suppress(Overloaded, StorageUnavailable, NotFound), self.worker.reserve_slot():
            if started := self.resumer.next_queued(session):
                self._run_in_background(started, for_request=False)

    def advance_stalled_queues(self) -> None:
        """Take up the queues that a worker has left, as when it died or was shutting down."""
        for session in self.stores.pending.stalled_queues(STALLED_QUEUES_PER_POLL):
            self.advance_queue(session)

    def _place(self, caller: Caller, session: Session | None, request: TurnRequest) -> Placement | Resumption:
        placed = self.placer.place(caller, session, request)
        if isinstance(placed, Placement) and self.cut_replies.stop_running(caller.user, placed):
            placed = self.placer.place(caller, session, request)
        return self.cut_replies.with_failed_on_record(caller.user, placed) if isinstance(placed, Placement) else placed

    def _take_further(self, caller: Caller, resumption: Resumption, request: TurnRequest) -> TurnHandle:
        """The request that brings a turn's results also brings the tools and instructions for its next steps."""
        session, turn, answers = resumption.session, resumption.turn, resumption.answers
        if answers is None:
            return self._handle(StartedTurn(session, turn))
        renewal = self._renewal(caller, request, turn)
        return self._launch(lambda: self.resumer.resume(session, turn.number, answers, renewal))

    def _renewal(self, caller: Caller, request: TurnRequest, turn: Turn) -> Renewal:
        options = self.admission.options_for(caller, self.admission.profile_of(turn), request, request.first_step(turn))
        return Renewal(options, request.echo)

    def _launch(self, store_turn: Callable[[], StartedTurn]) -> TurnHandle:
        with self.worker.reserve_slot():
            started = store_turn()
            return self._run_in_background(started) if started.admitted else self._handle(started)

    def _run_in_background(self, started: StartedTurn, *, for_request: bool = True) -> TurnHandle:
        assert started.admitted
        admitted = started.admitted
        cancellation, read_session = self._cancellation(started), self.stores.sessions.get
        self.worker.add(live := LiveTurn(started.session, started.turn, started.manifests, cancellation, read_session))
        handle = self._handle(started)
        spawn(lambda: self._answer(live, admitted), for_request=for_request)
        return handle

    def _answer(self, live: LiveTurn, admitted: AdmittedTurn) -> None:
        final = live.turn.failed(WORKER_LOST)  # if the steps below crash, the lease expires with this error too
        try:
            answerer = StepAnswerer(
                live,
                admitted,
                lambda it, question, replaces: self.prompts.build(
                    live.session, it, question, live.turn.number, replaces
                ),
                self.stores.history,
                self.schedulers,
            )
            steps = StepLoop(
                live, admitted, answerer, lambda it: self.committer.checkpoint(live.session, it), self.max_result_chars
            )
            turn = replace(steps.run(), user=live.current_user())
            final, has_queue = self.committer.finish(live.session, turn, live.prompts, answerer)
        finally:
            self.worker.remove(live)
            live.end(final)
        if has_queue:
            self.advance_queue(live.session)

    def _cancellation(self, started: StartedTurn) -> Cancellation:
        """Before each model request, it checks that the turn has not been cancelled or erased."""
        assert started.admitted
        is_just_stored = not started.turn.used_tools  # so its first request needs no check

        def is_wanted() -> bool:
            nonlocal is_just_stored
            skip, is_just_stored = is_just_stored, False
            return skip or self.stores.leases.may_go_on(started.session, started.turn.number)

        return Cancellation(started.admitted.profile.model.settings.timeout_seconds, is_wanted)

    def _handle(self, started: StartedTurn) -> TurnHandle:
        return TurnHandle(self.stores, self.worker, started.session, started.turn, is_repeat=started.is_repeat)
