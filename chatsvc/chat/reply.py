"""Gets one reply from the model, in as many requests as that takes."""

from collections.abc import Callable
from dataclasses import replace

from chatsvc import metrics
from chatsvc.chat.events import Steering
from chatsvc.chat.profiles import Profile
from chatsvc.chat.structured import ReplySchema
from chatsvc.domain import FinishReason, Usage
from chatsvc.errors import MessageTooLong, ModelError
from chatsvc.logs import log
from chatsvc.models.backend import Control, PromptTooLong, Sampling
from chatsvc.models.call import Call
from chatsvc.prompts.assembly import Assembler, History, Prompt
from chatsvc.prompts.extraction import ReplyExtractor
from chatsvc.prompts.frame import FollowUp

OVERFLOW_RETRIES = 3
OVERFLOW_SHRINK = 0.7
CONTINUE = "Your reply was cut off. Go on from exactly where it ends, without repeating or introducing anything."


class ReplyWriter:
    """Retries with less history, continues a reply that was cut off, and corrects one that misses its schema.

    `prompts` and `usage` are kept up to date throughout, so they hold whether or not the reply succeeds.
    """

    def __init__(self, profile: Profile, assembler: Assembler, steering: Steering, control: Control) -> None:
        self._profile = profile
        self._assembler = assembler
        self._control = control
        self._sampling = Sampling(
            steering.reply_tokens or profile.reply_tokens,
            profile.settings.temperature if steering.temperature is None else steering.temperature,
            steering.top_p,
            profile.settings.reply_schema,
        )
        self.prompts: tuple[Prompt, ...] = ()
        self.usage = Usage()

    def write(self, prompt: Prompt, emit: Callable[[str], None]) -> FinishReason:
        if self._profile.schema:
            return self._structured(self._profile.schema, prompt, emit)
        return self._continued(prompt, emit)[1]

    def _structured(self, schema: ReplySchema, prompt: Prompt, emit: Callable[[str], None]) -> FinishReason:
        """Nothing is shown until it is valid, as text that has gone out cannot be taken back."""
        draft, _ = self._continued(prompt, lambda _: emit(""))
        result = schema.check(draft)
        if not isinstance(result, str):
            # With no draft to show, or no room for it, the same question is simply asked again.
            again = self._follow_up(FollowUp(draft, result.correction)) if draft else None
            result = schema.check(self._continued(again or self.prompts[0], lambda _: emit(""))[0])
        if not isinstance(result, str):
            raise ModelError(f"The model's reply missed the profile's JSON schema twice: {result.rule}.")
        emit(result)
        return "stop"

    def _continued(self, prompt: Prompt, emit: Callable[[str], None]) -> tuple[str, FinishReason]:
        extractor, pieces = ReplyExtractor(self._profile.model.dialect.rules), list[str]()

        def take(text: str) -> None:
            pieces.append(text)
            emit(text)

        reason = self._ask(prompt, extractor, take)
        for _ in range(self._profile.settings.continuations):
            if reason != "length" or not (so_far := "".join(pieces)):
                break
            request = CONTINUE if prompt.text is None else None
            if not (further := self._follow_up(FollowUp(so_far + extractor.held, request))):
                break
            if request:
                extractor.restart()
            try:
                reason = self._ask(further, extractor, take)
            except ModelError as error:
                # What there is stays a usable reply, and is reported as cut off.
                log.warning("continuation_failed", cause=error.message)
                break
        take(extractor.finish())
        return "".join(pieces), reason

    def _ask(self, prompt: Prompt, extractor: ReplyExtractor, emit: Callable[[str], None]) -> FinishReason:
        earlier, retries = self.prompts, OVERFLOW_RETRIES
        while True:
            self.prompts = (*earlier, prompt)
            call = Call(self._profile.model, prompt, self._sampling)
            try:
                return call.run(self._control, extractor, emit)
            except PromptTooLong:
                if call.usage.total or not retries or not (smaller := self._smaller(prompt)):
                    raise
                log.warning("prompt_refused_as_too_long", tokens=prompt.tokens, retry_tokens=smaller.tokens)
                metrics.truncations.labels("overflow").inc()
                prompt, retries = smaller, retries - 1
            finally:
                self.usage += call.usage

    def _smaller(self, prompt: Prompt) -> Prompt | None:
        least = prompt.breakdown.system + prompt.breakdown.message
        if prompt.tokens <= least:
            return None
        self._assembler = replace(self._assembler, budget=max(least, int(prompt.tokens * OVERFLOW_SHRINK)))
        return self._reassembled(prompt, prompt.parts.follow_up)

    def _follow_up(self, follow_up: FollowUp) -> Prompt | None:
        try:
            return self._reassembled(self.prompts[0], follow_up)
        except MessageTooLong:
            return None

    def _reassembled(self, prompt: Prompt, follow_up: FollowUp | None) -> Prompt:
        parts = prompt.parts
        question = replace(parts, summary=None, window=(), passages=(), follow_up=follow_up)
        return self._assembler.assemble(question, History(1, parts.window, parts.summary), lambda _: parts.passages)
