"""Commits a turn: at each checkpoint, and as its last step. Then it does what may only follow the commit."""

import time
from collections.abc import Callable
from dataclasses import replace

from chatsvc import metrics
from chatsvc.domain.errors import NotFound, StorageUnavailable
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.jobs import JobRunner
from chatsvc.logs import log
from chatsvc.memory.summaries import SUMMARY_JOB, summary_is_due
from chatsvc.memory.window import WindowLoader
from chatsvc.prompts.manifest import PromptLog
from chatsvc.storage.leases import Committed, LeaseLost, TurnState
from chatsvc.storage.stores import Stores
from chatsvc.storage.turn_rows import WORKER_LOST
from chatsvc.storage.vectors import EMBEDDING_JOB
from chatsvc.turns.answering import StepAnswerer
from chatsvc.turns.prompting import history_after
from chatsvc.turns.titles import TITLE_JOB

RETRY_SECONDS = 0.2


class TurnCommitter:
    """Each write is tried again, for as long as a lease lasts, while the database is unavailable."""

    def __init__(self, stores: Stores, windows: WindowLoader, jobs: JobRunner) -> None:
        self._stores = stores
        self._windows = windows
        self._jobs = jobs

    def checkpoint(self, session: Session, state: TurnState) -> Committed:
        """Commit a running turn's calls or results. Raises LeaseLost."""
        return self._retrying(lambda _: self._stores.leases.checkpoint(session, state))

    def finish(self, session: Session, turn: Turn, prompts: PromptLog, answerer: StepAnswerer) -> tuple[Turn, bool]:
        """Store a turn that has stopped running, with any jobs that are due, and write the hot copy.

        Returns the turn as it is stored, and whether others may be queued behind it. It is never `completed` unless the
        commit is known to have succeeded.
        """
        admitted, profile, before = answerer.asked, answerer.asked.profile, answerer.history
        # A fallback's window may be smaller, and the session's must not shrink to it.
        first = answerer.first.prompt if answerer.first and answerer.current is admitted else None
        after = history_after(turn, before, first, admitted)
        turn = turn if turn.status == "waiting" else replace(turn, finished_at=self._stores.clock())
        options = admitted.options if turn.used_tools and turn.status in ("waiting", "failed") else None
        state = TurnState(turn, prompts, options, spent=answerer.uncharged)
        if turn.usable and answerer.first:
            is_first = before.start == 1 and not before.turns
            jobs = [TITLE_JOB] if profile.title_model and is_first and not turn.handed_over else []
            state = replace(state, window_start=min(before.start, turn.number), jobs=jobs)
        if after:
            jobs = [*state.jobs, SUMMARY_JOB] if summary_is_due(profile, after.history) else list(state.jobs)
            if profile.embedding_model and (after.was_trimmed or profile.settings.recall_scope == "user"):
                jobs.append(EMBEDDING_JOB)
            state = replace(
                state,
                window_start=after.history.start,
                tokens=after.turn_tokens,
                counted_by=profile.counter_name,
                jobs=jobs,
            )

        def write(is_retry: bool) -> Committed:
            # The last attempt may have been committed without our hearing of it, and must not be charged twice.
            if is_retry and self._stores.turns.get(session, turn.number).status != "running":
                raise LeaseLost
            return self._stores.leases.finish(session, state, answerer.usage.total)

        try:
            version, has_queue, *_ = self._retrying(write)
        except (LeaseLost, NotFound):
            return self._read_stored(session, turn), True
        except StorageUnavailable as error:
            return turn.failed(error), False
        report_turn(turn, window_trimmed=bool(after and after.was_trimmed))
        if after and version:
            self._windows.write_hot_copy(session, profile, version, after.history)
        if state.jobs:
            self._jobs.wake(session)
        return replace(turn, revision=turn.revision + 1), has_queue

    def _retrying(self, write: Callable[[bool], Committed]) -> Committed:
        give_up_at, is_retry = time.monotonic() + self._stores.leases.lease_seconds, False
        while True:
            try:
                return write(is_retry)
            except StorageUnavailable:
                if time.monotonic() > give_up_at:
                    raise
                is_retry = True
                time.sleep(RETRY_SECONDS)

    def _read_stored(self, session: Session, turn: Turn) -> Turn:
        """Find out what became of a turn that is no longer ours: it was interrupted, deleted or committed already."""
        try:
            stored = self._stores.turns.get(session, turn.number)
        except NotFound:
            return replace(turn, status="cancelled", finish_reason=None, error=None)
        except StorageUnavailable as error:
            return turn.failed(error)
        return turn.failed(WORKER_LOST) if stored.status == "running" else stored  # another run has taken it up


def report_turn(turn: Turn, *, window_trimmed: bool) -> None:
    """Write the metrics and the log line for a turn that has stopped running."""
    outcome = turn.error.code if turn.error else turn.status
    metrics.turns.labels(turn.profile, outcome).inc()
    if turn.first_token_ms is not None and turn.status != "waiting":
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
        omitted_turns=turn.omitted and turn.omitted.turns,
    )
