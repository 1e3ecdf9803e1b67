"""Gets the model's answer for one step of a turn, in as many requests as that takes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from chatsvc import metrics
from chatsvc.concurrency import Cancellation
from chatsvc.domain.errors import MessageTooLong, ModelError, StorageUnavailable
from chatsvc.domain.parts import TextKind
from chatsvc.domain.requests import TurnOverrides
from chatsvc.domain.turns import Usage
from chatsvc.logs import log
from chatsvc.models.backend import Finish, PromptRefused, PromptTooLong, Sampling
from chatsvc.models.call import Emit, ModelCall
from chatsvc.profiles import Profile
from chatsvc.prompts.assembly import Assembler, Prompt
from chatsvc.prompts.extraction import ReplyExtractor
from chatsvc.prompts.inputs import FollowUp, PromptInputs
from chatsvc.prompts.json_schema import JsonSchema
from chatsvc.prompts.manifest import ERASED
from chatsvc.prompts.reply_schema import SchemaViolation, check_reply

# When a prompt is refused, it is tried again with these shares of its history. The last try has none at all.
HISTORY_SHARES = (0.7, 0.3, 0)
CONTINUE = "Your reply was cut off. Go on from exactly where it ends, without repeating or introducing anything."


class _QuotesErasedText(Exception):
    pass


class ReplyGenerator:
    """Generates one answer: a reply, tool calls, or both.

    It retries with less history if the prompt is refused, continues a reply that was cut off, and asks for a
    correction of one that misses its schema. `prompts` and `usage` are always up to date, even if it fails.
    """

    def __init__(
        self,
        profile: Profile,
        assembler: Assembler,
        overrides: TurnOverrides,
        schema: JsonSchema | None,
        cancellation: Cancellation,
        without_erased: Callable[[PromptInputs], PromptInputs] = lambda inputs: inputs,
    ) -> None:
        self._without_erased = without_erased
        self._has_sent = False
        self._profile = profile
        self._assembler = assembler
        self._schema = schema
        self._sampling = Sampling(
            overrides.reply_tokens or profile.reply_tokens,
            profile.settings.temperature if overrides.temperature is None else overrides.temperature,
            overrides.top_p,
            schema.source if schema else None,
            overrides.stop or (),
            overrides.parameters or {},
            overrides.tool_choice == "required" and (overrides.required_tool or True),
            overrides.parallel_tool_calls,
        )
        rules = profile.model.chat_format.reply_rules
        self._reply_rules = replace(rules, stop=(*rules.stop, *overrides.stop)) if overrides.stop else rules
        self._cap_includes_reasoning = overrides.reply_tokens is not None
        self._cancellation = cancellation
        self.prompts: tuple[Prompt, ...] = ()
        self.usage = Usage()

    def generate(self, prompt: Prompt, emit: Emit, max_chars: int) -> Finish:
        """Pass the reasoning and up to `max_chars` of reply to `emit`. Raises ModelError, ModelTimeout or Cancelled."""
        if self._schema:
            return self._generate_json(self._schema, prompt, emit, max_chars)
        return self._generate_text(prompt, emit, max_chars)[1]

    def _generate_json(self, schema: JsonSchema, prompt: Prompt, emit: Emit, max_chars: int) -> Finish:
        """Emit no reply until it is valid, because text that has been sent cannot be taken back.

        Text beside tool calls is dropped, since it would spoil the JSON. A refusal is passed on as it is.
        """
        has_refused = False

        def hold_back(kind: TextKind, text: str) -> None:
            nonlocal has_refused
            has_refused = has_refused or kind == "refusal"
            emit(kind, "" if kind == "text" else text)

        for is_last_try in (False, True):
            draft, finish = self._generate_text(prompt, hold_back, max_chars)
            if finish.calls or has_refused:
                return finish
            if isinstance(result := check_reply(draft, schema), str):
                emit("text", result)
                return replace(finish, reason="stop")
            if not is_last_try:
                # If there is no draft to correct, or no room for it, the same question is asked again.
                correction = self._follow_up_prompt(FollowUp(draft, result.correction)) if draft else None
                prompt = correction or self.prompts[0]
        assert isinstance(result, SchemaViolation)
        owner = "profile" if schema is self._profile.schema else "request"
        raise ModelError(f"The model's reply missed the {owner}'s JSON schema twice: {result.rule}.")

    def _generate_text(self, prompt: Prompt, emit: Emit, room: int) -> tuple[str, Finish]:
        """Get a reply, and ask for up to `continuations` more pieces of it while it is cut off."""
        extractor, pieces = ReplyExtractor(self._reply_rules), list[str]()

        def collect(kind: TextKind, text: str) -> None:
            nonlocal room
            if kind != "reasoning":
                text, room = text[: max(0, room)], room - len(text)
                pieces.append(text)
            emit(kind, text)

        finish = self._call_model(prompt, extractor, collect)
        for _ in range(self._profile.settings.continuations):
            if finish.reason != "length" or finish.calls or room <= 0 or not (so_far := "".join(pieces)):
                break
            request = CONTINUE if prompt.text is None else None
            if not (continuation := self._follow_up_prompt(FollowUp(so_far + extractor.held, request))):
                break
            if request:
                extractor.restart()
            try:
                finish = self._call_model(continuation, extractor, collect)
            except ModelError as error:
                # The text so far is still a usable reply, and is reported as cut off.
                log.warning("continuation_failed", cause=error.message)
                break
        rest = extractor.finish(cut_off=finish.reason != "stop")
        collect("reasoning", extractor.take_reasoning())
        collect("text", rest)
        reason = "length" if room < 0 else finish.reason
        # The arguments of a call that was cut off may parse, and still not be what the model meant.
        may_call = reason == "stop" and prompt.format.tools
        return "".join(pieces), replace(finish, reason=reason, calls=finish.calls if may_call else ())

    def _call_model(self, first: Prompt, extractor: ReplyExtractor, emit: Emit) -> Finish:
        """Send a prompt, and then smaller requests for as long as the server refuses them."""
        model, earlier = self._profile.model, self.prompts
        attempts = self._attempts(first)
        prompt, allowance = next(attempts)
        refusal: PromptRefused | None = None
        while True:
            self.prompts = (*earlier, self._for_the_record(prompt))
            call = ModelCall(model, prompt, replace(self._sampling, max_tokens=self._sampling.max_tokens + allowance))
            try:
                with self._cancellation.requiring(partial(self._require_nothing_erased, prompt.inputs)):
                    finish = call.stream(self._cancellation, extractor, emit)
            except _QuotesErasedText:
                prompt = self._assembler.reassemble(self._without_erased(prompt.inputs))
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
                return finish
            finally:
                self.usage += call.usage

    def _require_nothing_erased(self, inputs: PromptInputs) -> None:
        """A step's first request has only just been built. Any other may quote what has been erased since."""
        is_later, self._has_sent = self._has_sent, True
        with suppress(StorageUnavailable):
            if is_later and self._without_erased(inputs) is not inputs:
                raise _QuotesErasedText

    def _for_the_record(self, prompt: Prompt) -> Prompt:
        """A follow-up quotes the reply so far, which must not be stored if a hook has yet to check it."""
        if not ((follow_up := prompt.inputs.follow_up) and self._profile.after_reply):
            return prompt
        return replace(prompt, inputs=replace(prompt.inputs, follow_up=replace(follow_up, reply=ERASED)))

    def _attempts(self, first: Prompt) -> Iterator[tuple[Prompt, int]]:
        """The prompts to try, each with its allowance for reasoning. The allowance is cut before the history is."""
        yield from ((first, allowance) for allowance in self._allowances(first))
        required, last_tokens = first.breakdown.system + first.breakdown.message, first.tokens
        for share in HISTORY_SHARES:
            self._assembler = replace(self._assembler, budget=required + int(share * (first.tokens - required)))
            prompt = self._assembler.reassemble(first.inputs)
            if prompt.tokens < last_tokens:
                last_tokens, allowances = prompt.tokens, self._allowances(prompt)
                yield prompt, min(filter(None, allowances), default=0)

    def _allowances(self, prompt: Prompt) -> list[int]:
        return [0] if self._cap_includes_reasoning else self._profile.model.reasoning.to_try(self._room_after(prompt))

    def _room_after(self, prompt: Prompt) -> int:
        return self._profile.model.context_tokens - prompt.tokens - self._sampling.max_tokens

    def _follow_up_prompt(self, follow_up: FollowUp) -> Prompt | None:
        try:
            return self._assembler.reassemble(replace(self.prompts[0].inputs, follow_up=follow_up))
        except MessageTooLong:
            return None
