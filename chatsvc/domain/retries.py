"""Tells a retry from a request that is sent again on purpose, where there is no idempotency key to say."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

# A client goes on retrying for about this long after the answer. An SDK may first wait out its own timeout.
RETRY_SECONDS, SDK_TIMEOUT_SECONDS = 120, 600
# The pause before an unmarked retry. A program's next request comes sooner, and a person's usually later.
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 8

# `sdk` is OpenAI's SDK, or something built on it. `silent_sdk` is one that is known to retry without saying so.
ClientKind = Literal["sdk", "silent_sdk", "other"]


@dataclass(frozen=True)
class Attempt:
    """One HTTP request that has no idempotency key."""

    digest: str  # the same for every attempt at a request
    received_at: datetime
    client: ClientKind = "other"
    is_marked: bool | None = None  # whether it says that it may be a retry. None if its protocol cannot say.
    is_streamed: bool = False

    def may_follow(self, ended: datetime | None) -> bool:
        """Whether its client could still be retrying a request whose answer ended then, or has not ended yet."""
        patience = RETRY_SECONDS + (0 if self.client == "other" else SDK_TIMEOUT_SECONDS)
        return not ended or self._seconds_since(ended) <= patience

    def looks_like_retry(self, began: datetime, ended: datetime | None, retried: datetime | None = None) -> bool:
        """Whether it retries an identical request, going only by its mark and its timing.

        `retried` is when that request was last retried, if it has been.
        """
        if self.is_marked or self.client != "silent_sdk":
            return bool(self.is_marked) and self.may_follow(ended)
        # A stream is retried only if its headers were lost, and those are sent as it begins.
        if not (answered_at := began if self.is_streamed else ended):
            return self._seconds_since(began) >= MIN_BACKOFF_SECONDS
        # Each pause is about as long as all before it, which tells retries from a program that asks at intervals.
        paused = max(0, (retried - answered_at).total_seconds()) if retried else 0
        pause = self._seconds_since(answered_at) - paused
        return max(MIN_BACKOFF_SECONDS, paused / 2) <= pause <= max(MAX_BACKOFF_SECONDS, 4 * paused)

    def _seconds_since(self, moment: datetime) -> float:
        return (self.received_at - moment).total_seconds()
