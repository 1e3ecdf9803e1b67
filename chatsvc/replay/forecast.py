"""Forecasts what turns would cost under the candidate, without asking any model."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import takewhile

from chatsvc.domain.errors import ChatError
from chatsvc.domain.messages import Message
from chatsvc.domain.parts import as_text, calls_of, next_step, reply_of
from chatsvc.domain.turns import Turn, Usage
from chatsvc.models.catalog import Model
from chatsvc.prompts.assembly import Prompt
from chatsvc.replay.past import Candidate, Rerun, Unreplayable
from chatsvc.storage.stores import Stores

# Providers cache no shorter start of a prompt than this, and keep it for about this long.
MIN_CACHED_TOKENS, CACHE_TIME = 1024, timedelta(minutes=5)


@dataclass(frozen=True)
class Estimate:
    """One turn's tokens and cost, if the candidate takes the same steps and writes as much as the original."""

    usage: Usage
    cost: float | None
    cost_without_caching: float | None


class Forecaster:
    """A prompt is cached as far as it begins like its session's last one. The system text always counts as cached."""

    def __init__(self, stores: Stores, candidate: Candidate) -> None:
        self._stores, self._candidate = stores, candidate
        self._last: tuple[Turn, Prompt] | None = None

    def estimate(self, rerun: Rerun) -> Estimate:
        """Raises MessageTooLong if a later step does not fit."""
        turn, model, content = rerun.original, rerun.admitted.profile.model, rerun.admitted.question.content
        before, usages = self._prompt_before(rerun), []
        for step in range(1, next_step(turn.content) + 1):
            own = tuple(it for it in turn.content if it.step == step)
            if step > 1 and not (own or len(turn.steps) >= step):
                break
            prompt = rerun.prompt_with(content) if step > 1 else rerun.first_prompt
            written = reply_of(own) + "".join(it.name + as_text(it.arguments) for it in calls_of(own))
            recorded = turn.steps[step - 1].usage.reply_tokens if len(turn.steps) >= step else 0
            usages.append(_usage(model, prompt, before, recorded or model.chat_format.counter.count(written)))
            before, content = prompt, content + own
        assert before
        self._last = turn, before
        uncached = [replace(it, cached_tokens=0, cache_write_tokens=0) for it in usages]
        return Estimate(sum(usages, Usage()), _cost(model, usages), _cost(model, uncached))

    def _prompt_before(self, rerun: Rerun) -> Prompt | None:
        turn = rerun.original
        if not rerun.history.turns:
            return None
        number = rerun.history.turns[-1].number
        is_known = self._last and (self._last[0].session_id, self._last[0].number) == (turn.session_id, number)
        previous = self._last[0] if self._last and is_known else self._stores.turns.get(rerun.session, number)
        if turn.created_at - (previous.finished_at or previous.created_at) <= CACHE_TIME:
            with suppress(ChatError, Unreplayable):
                return self._last[1] if self._last and is_known else self._candidate.set_up(previous).first_prompt
        return None


def _usage(model: Model, prompt: Prompt, before: Prompt | None, reply_tokens: int) -> Usage:
    pairs = zip(prompt.messages, before.messages if before else (), strict=False)
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    new = sum(_tokens(model, it) for it in prompt.messages[shared:])
    cached = max(prompt.tokens - new if shared else 0, prompt.breakdown.system)
    cached = cached if cached >= MIN_CACHED_TOKENS else 0
    is_written = model.cache in ("breakpoints", "cache_control") and prompt.tokens >= MIN_CACHED_TOKENS
    return Usage(prompt.tokens, reply_tokens, cached, cache_write_tokens=prompt.tokens - cached if is_written else 0)


def _tokens(model: Model, message: Message) -> int:
    texts = (message.content, *(it.arguments for it in message.calls))
    return message.extra_tokens + sum(map(model.chat_format.counter.count, texts))


def _cost(model: Model, usages: list[Usage]) -> float | None:
    costs = [model.spending("", "replay", it).cost for it in usages]
    return None if None in costs else sum(filter(None, costs))
