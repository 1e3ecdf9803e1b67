"""What to send in place of a request that the model's server has refused. History is the last thing to be given up."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from chatsvc.domain.errors import MessageTooLong
from chatsvc.domain.parts import files_of
from chatsvc.models.backend import ImagesRefused, PromptRefused, PromptTooLong
from chatsvc.profiles import Profile
from chatsvc.prompts.assembly import Assembler, Prompt
from chatsvc.prompts.inputs import RefusedReasoning

# The shares of its history with which a prompt is tried at last.
HISTORY_SHARES = (0.7, 0.3, 0)
# Nearly every model can write a reply of this many tokens.
MODEST_REPLY_TOKENS = 4096


@dataclass(frozen=True)
class Request:
    """One version of a request."""

    prompt: Prompt
    reply_tokens: int
    allowance: int  # for reasoning, on top of the reply
    asks_for_caching: bool = True
    lacks_history: bool = False  # it was refused with all that the budget had room for


@dataclass(frozen=True)
class Concessions:
    """Makes the versions of one step's requests. With `is_cap_fixed`, the caller has named the cap."""

    profile: Profile
    assembler: Assembler
    reply_tokens: int
    is_cap_fixed: bool

    def first(self, prompt: Prompt) -> Request:
        """The request as it should be."""
        request = Request(prompt, self.reply_tokens, self._allowances(prompt, self.reply_tokens)[0])
        return self._within_real_window(request)

    def after(self, refused: Request, refusal: PromptRefused) -> Iterator[Request]:
        """Yield the versions to try, each different from those before it."""
        tried = [refused]
        for request in self._versions(refused, refusal):
            if request.lacks_history and len(tried) == 1 and not isinstance(refusal, PromptTooLong):
                yield refused  # a gateway may pass on a passing fault as a refusal
            if not any(_is_same(request, it) for it in tried):
                tried.append(request)
                yield request

    def room_after(self, prompt: Prompt, reply_tokens: int) -> int:
        """What the prompt and the reply leave of the window."""
        return self.profile.model.context_tokens - prompt.tokens - reply_tokens

    def _versions(self, first: Request, refusal: PromptRefused) -> Iterator[Request]:
        """A server seldom says what it objects to. So each suspect is left out by itself, and then all together."""
        if isinstance(refusal, ImagesRefused):
            if not any(file.is_image for file in files_of(first.prompt.inputs.content)):
                yield self._without_earlier_images(first)
            return
        if isinstance(refusal, PromptTooLong):
            first = self._within_real_window(first)
            yield first
            yield from self._with_lower_caps(first)
            least = self._with_lower_caps(first)[-1]
        else:
            yield self._without_reasoning(first, own_too=False)
            yield self._without_reasoning(first, own_too=True)
            yield self._without_caching(first)
            yield from self._with_lower_caps(first)
            yield self._without_earlier_images(first)
            least = self._without_reasoning(self._with_lower_caps(first)[-1], own_too=True)
            least = self._without_caching(self._without_earlier_images(least))
            yield least
        prompt = least.prompt
        required = prompt.breakdown.system + prompt.breakdown.message
        for share in HISTORY_SHARES:
            assembler = replace(self.assembler, budget=required + int(share * (prompt.tokens - required)))
            shorter = assembler.reassemble(prompt.inputs)
            allowance = min(filter(None, self._allowances(shorter, least.reply_tokens)), default=0)
            if shorter.tokens < prompt.tokens:
                yield replace(least, prompt=shorter, allowance=allowance, lacks_history=True)

    def _within_real_window(self, request: Request) -> Request:
        """The server may have shown that the model's window is smaller than the one that the prompt was built for."""
        sizes = self.profile.sizes
        if request.prompt.tokens > sizes.budget and not self.is_cap_fixed:
            with suppress(MessageTooLong):
                prompt = replace(self.assembler, budget=sizes.budget).reassemble(request.prompt.inputs)
                return Request(prompt, sizes.reply, self._allowances(prompt, sizes.reply)[0], lacks_history=True)
        return request

    def _with_lower_caps(self, request: Request) -> list[Request]:
        """Some servers refuse a cap that reaches past the window, and some have a limit of their own on output."""
        versions = [replace(request, allowance=it) for it in self._allowances(request.prompt, request.reply_tokens)]
        if self.is_cap_fixed or self.profile.settings.reply_tokens:
            return versions
        modest = min(request.reply_tokens, MODEST_REPLY_TOKENS, self.profile.sizes.reply)
        return [*versions, replace(versions[-1], reply_tokens=modest)]

    def _without_caching(self, request: Request) -> Request:
        return request if self.profile.model.cache == "none" else replace(request, asks_for_caching=False)

    def _without_reasoning(self, request: Request, *, own_too: bool) -> Request:
        inputs = request.prompt.inputs
        refused: RefusedReasoning = "all" if own_too or inputs.refused_reasoning == "all" else "earlier"
        return replace(request, prompt=self.assembler.reassemble(replace(inputs, refused_reasoning=refused)))

    def _without_earlier_images(self, request: Request) -> Request:
        """The pictures of scanned pages go too, even the new message's, since its text is of use without them."""
        inputs = request.prompt.inputs
        if any(file.is_image for turn in inputs.window for file in files_of(turn.content)):
            inputs = replace(inputs, window=list(map(self.assembler.abridge, inputs.window)))
        if request.prompt.inputs.scanned_files:
            inputs = replace(inputs, hides_scans=True)
        return (
            request if inputs is request.prompt.inputs else replace(request, prompt=self.assembler.reassemble(inputs))
        )

    def _allowances(self, prompt: Prompt, reply_tokens: int) -> list[int]:
        reasoning = self.profile.model.reasoning
        return [0] if self.is_cap_fixed else reasoning.to_try(self.room_after(prompt, reply_tokens))


def _is_same(one: Request, other: Request) -> bool:
    def sent(it: Request) -> tuple[object, ...]:
        return it.reply_tokens + it.allowance, it.asks_for_caching, it.prompt.messages

    return sent(one) == sent(other)
