"""The fourth step of a turn: getting one reply from the model, in as many requests as that takes."""

from collections.abc import Callable
from dataclasses import replace

from chatsvc import metrics
from chatsvc.concurrency import Cancellation
from chatsvc.domain.errors import MessageTooLong, ModelError
from chatsvc.domain.requests import TurnOverrides
from chatsvc.domain.turns import FinishReason, Usage
from chatsvc.logs import log
from chatsvc.models.backend import PromptTooLong, Sampling
from chatsvc.models.call import ModelCall
from chatsvc.profiles import Profile
from chatsvc.prompts.assembly import Assembler, Prompt
from chatsvc.prompts.extraction import ReplyExtractor
from chatsvc.prompts.inputs import FollowUp, History, PromptInputs
from chatsvc.prompts.reply_schema import ReplySchema

OVERFLOW_RETRIES = 3
OVERFLOW_SHRINK = 0.7
CONTINUE = "Your reply was cut off. Go on from exactly where it ends, without repeating or introducing anything."


class ReplyGenerator:
    """Generates one reply.

    It retries with less history if the prompt is too long, continues a reply that was cut off, and asks for a
    correction of one that misses its schema. `prompts` and `usage` are always up to date, even if it fails.
    """

    def __init__(self, profile: Profile, assembler: Assembler, overrides: TurnOverrides) -> None:
        self._profile = profile
        self._assembler = assembler
        self._sampling = Sampling(
            overrides.reply_tokens or profile.reply_tokens,
            profile.settings.temperature if overrides.temperature is None else overrides.temperature,
            overrides.top_p,
            profile.settings.reply_schema,
        )
        self.cancellation = Cancellation(profile.model.settings.timeout_seconds)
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

        def collect(text: str) -> None:
            pieces.append(text)
            emit(text)

        reason = self._call_model(prompt, extractor, collect)
        for _ in range(self._profile.settings.continuations):
            if reason != "length" or not (so_far := "".join(pieces)):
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
        collect(extractor.finish())
        return "".join(pieces), reason

    def _call_model(self, prompt: Prompt, extractor: ReplyExtractor, emit: Callable[[str], None]) -> FinishReason:
        """Send a prompt, and shorter versions of it for as long as the server finds it too long."""
        earlier, retries = self.prompts, OVERFLOW_RETRIES
        while True:
            self.prompts = (*earlier, prompt)
            call = ModelCall(self._profile.model, prompt, self._sampling)
            try:
                return call.stream(self.cancellation, extractor, emit)
            except PromptTooLong:
                if call.usage.total or not retries or not (shorter := self._shorter_prompt(prompt)):
                    raise
                log.warning("prompt_refused_as_too_long", tokens=prompt.tokens, retry_tokens=shorter.tokens)
                metrics.truncations.labels("overflow").inc()
                prompt, retries = shorter, retries - 1
            finally:
                self.usage += call.usage

    def _shorter_prompt(self, prompt: Prompt) -> Prompt | None:
        required = prompt.breakdown.system + prompt.breakdown.message
        if prompt.tokens <= required:
            return None
        self._assembler = replace(self._assembler, budget=max(required, int(prompt.tokens * OVERFLOW_SHRINK)))
        return self._reassemble(prompt, prompt.inputs.follow_up)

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
