"""The background job that adds the turns which have left the window to the session's summary."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from itertools import accumulate

from chatsvc import metrics
from chatsvc.concurrency import Cancellation, Cancelled, cooperatively
from chatsvc.domain.errors import ChatError, ModelError
from chatsvc.domain.jobs import Job, RunAgain
from chatsvc.domain.sessions import Session, Summary
from chatsvc.domain.turns import Usage
from chatsvc.memory.background import complete_in_background
from chatsvc.memory.summary_scheduler import SummaryScheduler
from chatsvc.memory.window import WindowLoader
from chatsvc.models.backend import Sampling
from chatsvc.models.call import ModelCall
from chatsvc.models.catalog import Model
from chatsvc.profiles import Profile, Profiles
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.inputs import History, PromptInputs
from chatsvc.prompts.refusals import without_refusals
from chatsvc.prompts.summary import (
    SUMMARY_INSTRUCTIONS,
    TranscriptBatch,
    summary_request,
    transcript_batches,
    truncate_to_tokens,
)
from chatsvc.storage.history import NewSummary
from chatsvc.storage.quotas import Quota
from chatsvc.storage.stores import Stores

SUMMARY_JOB = "summary"
TEMPERATURE = 0.2
# A batch of turns fills only this share of its room, because token counts do not add up exactly.
BATCH_SHARE = 0.9
MIN_BATCH_TOKENS = 8
# One step may use at most this share of what is left of the user's quota, so that they can still take turns.
QUOTA_SHARE = 0.5
MIN_BATCH_TOKENS_UNDER_QUOTA = 100
# Reasoning may use at most this share of a day's quota in one request, or the request could never be afforded.
REASONING_QUOTA_SHARE = 0.2
# With this share of the quota left, waiting for the next day would gain little.
FULL_QUOTA_SHARE = 0.9


def summary_is_due(profile: Profile, history: History) -> bool:
    """Whether there are turns between the session's summary and its window."""
    return bool(profile.summary_model) and history.start - 1 > history.summarised


