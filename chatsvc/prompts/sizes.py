"""How a profile divides its model's window. A size that is not set follows the budget."""

from dataclasses import dataclass

from chatsvc.settings import ProfileSettings

MIN_REPLY, MAX_REPLY = 1024, 16_384
# Every turn pays for its whole window, so that of a million-token model is not filled unless the operator asks for it.
MAX_TRIM_AFTER = 100_000
# A quarter of the budget, and at most this, is kept for the next message, for recall and for tools' results.
MAX_HEADROOM = 16_000
# In a budget of up to this, a digest would only push out recalled passages. It gets half of the rest.
WITHOUT_DIGEST, MAX_DIGEST = 4000, 16_000


@dataclass(frozen=True)
class Sizes:
    """All in tokens."""

    reply: int
    budget: int  # for the whole prompt
    trim_after: int | None  # the window of earlier turns is trimmed past this. With None, only the budget limits it.
    summary: int
    digest: int
    recall: int  # the room that is kept for it
    recall_for_question: int  # what it may take for a direct question, if that much is free
    search: int  # for one result of `search_history`
    memories: int
    excerpts: int  # for the passages of earlier documents that are not held whole

    @classmethod
    def of(
        cls, settings: ProfileSettings, window: int, max_reply: int | None, for_reasoning: int, *, is_window_set: bool
    ) -> "Sizes":
        """The sizes under a model with this window, of which `for_reasoning` is kept free."""
        usual_reply = _within(MIN_REPLY, window // 8, MAX_REPLY) if window >= 2 * MIN_REPLY else window // 4
        reply = settings.reply_tokens or min(usual_reply, max_reply or usual_reply)
        budget = window - reply - for_reasoning
        trim_after: int | None
        if settings.summary:
            usual_trim = min(MAX_TRIM_AFTER, budget - min(budget // 4, MAX_HEADROOM))
            trim_after = _unless_set(settings.summary_after_tokens, usual_trim)
        else:
            trim_after = None if is_window_set or budget <= MAX_TRIM_AFTER else MAX_TRIM_AFTER
        # A new session has room to spare for what was said in the others.
        least_digest = budget // 10 if settings.recall_scope == "user" else 0
        usual_digest = min(MAX_DIGEST, max(least_digest, (budget - WITHOUT_DIGEST) // 2))
        recall = settings.recall_tokens if settings.recall else 0
        return cls(
            reply,
            budget,
            trim_after,
            summary=min(budget // 5, _unless_set(settings.summary_tokens, _within(400, budget // 50, 2000))),
            digest=_unless_set(settings.digest_tokens, usual_digest),
            recall=_unless_set(recall, _within(2000, budget // 32, 4000)),
            recall_for_question=_unless_set(recall, _within(2000, budget // 3, 6000)),
            search=min(budget // 4, 4000),
            memories=min(budget // 5, _unless_set(settings.memory_tokens, _within(600, budget // 40, 3200))),
            excerpts=_within(2000, budget // 16, 8000),
        )

    @property
    def history(self) -> int:
        """About the most that the earlier turns take in a prompt."""
        return self.budget if self.trim_after is None else min(self.budget, self.trim_after)


def _within(least: int, value: int, most: int) -> int:
    return max(least, min(value, most))


def _unless_set(setting: int | None, usual: int) -> int:
    return usual if setting is None else setting
