"""The path that every turn takes, whatever protocol it came by: admit, begin, build the prompt, generate, finish."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count

from chatsvc.concurrency import Cancellation, Cancelled, spawn
from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import ChatError
from chatsvc.domain.requests import TurnRequest
from chatsvc.domain.turns import Turn
from chatsvc.logs import log
from chatsvc.memory.summary_scheduler import SummaryScheduler
from chatsvc.prompts.inputs import History
from chatsvc.storage.stores import Stores
from chatsvc.storage.turns import WORKER_LOST
from chatsvc.turns.admission import Admission, AdmittedTurn
from chatsvc.turns.finishing import TurnFinisher
from chatsvc.turns.generation import ReplyGenerator
from chatsvc.turns.handle import TurnHandle
from chatsvc.turns.prompting import PromptBuilder, history_after
from chatsvc.turns.starting import StartedTurn, TurnStarter
from chatsvc.turns.worker import LiveTurn, TurnWorker


@dataclass(frozen=True)
class TurnPipeline:
    """Takes turns. Its fields are the parts that do each step, in the order that they are used."""

    admission: Admission
    starter: TurnStarter
    worker: TurnWorker
    prompts: PromptBuilder
    schedulers: Mapping[str, SummaryScheduler]
    finisher: TurnFinisher
    stores: Stores

    def start(self, caller: Caller, request: TurnRequest) -> TurnHandle:
        """Store the message and start on the reply, which is generated whether or not anyone uses the handle."""
        session = self.admission.find_session(caller, request.target)
        if repeat := self.starter.find_repeat(caller, request):
            return self._handle(repeat)
        admitted = self.admission.admit(caller, session, request)
        with self.worker.reserve_slot():
            started = self.starter.begin(caller, session, admitted)
            if started.is_repeat:
                return self._handle(started)
            generator = ReplyGenerator(
                admitted.profile, admitted.assembler, request.overrides, self._cancellation(admitted, started)
            )
            self.worker.add(live := LiveTurn(started.session, started.turn, generator))
        handle = self._handle(started)
        spawn(lambda: self._answer(live, admitted))
        return handle

    def run(self, caller: Caller, request: TurnRequest) -> Turn:
        """Take a turn and wait for its end. Raises the turn's error if it fails."""
        handle = self.start(caller, request)
        turn = handle.wait()
        if turn.error and handle.is_repeat:
            turn = self.start(caller, request).wait()  # a failed turn gives up its idempotency key, so this runs anew
        turn.raise_if_failed()
        return turn

    def _answer(self, live: LiveTurn, admitted: AdmittedTurn) -> None:
        final = live.turn.failed(WORKER_LOST)  # if the steps below crash, the lease expires with this error too
        try:
            turn, history = self._generate(live, admitted)
            next_history = history_after(turn, history, live.generator.prompts, admitted)
            final = self.finisher.finish(live.session, admitted.profile, turn, live.generator.prompts, next_history)
        finally:
            live.end(final)
            self.worker.remove(live)

    def _generate(self, live: LiveTurn, admitted: AdmittedTurn) -> tuple[Turn, History]:
        """Return the turn as it ended, which is not stored yet, and the history that its prompt was built from."""
        turn, history = live.turn, History()
        try:
            history, prompt = self.prompts.build(live.session, admitted, turn.replaces)
            with self.schedulers[admitted.profile.model.key].user_turn(live.is_waiting):
                reason = live.generator.generate(prompt, live.append)
            turn = replace(turn, status="completed", finish_reason=reason)
        except Cancelled:
            turn = turn.failed(live.stop_cause) if live.stop_cause else replace(turn, status="cancelled")
        except ChatError as error:
            turn = turn.failed(error)
        except Exception:
            log.exception("turn_crashed", session_id=turn.session_id, turn=turn.number)
            turn = turn.failed(ChatError("The turn met an unexpected error; the service's log has the details."))
        return replace(turn, reply=live.text, usage=live.generator.usage, first_token_ms=live.first_token_ms), history

    def _cancellation(self, admitted: AdmittedTurn, started: StartedTurn) -> Cancellation:
        """Before each model request but the first, it checks that the turn has not been cancelled or erased."""
        requests = count()
        return Cancellation(
            admitted.profile.model.settings.timeout_seconds,
            lambda: next(requests) == 0 or self.stores.leases.may_go_on(started.session, started.turn.number),
        )

    def _handle(self, started: StartedTurn) -> TurnHandle:
        return TurnHandle(self.stores, self.worker, started.session, started.turn, is_repeat=started.is_repeat)