class _SummaryPrompts:
    """Builds the requests for one profile's summaries. After failures it asks for shorter notes on fewer turns."""

    def __init__(self, profile: Profile, model: Model, day: date, failures: int, quota: Quota | None) -> None:
        self._models = (model, profile.model)
        self._format = model.chat_format.prompt_format(SUMMARY_INSTRUCTIONS, day)
        self.notes_tokens = min(profile.sizes.summary, model.context_tokens // 5)
        self._max_words = max(1, self.notes_tokens // min(2 + failures, 6))
        reasoning_room = max(model.reasoning.reserved_tokens, min(model.reasoning.tokens, model.context_tokens // 3))
        budget = model.context_tokens - self.notes_tokens - reasoning_room
        self._assembler = Assembler(self._format, model.chat_format.counter, budget)
        wording = self._assembler.require_fit(PromptInputs(summary_request("-", "", self._max_words)))
        self.room = int(BATCH_SHARE * (budget - self.notes_tokens - wording)) // min(1 + failures, 4)
        self._context_tokens = model.context_tokens
        self._max_reasoning = int(quota.limit * REASONING_QUOTA_SHARE) if quota else sys.maxsize
        # The most that a request costs besides its turns: the old notes, the new ones, and the reasoning.
        self.overhead = wording + 2 * self.notes_tokens + min(model.reasoning.tokens, self._max_reasoning)

    def count(self, text: str) -> int:
        return max(it.chat_format.counter.count(self._format.escape(text)) for it in self._models)

    def calls(self, notes: str, transcript: str) -> list[ModelCall]:
        """One request in the versions to try if it is refused, each asking less of the server than the last."""
        question = PromptInputs(summary_request(notes, transcript, self._max_words))
        prompt = self._assembler.assemble(self._assembler.plan(question, History()))
        model, room = self._models[0], self._context_tokens - prompt.tokens - self.notes_tokens
        allowances = dict.fromkeys(min(it, room, self._max_reasoning) for it in model.reasoning.to_try(room))
        versions = [Sampling(self.notes_tokens + it, TEMPERATURE) for it in allowances]
        uncached = [replace(versions[0], is_one_off=True)] if model.cache == "breakpoints" else []
        return [ModelCall(model, prompt, it) for it in (*uncached, *versions)]


class Summariser:
    """Extends summaries. Notes that are empty or cut off never replace earlier ones."""

    def __init__(
        self, stores: Stores, profiles: Profiles, windows: WindowLoader, schedulers: Mapping[str, SummaryScheduler]
    ) -> None:
        self._stores = stores
        self._profiles = profiles
        self._windows = windows
        self._schedulers = schedulers

    def run(self, job: Job, cancellation: Cancellation) -> RunAgain | None:
        """One step of the job: add as many turns to the summary as fit one request, or one turn that takes several."""
        session = self._stores.sessions.get(job.session_id)
        if not (profile := self._profiles.get(session.profile)) or not (model := profile.summary_model):
            return None
        if wait := self._stores.budgets.seconds_to_wait(session.user, session.profile):
            metrics.summaries.labels("over_quota").inc()
            return RunAgain(wait)
        reasoning_tokens = model.reasoning.tokens
        try:
            return self._extend(session, profile, model, job.failures, cancellation)
        except Cancelled:
            metrics.summaries.labels("gave_way").inc()
            raise
        except ChatError:
            if model.reasoning.tokens > reasoning_tokens:
                return RunAgain()  # the model has just turned out to reason, and now gets tokens for that
            metrics.summaries.labels("failed").inc()
            raise

    def _extend(
        self, session: Session, profile: Profile, model: Model, failures: int, cancellation: Cancellation
    ) -> RunAgain | None:
        base = self._stores.history.latest_summary(session)
        quota = self._stores.quotas.daily_tokens(session.user)
        prompts = _SummaryPrompts(profile, model, self._stores.clock().date(), failures, quota)
        if prompts.room < MIN_BATCH_TOKENS:
            raise ModelError(f"The window of {model.name} is too small for a summary.")
        left = self._stores.quotas.tokens_left(session.user)
        affordable = sys.maxsize if left is None else int(left * QUOTA_SHARE)
        room = min(prompts.room, max(affordable - prompts.overhead, MIN_BATCH_TOKENS_UNDER_QUOTA))
        if not (batches := self._next_batches(session, profile, base, room, prompts)):
            return None
        costs = accumulate(prompts.overhead + prompts.count(batch.transcript) for batch in batches)
        if quota and (affordable_batches := sum(cost <= affordable for cost in costs)) < len(batches):
            if not affordable_batches or affordable < int(FULL_QUOTA_SHARE * quota.limit * QUOTA_SHARE):
                metrics.summaries.labels("over_quota").inc()
                return RunAgain((quota.resets_at - quota.now).total_seconds())
            # This turn would hold up the later ones for good, so only its start is summarised.
            batches = batches[:affordable_batches]

        notes, usage = truncate_to_tokens(base.text, prompts.notes_tokens, prompts.count) if base else "", Usage()
        scheduler = self._schedulers[model.key]
        for batch in batches:
            calls = prompts.calls(notes, batch.transcript)
            text, finish = complete_in_background(self._stores, scheduler, session, "summary", calls, cancellation)
            reason = finish.reason
            # Notes that are cut off are still better than none, once the model has had a second chance.
            if not text or not (reason == "stop" or (reason == "length" and not notes and failures)):
                raise ModelError(f"The model's summary was {'cut off' if text else 'empty'} ({reason}).")
            notes = truncate_to_tokens(text, prompts.notes_tokens, prompts.count)
            usage = sum((call.usage for call in calls), usage)
        through = batches[-1].through
        self._store(
            session, profile, base, NewSummary(Summary(through, notes), model.name, usage, self._stores.clock())
        )
        return RunAgain() if through < session.window_start - 1 else None

    def _next_batches(
        self, session: Session, profile: Profile, base: Summary | None, room: int, prompts: _SummaryPrompts
    ) -> list[TranscriptBatch]:
        """The transcripts up to the first one that ends with a whole turn."""
        turns = self._windows.iter_turns(session, profile, base.through + 1 if base else 1, session.window_start - 1)
        shown = (turn._replace(reply=without_refusals(turn.reply, profile.refusal_patterns)) for turn in turns)
        batches = []
        for batch in cooperatively(transcript_batches(shown, room, prompts.count)):
            batches.append(batch)
            if not batch.ends_mid_turn:
                break
        return batches

    def _store(self, session: Session, profile: Profile, base: Summary | None, new: NewSummary) -> None:
        change = self._stores.history.add_summary(session, base, new)
        metrics.summaries.labels("stored" if change else "overtaken").inc()
        if change:
            self._windows.keep_summary(session, profile, change, new.summary)
