"""One run of a turn: asking the model and running its tool calls by turns, until it answers or must wait.

A call is committed before it runs, and its result before the model is asked again. So whoever takes the turn further
after a crash knows of every call that may have run.
"""

import math
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from chatsvc import metrics, tracing
from chatsvc.concurrency import Cancellation, Cancelled
from chatsvc.domain.errors import ChatError, MessageTooLong, ModelError, ModelTimeout, StorageUnavailable
from chatsvc.domain.hooks import Block, HookCall, Replace
from chatsvc.domain.lifecycle import TurnStatus
from chatsvc.domain.parts import (
    Content,
    ModelState,
    OutputKind,
    TextPart,
    calls_of,
    files_of,
    next_step,
    open_calls,
    reply_of,
    with_calls_closed,
    with_outcomes_unknown,
    with_result,
)
from chatsvc.domain.sessions import Session
from chatsvc.domain.spending import Spending
from chatsvc.domain.text import digest
from chatsvc.domain.tools import Invocation
from chatsvc.domain.turns import FinishReason, Omitted, Step, StepReason, Turn, Usage
from chatsvc.hooks import Hook
from chatsvc.logs import log
from chatsvc.memory.summary_scheduler import SummaryScheduler
from chatsvc.models.backend import Finish
from chatsvc.profiles import Profile
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.inputs import History, PromptInputs
from chatsvc.prompts.manifest import PromptLog, PromptManifest
from chatsvc.prompts.omissions import omitted_from
from chatsvc.storage.turns.rows import WORKER_LOST
from chatsvc.storage.turns.writes import LeaseLost, TurnWrite
from chatsvc.tools.calls import with_model_state, with_new_calls
from chatsvc.tools.running import claims_for, run_calls, time_limit
from chatsvc.turns.admission import AdmittedTurn, unsupported_parameter
from chatsvc.turns.generation import ReplyGenerator
from chatsvc.turns.recorder import Ending, Recorder
from chatsvc.wording import Wording

# `max_steps` counts anew from each request to OpenAI's protocols that brings tool results.
# This bounds the turn as a whole.
MAX_STEPS = 200
# A model that keeps switching between reasoning and text has no more of its reasoning kept past this many parts.
MAX_TEXT_PARTS_PER_STEP = 32


@dataclass(frozen=True)
class RunContext:
    """What all of a process's runs share."""

    schedulers: Mapping[str, SummaryScheduler]
    wording: Wording
    max_result_chars: int


