"""The fourth step of a turn: getting one reply from the model, in as many requests as that takes."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from chatsvc import metrics
from chatsvc.concurrency import Cancellation
from chatsvc.domain.errors import MessageTooLong, ModelError
from chatsvc.domain.requests import TurnOverrides
from chatsvc.domain.turns import FinishReason, Usage
from chatsvc.logs import log
from chatsvc.models.backend import PromptRefused, PromptTooLong, Sampling
from chatsvc.models.call import ModelCall
from chatsvc.profiles import Profile
from chatsvc.prompts.assembly import Assembler, Prompt
from chatsvc.prompts.extraction import ReplyExtractor
from chatsvc.prompts.inputs import FollowUp, History, PromptInputs
from chatsvc.prompts.reply_schema import ReplySchema

# When a prompt is refused, it is tried again with these shares of its history. The last try has none at all.
HISTORY_SHARES = (0.7, 0.3, 0)
CONTINUE = "Your reply was cut off. Go on from exactly where it ends, without repeating or introducing anything."


class ReplyGenerator:
    """Generates one reply.

    It retries with less history if the prompt is refused, continues a reply that was cut off, and asks for a
    correction of one that misses its schema. `prompts` and `usage` are always up to date, even if it fails.
    """

    def __init__(
        self, profile: Profile, assembler: Assembler, overrides: TurnOverrides, cancellation: Cancellation
    ) -> None:
        self._profile = profile
        self._assembler = assembler
        self._sampling = Sampling(
            overrides.reply_tokens or profile.reply_tokens,
            profile.settings.temperature if overrides.temperature is None else overrides.temperature,
            overrides.top_p,
            profile.settings.reply_schema,
        )
        self._cap_includes_reasoning = overrides.reply_tokens is not None
        self.cancellation = cancellation
        self.prompts: tuple[Prompt, ...] = ()
        self.usage = Usage()

    def generate(self, prompt: Prompt, emit: Callable[[str], None]) -> FinishReason:
        """Pass the reply to `emit` piece by piece. Raises ModelError, ModelTimeout or Cancelled."""
        if self._profile.schema:
            return self._generate_json(self._profile.schema, prompt, emit)
        return self._generate_text(prompt, emit)[1]

    def _generate_json(self, schema: ReplySchema, prompt: Prompt, emit: Callable[[str], None]) -> FinishReason:
        """Emit nothing until the reply is valid, because text that has been sent cannot be taken back."""
        draft, _ = self._generate_text(prompt, lambda _: emit(""))
        result = schema.check(draft)
        if not isinstance(result, str):
            # If there is no draft to correct, or no room for it, the same question is asked again.
            correction = self._follow_up_prompt(FollowUp(draft, result.correction)) if draft else None
            result = schema.check(self._generate_text(correction or self.prompts[0], lambda _: emit(""))[0])
        if not isinstance(result, str):
            raise ModelError(f"The model's reply missed the profile's JSON schema twice: {result.rule}.")
        emit(result)
        return "stop"

    def _generate_text(self, prompt: Prompt, emit: Callable[[str], None]) -> tuple[str, FinishReason]:
        """Get a reply, and ask for up to `continuations` more pieces of it while it is cut off."""
        extractor, pieces = ReplyExtractor(self._profile.model.chat_format.reply_rules), list[str]()
        room = self._profile.model.max_reply_chars

        def collect(text: str) -> None:
            nonlocal room
            pieces.append(kept := text[: max(0, room)])
            room -= len(text)
            emit(kept)

        reason = self._call_model(prompt, extractor, collect)
        for _ in range(self._profile.settings.continuations):
            if reason != "length" or room <= 0 or not (so_far := "".join(pieces)):
                break
            request = CONTINUE if prompt.text is None else None
            if not (continuation := self._follow_up_prompt(FollowUp(so_far + extractor.held, request))):
                break
            if request:
                extractor.restart()
            try:
                reason = self._call_model(continuation, extractor, collect)
            except ModelError as error:
                # The text so far is still a usable reply, and is reported as cut off.
                log.warning("continuation_failed", cause=error.message)
                break
        collect(extractor.finish(cut_off=reason != "stop"))
        return "".join(pieces), "length" if room < 0 else reason

    def _call_model(self, first: Prompt, extractor: ReplyExtractor, emit: Callable[[str], None]) -> FinishReason:
        """Send a prompt, and then smaller requests for as long as the server refuses them."""
        model, earlier = self._profile.model, self.prompts
        attempts = self._attempts(first)
        prompt, allowance = next(attempts)
        refusal: PromptRefused | None = None
        while True:
            self.prompts = (*earlier, prompt)
            call = ModelCall(model, prompt, replace(self._sampling, max_tokens=self._sampling.max_tokens + allowance))
            try:
                reason = call.stream(self.cancellation, extractor, emit)
            except PromptRefused as error:
                if call.usage.total or not (retry := next(attempts, None)):
                    raise
                refusal = error
                event = "prompt_refused_as_too_long" if isinstance(refusal, PromptTooLong) else "prompt_refused"
                log.warning(event, tokens=prompt.tokens, retry_tokens=retry[0].tokens)
                if retry[0] is not prompt:
                    metrics.truncations.labels("overflow").inc()
                prompt, allowance = retry
            else:
                if refusal and not isinstance(refusal, PromptTooLong) and prompt is first:
                    model.reasoning.note_accepted(allowance, self._room_after(first))
                return reason
            finally:
                self.usage += call.usage

    def _attempts(self, first: Prompt) -> Iterator[tuple[Prompt, int]]:
        """The prompts to try, each with its allowance for reasoning. The allowance is cut before the history is."""
        yield from ((first, allowance) for allowance in self._allowances(first))
        required, last_tokens = first.breakdown.system + first.breakdown.message, first.tokens
        for share in HISTORY_SHARES:
            self._assembler = replace(self._assembler, budget=required + int(share * (first.tokens - required)))
            prompt = self._reassemble(first, first.inputs.follow_up)
            if prompt.tokens < last_tokens:
                last_tokens, allowances = prompt.tokens, self._allowances(prompt)
                yield prompt, min(filter(None, allowances), default=0)

    def _allowances(self, prompt: Prompt) -> list[int]:
        return [0] if self._cap_includes_reasoning else self._profile.model.reasoning.to_try(self._room_after(prompt))

    def _room_after(self, prompt: Prompt) -> int:
        return self._profile.model.context_tokens - prompt.tokens - self._sampling.max_tokens

    def _follow_up_prompt(self, follow_up: FollowUp) -> Prompt | None:
        try:
            return self._reassemble(self.prompts[0], follow_up)
        except MessageTooLong:
            return None

    def _reassemble(self, prompt: Prompt, follow_up: FollowUp | None) -> Prompt:
        inputs = prompt.inputs
        question = PromptInputs(inputs.message, inputs.opening, follow_up=follow_up)
        plan = self._assembler.plan(question, History(1, inputs.window, inputs.summary))
        return self._assembler.assemble(plan, inputs.passages)
