"""The last step of a turn: committing it, and then doing what may only follow the commit."""

import time
from collections.abc import Sequence
from dataclasses import replace

from chatsvc import metrics
from chatsvc.domain.errors import NotFound, StorageUnavailable
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.jobs import JobRunner
from chatsvc.logs import log
from chatsvc.memory.summaries import SUMMARY_JOB, summary_is_due
from chatsvc.memory.window import WindowLoader
from chatsvc.profiles import Profile
from chatsvc.prompts.assembly import Prompt
from chatsvc.storage.leases import LeaseLost, TurnResult
from chatsvc.storage.stores import Stores
from chatsvc.turns.prompting import NextHistory

RETRY_SECONDS = 0.2


class TurnFinisher:
    """Stores a turn that has ended, together with a job for its summary if one is due. Then it writes the hot copy."""

    def __init__(self, stores: Stores, windows: WindowLoader, jobs: JobRunner) -> None:
        self._stores = stores
        self._windows = windows
        self._jobs = jobs

    def finish(
        self, session: Session, profile: Profile, turn: Turn, prompts: Sequence[Prompt], after: NextHistory | None
    ) -> Turn:
        """Return the turn as it is stored. It is never `completed` unless the commit is known to have succeeded."""
        turn = replace(turn, finished_at=self._stores.clock())
        result = TurnResult(turn, prompts)
        if after:
            jobs = [SUMMARY_JOB] if summary_is_due(profile, after.history) else []
            result = TurnResult(turn, prompts, after.turn_tokens, profile.counter_name, after.history.start, jobs)
        try:
            version = self._commit(session, result)
        except (LeaseLost, NotFound):
            return self._read_stored(session, turn)
        except StorageUnavailable as error:
            return turn.failed(error)
        _report(turn, window_trimmed=bool(after and after.was_trimmed))
        if after and version:
            self._windows.write_hot_copy(session, profile, version, after.history)
        if result.jobs:
            self._jobs.wake(session)
        return turn

    def _commit(self, session: Session, result: TurnResult) -> str | None:
        """Store the turn, retrying for as long as a lease lasts if the database is unavailable."""
        give_up_at = time.monotonic() + self._stores.leases.lease_seconds
        is_retry = False
        while True:
            try:
                # The last attempt may have been committed without our hearing of it, and must not be charged twice.
                if is_retry and self._stores.turns.get(session, result.turn.number).status != "running":
                    raise LeaseLost
                return self._stores.leases.finish(session, result)
            except StorageUnavailable:
                if time.monotonic() > give_up_at:
                    raise
                is_retry = True
                time.sleep(RETRY_SECONDS)

    def _read_stored(self, session: Session, turn: Turn) -> Turn:
        """Find out what became of a turn that is no longer ours: it was interrupted, deleted or committed already."""
        try:
            return self._stores.turns.get(session, turn.number)
        except NotFound:
            return replace(turn, status="cancelled", finish_reason=None, error=None)
        except StorageUnavailable as error:
            return turn.failed(error)


def _report(turn: Turn, *, window_trimmed: bool) -> None:
    outcome = turn.error.code if turn.error else turn.status
    metrics.turns.labels(turn.profile, outcome).inc()
    if turn.first_token_ms is not None:
        metrics.first_token_seconds.labels(turn.profile).observe(turn.first_token_ms / 1000)
    if window_trimmed:
        metrics.truncations.labels("window").inc()
    if turn.finish_reason == "length":
        metrics.truncations.labels("reply").inc()
    (log.warning if turn.error else log.info)(
        "turn",
        session_id=turn.session_id,
        turn=turn.number,
        outcome=outcome,
        cause=turn.error and turn.error.message,
        first_token_ms=turn.first_token_ms,
        prompt_tokens=turn.usage.prompt_tokens,
        reply_tokens=turn.usage.reply_tokens,
        cached_tokens=turn.usage.cached_tokens,
    )
