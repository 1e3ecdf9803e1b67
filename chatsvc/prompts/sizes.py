"""How a profile divides its model's window. A size that is not set follows the budget."""

from dataclasses import dataclass

from chatsvc.settings import ProfileSettings

MIN_REPLY, MAX_REPLY = 1024, 16_384
# Every turn pays for its whole window, so that of a million-token model is not filled unless the operator asks for it.
MAX_TRIM_AFTER = 100_000
# A quarter of the budget, and at most this, is kept for the next message, for recall and for tools' results.
MAX_HEADROOM = 16_000


@dataclass(frozen=True)
class Sizes:
    """All in tokens."""

    reply: int
    budget: int  # for the whole prompt
    trim_after: int | None  # the window of earlier turns is trimmed past this. With None, only the budget limits it.
    summary: int
    recall: int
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
        return cls(
            reply,
            budget,
            trim_after,
            summary=min(budget // 5, _unless_set(settings.summary_tokens, _within(400, budget // 50, 2000))),
            recall=_unless_set(settings.recall_tokens, _within(2000, budget // 32, 4000)) if settings.recall else 0,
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
