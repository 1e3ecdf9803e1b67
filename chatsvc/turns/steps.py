"""The fourth step of a turn: asking the model and running its tool calls by turns, until it answers or must wait."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace

from chatsvc import tracing
from chatsvc.concurrency import Cancelled
from chatsvc.domain.errors import ChatError, StorageUnavailable
from chatsvc.domain.parts import (
    Content,
    ModelState,
    TextPart,
    calls_of,
    next_step,
    open_calls,
    reply_of,
    with_calls_closed,
    with_outcomes_unknown,
    with_result,
)
from chatsvc.domain.tools import Invocation
from chatsvc.domain.turns import FinishReason, Step, StepReason, Turn, TurnStatus, Usage
from chatsvc.logs import log
from chatsvc.models.backend import Finish
from chatsvc.storage.leases import Committed, LeaseLost, TurnState
from chatsvc.tools.calls import with_model_state, with_new_calls
from chatsvc.tools.running import run_calls
from chatsvc.turns.admission import AdmittedTurn
from chatsvc.turns.answering import StepAnswerer
from chatsvc.turns.live import LiveTurn

# `max_steps` counts anew from each request that brings tool results. This bounds the turn as a whole.
MAX_STEPS = 200


@dataclass
class StepLoop:
    """Takes one running turn as far as it can go. It starts from whatever steps the turn has stored.

    A call is committed before it runs, and its result before the model is asked again. So whoever takes the turn
    further after a crash knows of every call that may have run.
    """

    live: LiveTurn
    admitted: AdmittedTurn
    answerer: StepAnswerer
    checkpoint: Callable[[TurnState], Committed]
    max_result_chars: int
    _steps: tuple[Step, ...] = field(init=False)
    _usage_before: Usage = field(init=False)
    _is_handed_over: bool = field(init=False)
    _unconfirmed: Content | None = field(init=False, default=None)  # of a checkpoint that the database never answered

    def __post_init__(self) -> None:
        self._steps, self._usage_before = self.live.turn.steps, self.live.turn.usage
        self._is_handed_over = self.live.session.handler == "human"

    def run(self) -> Turn:
        """Return the turn as it ended or began to wait. That is not stored yet."""
        turn = self.live.turn
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.provider.name": "chatsvc",
            "gen_ai.agent.name": turn.profile,
            "gen_ai.conversation.id": turn.session_id,
        }
        with tracing.span(f"invoke_agent {turn.profile}", {**attributes, "chatsvc.turn": turn.number}) as span:
            turn = self._run()
            span.set_attribute("chatsvc.turn.status", turn.status)
            tracing.note_usage(span, self.answerer.usage)
            if turn.error:
                tracing.note_error(span, turn.error.code)
            return turn

    def _run(self) -> Turn:
        try:
            return self._take_steps()
        except (Cancelled, LeaseLost):
            if not (error := self.live.stop_cause):
                return self._turn(self._with_begun(with_calls_closed(self.live.content)), status="cancelled")
        except ChatError as failure:
            error = failure
        except Exception:
            log.exception("turn_crashed", session_id=self.live.turn.session_id, turn=self.live.turn.number)
            error = ChatError("The turn met an unexpected error; the service's log has the details.")
        return self._turn(self._with_begun(with_outcomes_unknown(self._unconfirmed or self.live.content))).failed(error)

    def _with_begun(self, content: Content) -> Content:
        """A turn with calls takes the place of the one that it continues, however it ends. So it must keep its text."""
        options = self.admitted.options
        if (
            options.begun
            and calls_of(content)
            and not reply_of([it for it in content if it.step >= options.first_step])
        ):
            return (*content, TextPart(options.begun, step=options.first_step))
        return content

    def _take_steps(self) -> Turn:
        live, options = self.live, self.admitted.options
        if live.turn.used_tools and not live.turn.revision:
            self._commit(live.content)  # the client sent the first steps, and they count as any others do
        last_step = min(options.first_step - 1 + self.admitted.profile.settings.max_steps, MAX_STEPS)
        while True:
            self._run_calls()
            if open_calls(live.content):
                if live.cancellation.is_cancelled and not live.stop_cause:
                    raise Cancelled
                return self._turn(live.content, status="waiting")
            if self._is_handed_over:
                return self._turn(live.content, status="completed")
            step = next_step(live.content)
            is_last = step >= last_step or options.overrides.tool_choice == "none"
            finish = self._ask_model(step, must_answer=is_last)
            state = self._model_state(step, finish)
            if is_last or not finish.calls:
                content = with_model_state(live.content, state) if step > 1 else live.content
                return self._turn(content, status="completed", reason="length" if finish.calls else finish.reason)
            if live.turn.replaces and not live.turn.used_tools:
                # This commit makes the edit take effect, which one that has been cancelled must not.
                live.cancellation.restart_clock(self.admitted.profile.model.settings.timeout_seconds)
                live.cancellation.confirm()
            self._commit(with_new_calls(live.content, finish.calls, state, self.admitted.tools))

    def _ask_model(self, step: int, *, must_answer: bool) -> Finish:
        reason: StepReason | None = None
        spent_before = len(self.answerer.spent)
        try:
            finish = self.answerer.answer(step, must_answer=must_answer)
            reason = "tool_calls" if finish.calls else finish.reason
            return finish
        finally:
            usage = sum((it.usage for it in self.answerer.spent[spent_before:]), Usage())
            if reason or usage.total:
                self._steps += (Step(reason, usage),)

    def _model_state(self, step: int, finish: Finish) -> ModelState:
        tokens = self._steps[-1].usage.reasoning_tokens if finish.fields else 0
        return ModelState(self.answerer.current.profile.model.identity, step, finish.fields, tokens=tokens)

    def _run_calls(self) -> None:
        live, turn = self.live, self.live.turn
        if not (ready := [call for call in open_calls(live.content) if call.state == "running"]):
            return
        if live.cancellation.is_cancelled:
            for call in ready:
                self._commit(
                    with_result(live.content, call, "failed", "The turn was stopped before this call was run.")
                )
            raise Cancelled
        user = live.current_user()
        invocations = [
            Invocation(call, user, turn.session_id, turn.number, live.session.backend_metadata) for call in ready
        ]
        with closing(run_calls(invocations, self.admitted.tools, self.max_result_chars, live.cancellation)) as outcomes:
            for call, state, output, sources in outcomes:
                self._commit((*with_result(live.content, call, state, output), *sources))
        if any(call.state == "running" for call in open_calls(live.content)):
            raise Cancelled

    def _commit(self, content: Content) -> None:
        live = self.live
        is_new_edit = live.turn.replaces and not live.turn.used_tools
        turn = self._turn(content)
        state = TurnState(
            turn, live.prompts, self.admitted.options, self.answerer.history.start if is_new_edit else None
        )
        try:
            committed = self.checkpoint(replace(state, spent=self.answerer.uncharged))
        except StorageUnavailable:
            # It may have been committed all the same, so the turn must end with these parts and not with fewer.
            self._unconfirmed = _with_new_calls_failed(content, before=live.content)
            raise
        self.answerer.charged = len(self.answerer.spent)
        live.advance(replace(turn, revision=turn.revision + 1), committed.version)
        self._is_handed_over = self._is_handed_over or committed.is_handed_over
        if not committed.is_wanted:
            live.stop()

    def _turn(self, content: Content, status: TurnStatus = "running", reason: FinishReason | None = None) -> Turn:
        return replace(
            self.live.turn,
            content=content,
            reply=reply_of(content),
            status=status,
            finish_reason=reason,
            steps=self._steps,
            usage=self._usage_before + self.answerer.usage,
            omitted=self.answerer.omitted or self.live.turn.omitted,
            model=self.answerer.current.profile.model.name if self.answerer.first else self.live.turn.model,
            handed_over=self._is_handed_over and status == "completed",
            first_token_ms=self.live.first_token_ms,
        )


def _with_new_calls_failed(content: Content, before: Content) -> Content:
    """A call is started only once its commit is confirmed, so those that `before` lacks have not run."""
    known = {call.id for call in calls_of(before)}
    for call in open_calls(content):
        if call.state == "running" and call.id not in known:
            content = with_result(content, call, "failed", "The call was not run, as the database was not available.")
    return content
