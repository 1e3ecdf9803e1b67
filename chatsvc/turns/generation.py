"""Gets the model's answer for one step of a turn, in as many requests as that takes."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from chatsvc import metrics
from chatsvc.concurrency import Cancellation
from chatsvc.domain.errors import MessageTooLong, ModelError, StorageUnavailable
from chatsvc.domain.parts import OutputKind
from chatsvc.domain.quotes import ERASED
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
from chatsvc.prompts.reply_schema import SchemaViolation, check_reply
from chatsvc.turns.concessions import Concessions, Request
from chatsvc.turns.growing_reply import GrowingReply

MIN_CONTINUED_CHARS = 200

MISSED_SCHEMA = "The model's reply missed the"


class _QuotesErasedText(Exception):
    pass


class ReplyGenerator:
    """Generates one answer: a reply, tool calls, or both.

    It tries other versions of a request that is refused, continues a reply that was cut off, and asks for a
    correction of one that misses its schema. `prompts` and `usages` are always up to date, even if it fails.
    """

    def __init__(
        self,
        profile: Profile,
        assembler: Assembler,
        overrides: TurnOverrides,
        schema: JsonSchema | None,
        cancellation: Cancellation,
        up_to_date: Callable[[PromptInputs], PromptInputs] = lambda inputs: inputs,
        cache_key: str | None = None,
    ) -> None:
        self._up_to_date = up_to_date
        self._has_sent = False
        self._profile = profile
        self._assembler = assembler
        self._schema = schema
        reply_tokens = overrides.reply_tokens or profile.sizes.reply
        self._concessions = Concessions(profile, assembler, reply_tokens, overrides.reply_tokens is not None)
        self._sampling = Sampling(
            reply_tokens,
            profile.settings.temperature if overrides.temperature is None else overrides.temperature,
            overrides.top_p,
            schema.source if schema else None,
            overrides.stop or (),
            overrides.parameters or {},
            overrides.tool_choice == "required" and (overrides.required_tool or True),
            overrides.parallel_tool_calls,
            cache_key,
        )
        rules = profile.model.chat_format.reply_rules
        self._reply_rules = replace(rules, callers_stop=tuple(overrides.stop)) if overrides.stop else rules
        self._cancellation = cancellation
        self.prompts: tuple[Prompt, ...] = ()
        self.usages: list[Usage] = []  # one for each request, since a price can depend on a request's size
        self.gave_up_history = False  # because the server refused a prompt
        self.tokens_read: int | None = None  # set if the server cut the last prompt to this size

    def generate(self, prompt: Prompt, emit: Emit, max_chars: int, begun: str = "") -> Finish:
        """Pass the reasoning and up to `max_chars` of reply to `emit`. Raises ModelError, ModelTimeout or Cancelled.

        The reply starts with `begun`, which the model wrote earlier, and which is emitted with its first new text.
        """
        if self._schema:
            return self._generate_json(self._schema, prompt, emit, max_chars)
        reply, finish = self._generate_text(prompt, emit, max_chars, begun)
        self._require_no_call_as_text(reply, finish, prompt)
        return finish

    def _generate_json(self, schema: JsonSchema, prompt: Prompt, emit: Emit, max_chars: int) -> Finish:
        """Emit no reply until it is valid, because text that has been sent cannot be taken back.

        Commentary and text beside tool calls are dropped, since they would spoil the JSON. A refusal is passed on.
        """
        has_refused = False

        def hold_back(kind: OutputKind, text: str) -> None:
            nonlocal has_refused
            has_refused = has_refused or kind == "refusal"
            emit(kind, "" if kind in ("text", "commentary") else text)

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
        raise ModelError(f"{MISSED_SCHEMA} {owner}'s JSON schema twice: {result.rule}.")

    def _generate_text(self, prompt: Prompt, emit: Emit, max_chars: int, begun: str = "") -> tuple[str, Finish]:
        """Get a reply, and ask for up to `continuations` more pieces of it while it is cut off."""
        reply, extractor = GrowingReply(emit, max_chars, begun), ReplyExtractor(self._reply_rules)
        if begun:
            extractor.go_on_after_text()
            prompt = self._continuing(prompt, reply.ask_for_more(prompt, ""))
        allowance = self._profile.model.reasoning.tokens
        finish = self._call_model(prompt, extractor, reply.add)
        if finish.reason == "length" and not reply.has_output and self._has_more_for_reasoning(allowance):
            self.prompts = self.prompts[:-1]
            finish = self._call_model(prompt, extractor, reply.add)
        for _ in range(self._profile.settings.continuations):
            reply.end_piece()
            if finish.reason != "length" or finish.calls or reply.room <= 0 or not reply.text:
                break
            follow_up = reply.ask_for_more(prompt, extractor.held)
            if not (continuation := self._follow_up_prompt(follow_up)):
                break
            if follow_up.request:
                extractor.restart()
            try:
                finish = self._call_model(continuation, extractor, reply.add)
            except ModelError as error:
                # The text so far is still a usable reply, and is reported as cut off.
                log.warning("continuation_failed", cause=error.message)
                break
        rest = extractor.finish(cut_off=finish.reason != "stop")
        reply.add("reasoning", extractor.take_reasoning())
        reply.add("text", rest)
        reply.end()
        reason = "length" if reply.room < 0 else finish.reason
        # The arguments of a call that was cut off may parse, and still not be what the model meant.
        may_call = reason == "stop" and prompt.format.tools
        return reply.text, replace(finish, reason=reason, calls=finish.calls if may_call else ())

    def _continuing(self, prompt: Prompt, follow_up: FollowUp) -> Prompt:
        """A reply that has outgrown the window is continued from its end."""
        while len(follow_up.reply) > MIN_CONTINUED_CHARS:
            with suppress(MessageTooLong):
                return self._assembler.reassemble(replace(prompt.inputs, follow_up=follow_up))
            follow_up = replace(follow_up, reply=follow_up.reply[len(follow_up.reply) // 3 :])
        return self._assembler.reassemble(replace(prompt.inputs, follow_up=follow_up))

    def _has_more_for_reasoning(self, before: int) -> bool:
        """Whether the model has just turned out to reason, so that the same request would get an allowance for it."""
        return self._profile.model.reasoning.tokens > before and not self._concessions.is_cap_fixed

    def _require_no_call_as_text(self, reply: str, finish: Finish, prompt: Prompt) -> None:
        """Such text is never run, since a model may only be quoting it. But it is no answer either."""
        if finish.calls or not prompt.format.tools:
            return
        names = f"(?:{'|'.join(re.escape(tool.name) for tool in prompt.format.tools)})"
        for shape in self._profile.model.known.calls_as_text.values():
            if re.fullmatch(shape.pattern.replace("{name}", names), reply, shape.flags):
                raise ModelError(
                    "The model wrote a tool call as text, so the tool was not run. Its server may need a parser for "
                    "this model's calls; `chatsvc doctor` tests that."
                )

    def _call_model(self, prompt: Prompt, extractor: ReplyExtractor, emit: Emit) -> Finish:
        """Send a prompt, and then other versions of the request for as long as the server refuses them."""
        model, earlier = self._profile.model, self.prompts
        request = first = self._concessions.first(prompt)
        versions: Iterator[Request] | None = None
        refusal: PromptRefused | None = None
        while True:
            self.prompts = (*earlier, self._for_the_record(request.prompt))
            call = ModelCall(model, request.prompt, self._sampling_of(request))
            try:
                with self._cancellation.requiring(partial(self._require_nothing_erased, request.prompt.inputs)):
                    finish = call.stream(self._cancellation, extractor, emit)
            except _QuotesErasedText:
                assembler = replace(self._assembler, budget=request.prompt.budget)
                request = replace(request, prompt=assembler.reassemble(self._up_to_date(request.prompt.inputs)))
            except PromptRefused as error:
                # An overflow may show only once the server has no other objection.
                if not (versions and type(error) in (type(refusal), PromptRefused)):
                    versions, refusal = self._concessions.after(request, error), error
                if call.usage.total or not (retry := next(versions, None)):
                    raise
                event = "prompt_refused_as_too_long" if isinstance(error, PromptTooLong) else "prompt_refused"
                log.warning(event, tokens=request.prompt.tokens, retry_tokens=retry.prompt.tokens)
                if retry.lacks_history:
                    metrics.truncations.labels("overflow").inc()
                request = retry
            else:
                if refusal and not isinstance(refusal, PromptTooLong) and request.allowance < first.allowance:
                    self._note_allowance(request, first)
                self.gave_up_history = self.gave_up_history or request.lacks_history
                self.tokens_read = call.usage.prompt_tokens if call.was_truncated else None
                return finish
            finally:
                self.usages += [call.usage] if call.usage.total else []

    def _sampling_of(self, request: Request) -> Sampling:
        cache_key = self._sampling.cache_key if request.asks_for_caching else None
        return replace(self._sampling, max_tokens=request.reply_tokens + request.allowance, cache_key=cache_key)

    def _note_allowance(self, accepted: Request, first: Request) -> None:
        if accepted.prompt is first.prompt:
            room = self._concessions.room_after(first.prompt, first.reply_tokens)
            self._profile.model.reasoning.note_accepted(accepted.allowance, room)

    def _require_nothing_erased(self, inputs: PromptInputs) -> None:
        """A step's first request has only just been built. Any other may quote what has been erased since."""
        is_later, self._has_sent = self._has_sent, True
        with suppress(StorageUnavailable):
            if is_later and self._up_to_date(inputs) is not inputs:
                raise _QuotesErasedText

    def _for_the_record(self, prompt: Prompt) -> Prompt:
        """A follow-up quotes the reply so far, which must not be stored if a hook has yet to check it."""
        if not ((follow_up := prompt.inputs.follow_up) and self._profile.after_reply):
            return prompt
        return replace(prompt, inputs=replace(prompt.inputs, follow_up=replace(follow_up, reply=ERASED)))

    def _follow_up_prompt(self, follow_up: FollowUp) -> Prompt | None:
        first = self.prompts[0]
        try:
            return replace(self._assembler, budget=first.budget).reassemble(replace(first.inputs, follow_up=follow_up))
        except MessageTooLong:
            return None
