"""Gets one step's answer: it builds the prompt, and asks the profile's model or else its fallbacks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from chatsvc import metrics
from chatsvc.domain.errors import ChatError, MessageTooLong, ModelError, ModelTimeout
from chatsvc.domain.spending import Spending
from chatsvc.domain.text import digest
from chatsvc.domain.turns import Omitted, Usage
from chatsvc.logs import log
from chatsvc.memory.summary_scheduler import SummaryScheduler
from chatsvc.models.backend import Finish
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.inputs import History, PromptInputs
from chatsvc.prompts.omissions import omitted_from
from chatsvc.storage.history import HistoryStore
from chatsvc.turns.admission import AdmittedTurn
from chatsvc.turns.fallback import candidates
from chatsvc.turns.generation import ReplyGenerator
from chatsvc.turns.held_reply import HeldReply
from chatsvc.turns.live import LiveTurn


class FirstPrompt(NamedTuple):
    """The first prompt that a model was sent in this run, and the turn as it is for that model."""

    admitted: AdmittedTurn
    prompt: Prompt


@dataclass
class StepAnswerer:
    """Serves one run of one turn. Memory is consulted once: later prompts keep the first one's history, if it fits."""

    live: LiveTurn
    asked: AdmittedTurn
    # Takes the turn, the question and the number of the turn that it replaces. It also gives the history that it used.
    build_prompt: Callable[[AdmittedTurn, PromptInputs, int | None], tuple[History, Prompt]]
    history_store: HistoryStore
    schedulers: Mapping[str, SummaryScheduler]
    history: History = field(default_factory=History, init=False)
    first: FirstPrompt | None = field(default=None, init=False)  # of the model that was asked last
    spent: list[Spending] = field(default_factory=list, init=False)
    charged: int = field(default=0, init=False)  # how many entries of `spent` are in the ledger
    omitted: Omitted | None = field(default=None, init=False)  # from the last prompt
    _built: Prompt | None = field(default=None, init=False)

    @property
    def current(self) -> AdmittedTurn:
        """The turn as it is for the model that was asked last."""
        return self.first.admitted if self.first else self.asked

    @property
    def usage(self) -> Usage:
        """The tokens of this run so far."""
        return sum((it.usage for it in self.spent), Usage())

    @property
    def uncharged(self) -> list[Spending]:
        """What the turn's next write is to add to the ledger."""
        return self.spent[self.charged :]

    def answer(self, step: int, *, must_answer: bool) -> Finish:
        """Add a model's answer to the live turn. If every model fails, it raises the first one's error."""
        before, errors = self.live.content, list[ChatError]()
        base = self.first.prompt if self.first else None
        for admitted in candidates(self.asked, self.current):
            try:
                prompt = self._prompt(admitted, base or self._built, must_answer=must_answer)
            except MessageTooLong as error:
                errors.append(error)
                continue
            if admitted.profile is not self.asked.profile:
                metrics.fallbacks.labels(admitted.profile.model.name).inc()
            try:
                return self._ask(admitted, step, prompt)
            except (ModelError, ModelTimeout) as error:
                if self.live.content != before:
                    raise
                errors.append(error)
                if self.asked.profile.fallbacks:
                    log.warning("model_failed", model=admitted.profile.model.key, cause=error.message)
        raise next((it for it in errors if not isinstance(it, MessageTooLong)), errors[0])

    def _prompt(self, admitted: AdmittedTurn, base: Prompt | None, *, must_answer: bool) -> Prompt:
        live, turn = self.live, self.live.turn
        if base:
            inputs = self._without_erased(base.inputs)
            if base.format.model != admitted.profile.model.identity:
                counted = [replace(it, tokens=admitted.profile.count_tokens(it)) for it in inputs.window]
                inputs = replace(inputs, window=counted)
            return admitted.assembler.reassemble(
                replace(inputs, content=live.content, must_answer=must_answer, follow_up=None)
            )
        question = admitted.question
        if turn.used_tools or must_answer:
            question = replace(question, content=live.content, must_answer=must_answer)
        replaces = None if turn.used_tools else turn.replaces  # an edit takes effect with its first call
        self.history, self._built = self.build_prompt(admitted, question, replaces)
        return self._built

    def _without_erased(self, inputs: PromptInputs) -> PromptInputs:
        return self.history_store.without_erased(self.live.current_user(), inputs)

    def _ask(self, admitted: AdmittedTurn, step: int, prompt: Prompt) -> Finish:
        live, profile, model = self.live, admitted.profile, admitted.profile.model
        overrides, begun = admitted.options.overrides, admitted.options.begun
        if step > admitted.options.first_step:  # a model that had to call a tool in every step could never answer
            overrides, begun = replace(overrides, tool_choice=None), ""
        # It tells the server which requests share a prefix, and nothing about the user.
        cache_key = digest(f"{live.session.key} {live.session.created_at}" if live.session.key else profile.name)[:32]
        generator = ReplyGenerator(
            profile, admitted.assembler, overrides, admitted.schema, live.cancellation, self._without_erased, cache_key
        )
        max_chars = model.max_reply_chars - len(live.turn.reply)
        held = HeldReply(live, profile.after_reply, max_chars) if profile.after_reply else None
        live.begin_step(step, generator)
        live.cancellation.restart_clock(model.settings.timeout_seconds)
        try:
            with self.schedulers[model.key].user_turn(live.is_waiting):
                finish = generator.generate(prompt, held.hold if held else live.append, max_chars, begun)
        finally:
            self.spent.append(model.spending(profile.name, "turn", generator.usage))
            if generator.prompts:
                self._note_prompts(admitted, generator)
        return held.release(finish) if held else finish

    def _note_prompts(self, admitted: AdmittedTurn, generator: ReplyGenerator) -> None:
        was_refused = generator.gave_up_history or bool(self.omitted and self.omitted.by_server)
        omitted = omitted_from(generator.prompts[-1], self.history, generator.tokens_read)
        self.omitted = omitted + Omitted(by_server=was_refused)
        if not (self.first and self.first.admitted.profile is admitted.profile):
            self.first = FirstPrompt(admitted, generator.prompts[0])