class TurnRun:
    """Owns a running turn's parts, steps, usage and prompts. One thread executes it, and any number may watch it."""

    def __init__(
        self,
        session: Session,
        turn: Turn,
        admitted: AdmittedTurn,
        recorder: Recorder,
        context: RunContext,
        stored_prompts: tuple[PromptManifest, ...] = (),
    ) -> None:
        self.session = session
        self.turn = turn  # as it was last committed
        self.content = turn.content  # that, and what the model has written since
        self.final: Turn | None = None
        self.cancellation = Cancellation(admitted.profile.model.settings.timeout_seconds, self._is_wanted)
        self.recorder = recorder
        self._admitted = admitted
        self._context = context
        self._call_cancellation = Cancellation(math.inf)

        self._steps, self._omitted, self._first_token_ms = turn.steps, turn.omitted, turn.first_token_ms
        self._unsaved: list[Spending] = []  # since the last commit
        self._is_handed_over = session.handler == "human"
        self._unconfirmed: Content | None = None  # of a checkpoint that the database never answered
        self._stop_cause: ChatError | None = None
        self._is_just_stored = not turn.used_tools

        # Memory is consulted once. Later prompts keep the first one's history, as far as it fits.
        self._history = History()
        self._base: Prompt | None = None
        self._answering: AdmittedTurn | None = None  # the turn as it is for the model that was asked last
        self._earlier_prompts = PromptLog(stored_prompts)
        self._generator: ReplyGenerator | None = None
        self._step = 0
        self._has_output = False

        self._began = time.monotonic()
        self._ended = threading.Event()
        self._reader_signals: list[threading.Lock] = []

    # What other threads use.

    @property
    def prompts(self) -> PromptLog:
        """Every prompt that the turn has sent."""
        earlier, generator = self._earlier_prompts, self._generator
        return PromptLog(earlier.stored, earlier.new + generator.prompts) if generator else earlier

    def stop(self, cause: ChatError | None = None) -> None:
        """Cancel the turn, which lets the calls under way finish. With a cause, it fails, and they are cut short."""
        self._stop_cause = self._stop_cause or cause
        self.cancellation.cancel()
        if cause:
            self._call_cancellation.cancel()

    def wait(self, seconds: float | None = None) -> Turn | None:
        """The turn as it ended, or None if it is still running after `seconds`."""
        self._ended.wait(seconds)
        return self.final

    def watch(self, seconds: float) -> Iterator[tuple[Content, Turn | None]]:
        """Yield the parts so far and the final turn, whenever either changes and at least every `seconds`."""
        # A plain lock is the cheapest way to wake a thread, and this happens for every chunk of every stream.
        self._reader_signals.append(signal := threading.Lock())
        try:
            while True:
                signal.acquire(timeout=seconds)
                final = self.final
                yield final.content if final else self.content, final
        finally:
            self._reader_signals.remove(signal)

    # The run itself.

    def execute(self) -> tuple[Turn, bool]:
        """Take the turn as far as it can go, and record it. Returns it, and whether others may be queued behind it."""
        attributes: dict[str, str | float] = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.provider.name": "chatsvc",
            "gen_ai.agent.name": self.turn.profile,
            "gen_ai.conversation.id": self.turn.session_id,
            "chatsvc.turn": self.turn.number,
        }
        with tracing.span(f"invoke_agent {self.turn.profile}", attributes) as span:
            earlier_steps, turn = len(self._steps), self._outcome()
            span.set_attribute("chatsvc.turn.status", turn.status)
            tracing.note_usage(span, sum((step.usage for step in turn.steps[earlier_steps:]), Usage()))
            if turn.error:
                tracing.note_error(span, turn.error.code)
        # A fallback's window may be smaller, and the session's must not shrink to it.
        first_prompt = self._base if self._answering is self._admitted else None
        write = TurnWrite(replace(turn, user=self._current_user()), self.prompts, self._admitted.options, self._unsaved)
        ending = Ending(write, self._admitted, self._history if self._answering else None, first_prompt)
        return self.recorder.finish(self.session, self.turn, ending)

    def end(self, final: Turn | None) -> None:
        """Tell everyone who is waiting how the turn ended. If the run has crashed, its lease expires likewise."""
        self.final = final or self.turn.failed(WORKER_LOST)
        # The run refers to itself, so its window would otherwise wait for the garbage collector, or for a slow reader.
        self._history, self._base, self._generator, self._earlier_prompts = History(), None, None, PromptLog()
        self._ended.set()
        self._wake_readers()

    def _outcome(self) -> Turn:
        try:
            return self._take_steps()
        except (Cancelled, LeaseLost):
            if not (error := self._stop_cause):
                return self._as_turn(self._with_begun(with_calls_closed(self.content)), "cancelled")
        except ChatError as failure:
            error = failure
        except Exception:
            log.exception("turn_crashed", session_id=self.turn.session_id, turn=self.turn.number)
            error = ChatError("The turn met an unexpected error; the service's log has the details.")
        return self._as_turn(self._with_begun(with_outcomes_unknown(self._unconfirmed or self.content))).failed(error)

    def _take_steps(self) -> Turn:
        options, profile = self._admitted.options, self._admitted.profile
        if self.turn.used_tools and not self.turn.revision:
            self._checkpoint(self.content)  # the client sent the first steps, and they count as any others do
        last_step = min(options.first_step - 1 + profile.settings.max_steps, MAX_STEPS)
        while True:
            self._run_calls()
            if open_calls(self.content):
                waiting = self._as_turn(self.content, "waiting")
                # Only the user withdraws a request to staff, and whoever stopped this turn may be someone else.
                if self.cancellation.is_cancelled and not (self._stop_cause or waiting.awaits_staff):
                    raise Cancelled
                return waiting
            if self._is_handed_over:
                return self._as_turn(self.content, "completed")
            if self.cancellation.is_cancelled:
                raise Cancelled
            step = next_step(self.content)
            is_last = step >= last_step or options.overrides.tool_choice == "none"
            finish, state = self._take_step(step, must_answer=is_last)
            if is_last or not finish.calls:
                content = with_model_state(self.content, state) if step > 1 else self.content
                return self._as_turn(content, "completed", "length" if finish.calls else finish.reason)
            if self.turn.replaces and not self.turn.used_tools:
                # This commit makes the edit take effect, which one that has been cancelled must not.
                self.cancellation.restart_clock(profile.model.settings.timeout_seconds)
                self.cancellation.confirm()
            tools = self._admitted.tools
            asks = any((tool := tools.get(call.name)) and tool.approver for call in finish.calls)
            pending = self.recorder.open_requests(self.session, self.turn) if asks else ()
            self._checkpoint(with_new_calls(self.content, finish.calls, state, tools, pending))

    def _run_calls(self) -> None:
        """A call that someone has approved counts as under way from then on."""
        for call in open_calls(self.content) if self.cancellation.is_cancelled else ():
            if call.state == "running" and (self._stop_cause or not call.approver):
                reason = "The turn was stopped before this call was run."
                self._checkpoint(with_result(self.content, call, "failed", reason))
        if not (ready := [call for call in open_calls(self.content) if call.state == "running"]):
            return
        user, turn, metadata, tools = (
            self._current_user(),
            self.turn,
            self.session.backend_metadata,
            self._admitted.tools,
        )
        invocations = [
            Invocation(
                it, user, turn.session_id, turn.number, metadata, claims_for(tools.get(it.name), self._admitted.claims)
            )
            for it in ready
        ]
        self.cancellation.restart_clock(time_limit(ready, tools))
        with closing(
            run_calls(invocations, tools, self._context.max_result_chars, self._call_cancellation)
        ) as outcomes:
            for call, state, output, sources, quotes in outcomes:
                self._checkpoint((*with_result(self.content, call, state, output, quotes), *sources))
        if any(call.state == "running" for call in open_calls(self.content)):
            raise Cancelled

    def _checkpoint(self, content: Content) -> None:
        is_new_edit = self.turn.replaces and not self.turn.used_tools
        turn, window_start = self._as_turn(content), self._history.start if is_new_edit else None
        write = TurnWrite(turn, self.prompts, self._admitted.options, self._unsaved, window_start)
        try:
            committed = self.recorder.checkpoint(self.session, self.turn, write)
        except StorageUnavailable:
            # It may have been committed all the same, so the turn must end with these parts and not with fewer.
            self._unconfirmed = _with_new_calls_failed(content, before=self.content)
            raise
        # The parts go first. A renewal that sees the new revision must not write older parts over the checkpoint's.
        self.content, self._unsaved = content, []
        self.turn = replace(turn, revision=turn.revision + 1)
        if committed.cache_token:
            self.session = replace(self.session, cache_token=committed.cache_token)
        self._is_handed_over = self._is_handed_over or committed.is_handed_over
        self._wake_readers()
        if not committed.is_wanted:
            self.stop()

    def _as_turn(self, content: Content, status: TurnStatus = "running", reason: FinishReason | None = None) -> Turn:
        return replace(
            self.turn,
            content=content,
            reply=reply_of(content),
            status=status,
            finish_reason=reason,
            steps=self._steps,
            usage=sum((it.usage for it in self._unsaved), self.turn.usage),
            omitted=self._omitted,
            model=self._answering.profile.model.name if self._answering else self.turn.model,
            profile_version=self._admitted.profile.version if self._answering else self.turn.profile_version,
            handed_over=self._is_handed_over and status == "completed",
            first_token_ms=self._first_token_ms,
        )

    def _with_begun(self, content: Content) -> Content:
        """A turn with calls takes the place of the one that it continues, however it ends. So it must keep its text."""
        begun, step = self._admitted.options.begun, self._admitted.options.first_step
        if begun and calls_of(content) and not reply_of([part for part in content if part.step >= step]):
            return (*content, TextPart(begun, step=step))
        return content

    def _is_wanted(self) -> bool:
        """Asked before each request to a model. The first request of a turn that was just stored needs no query."""
        skip, self._is_just_stored = self._is_just_stored, False
        return skip or self.recorder.holds_lease(self.session, self.turn)

    def _current_user(self) -> str:
        """A guest may sign in while their turn runs, and the session is then the user's."""
        if (user := self.recorder.owner(self.session)) != self.session.user:
            self.session, self.turn = replace(self.session, user=user), replace(self.turn, user=user)
        return user

    # One step: an answer from the profile's model, or else from one of its fallbacks.

    def _take_step(self, step: int, *, must_answer: bool) -> tuple[Finish, ModelState]:
        reason: StepReason | None = None
        spent_before = len(self._unsaved)
        try:
            finish = self._ask_any_model(step, must_answer=must_answer)
            reason = "tool_calls" if finish.calls else finish.reason
        finally:
            usage = sum((it.usage for it in self._unsaved[spent_before:]), Usage())
            if reason or usage.total:
                self._steps += (Step(reason, usage),)
        model = (self._answering or self._admitted).profile.model
        return finish, ModelState(
            model.identity, step, finish.fields, tokens=usage.reasoning_tokens if finish.fields else 0
        )

    def _ask_any_model(self, step: int, *, must_answer: bool) -> Finish:
        """If every model fails, it raises the first one's error."""
        before, errors, base = self.content, list[ChatError](), self._base
        for admitted in _candidates(self._admitted, self._answering or self._admitted):
            try:
                prompt = self._prompt(admitted, base, must_answer=must_answer)
            except MessageTooLong as error:
                errors.append(error)
                continue
            base = base or prompt
            if admitted is not self._admitted:
                metrics.fallbacks.labels(admitted.profile.model.name).inc()
            try:
                return self._ask(admitted, step, prompt)
            except (ModelError, ModelTimeout) as error:
                if self.content != before:
                    raise
                errors.append(error)
                if self._admitted.profile.fallbacks:
                    log.warning("model_failed", model=admitted.profile.model.key, cause=error.message)
        raise next((it for it in errors if not isinstance(it, MessageTooLong)), errors[0])

    def _prompt(self, admitted: AdmittedTurn, base: Prompt | None, *, must_answer: bool) -> Prompt:
        if base:
            inputs = replace(base.inputs, content=self.content, must_answer=must_answer, follow_up=None)
            inputs = self._up_to_date(inputs)
            if base.format.model != admitted.profile.model.identity:
                rewritten = inputs.digest and admitted.assembler.digests.write(inputs.digest)
                inputs = replace(inputs, window=list(map(admitted.profile.prepare, inputs.window)), digest=rewritten)
            return admitted.assembler.reassemble(inputs)
        question = admitted.question
        if self.turn.used_tools or must_answer:
            question = self._up_to_date(replace(question, content=self.content, must_answer=must_answer))
        self._history, prompt = self.recorder.first_prompt(self.session, self.turn, admitted, question)
        return prompt

    def _up_to_date(self, inputs: PromptInputs) -> PromptInputs:
        return self.recorder.up_to_date(self._current_user(), inputs)

    def _ask(self, admitted: AdmittedTurn, step: int, prompt: Prompt) -> Finish:
        profile, model, session = admitted.profile, admitted.profile.model, self.session
        overrides, begun = admitted.options.overrides, admitted.options.begun
        if step > admitted.options.first_step:  # a model that had to call a tool in every step could never answer
            overrides, begun = replace(overrides, tool_choice=None), ""
        # It tells the server which requests share a prefix, and nothing about the user.
        cache_key = digest(f"{session.key} {session.created_at}" if session.key else profile.name)[:32]
        generator = ReplyGenerator(
            profile, admitted.assembler, overrides, admitted.schema, self.cancellation, self._up_to_date, cache_key
        )
        # The prompts of a model that has failed at this step are dropped.
        earlier, self._generator = self._earlier_prompts if step == self._step else self.prompts, None
        self._earlier_prompts, self._generator, self._step, self._has_output = earlier, generator, step, False
        max_chars, held = model.max_reply_chars - len(self.turn.reply), list[tuple[OutputKind, str]]()

        def hold(kind: OutputKind, text: str) -> None:
            """Reasoning passes, since plain users of a profile with such a hook never see it."""
            self._append(kind, text if kind == "reasoning" else "")
            held.extend([(kind, text)] if text and kind != "reasoning" else [])

        self.cancellation.restart_clock(model.settings.timeout_seconds)
        try:
            with self._context.schedulers[model.key].user_turn(lambda: not (self._has_output or self.final)):
                finish = generator.generate(prompt, hold if profile.after_reply else self._append, max_chars, begun)
        finally:
            self._unsaved += [model.spending(profile.name, "turn", usage) for usage in generator.usages]
            if generator.prompts:
                self._note_prompts(admitted, generator)
        return self._release(profile.after_reply, held, finish, max_chars) if profile.after_reply and held else finish

    def _note_prompts(self, admitted: AdmittedTurn, generator: ReplyGenerator) -> None:
        was_refused = generator.gave_up_history or bool(self._answering and self._omitted and self._omitted.by_server)
        omitted = omitted_from(generator.prompts[-1], self._history, generator.tokens_read)
        self._omitted = omitted + Omitted(by_server=was_refused)
        if not (self._answering and self._answering.profile is admitted.profile):
            self._answering, self._base = admitted, generator.prompts[0]

    def _release(self, hook: Hook, held: list[tuple[OutputKind, str]], finish: Finish, max_chars: int) -> Finish:
        """Add what the `after_reply` hook leaves of a step's text. If it blocks, the step's calls are not made either.

        Until now the text was only in `held`. So if a step is cut short, none of it is shown or stored.
        """
        kind, session = held[-1][0], self.session
        text = reply_of([TextPart(piece, is_commentary=its_kind == "commentary") for its_kind, piece in held])
        session_id = session.id if session.key else None
        call = HookCall(
            "after_reply", text, self._current_user(), session_id, self.turn.profile, session.backend_metadata
        )
        match hook.run(call, self.cancellation):
            case Block(notice):
                text = notice or self._context.wording.say("reply_withheld", session_id, self.turn.message)
                kind, finish = "text", Finish("content_filter")
            case Replace(replacement):
                text = replacement[: max(0, max_chars)]
        self._append(kind, text)
        return finish

    def _append(self, kind: OutputKind, text: str) -> None:
        """Add to the last part, or begin one. Empty text records that the model has started."""
        self._has_output = True
        if not text:
            return
        content, is_commentary = self.content, kind == "commentary"
        new = TextPart(text, "text" if kind == "commentary" else kind, self._step, is_commentary=is_commentary)
        last = content[-1] if content else None
        if isinstance(last, TextPart) and (last.type, last.paragraph) == (new.type, new.paragraph):
            self.content = (*content[:-1], TextPart(last.text + text, new.type, new.step, is_commentary=is_commentary))
        elif kind != "reasoning":
            if self._first_token_ms is None:
                self._first_token_ms = round(1000 * (time.monotonic() - self._began))
            self.content = (*content, new)
        elif text.strip() and len(content) - len(self.turn.content) < MAX_TEXT_PARTS_PER_STEP:
            self.content = (*content, replace(new, text=text.lstrip()))
        if self._reader_signals:
            self._wake_readers()

    def _wake_readers(self) -> None:
        for signal in tuple(self._reader_signals):
            if signal.locked():
                with suppress(RuntimeError):
                    signal.release()


def _candidates(asked: AdmittedTurn, current: AdmittedTurn) -> Iterator[AdmittedTurn]:
    """The turn as it is for each model in order. The `current` one, which took the step before, comes first.

    A model that keeps failing comes last, so it is tried only if no other answers.
    """
    if not asked.profile.fallbacks:
        yield asked
        return
    passed_over = []
    fallbacks = (it for it in asked.profile.fallbacks if _suits(it, asked))
    for profile in dict.fromkeys([current.profile, asked.profile, *fallbacks]):
        if profile.model.health.take_chance():
            yield asked.with_profile(profile)
        else:
            passed_over.append(profile)
    yield from map(asked.with_profile, passed_over)


def _suits(profile: Profile, asked: AdmittedTurn) -> bool:
    """Whether the model takes all that the turn has. One without the tools or the image could only make things up."""
    model, has_image = profile.model.settings, any(file.is_image for file in files_of(asked.question.content))
    is_able = (model.takes_tools or not asked.tools) and (model.takes_images or not has_image)
    return is_able and not unsupported_parameter(profile, asked.options.overrides)


def _with_new_calls_failed(content: Content, before: Content) -> Content:
    """A call is started only once its commit is confirmed, so those that `before` lacks have not run."""
    known = {call.id for call in calls_of(before)}
    for call in open_calls(content):
        if call.state == "running" and call.id not in known:
            content = with_result(content, call, "failed", "The call was not run, as the database was not available.")
    return content
