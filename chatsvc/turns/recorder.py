"""Where a run gets its history from, and where its progress goes."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeVar

from chatsvc import metrics
from chatsvc.domain.callers import is_guest_name
from chatsvc.domain.errors import NotFound, StorageUnavailable
from chatsvc.domain.lifecycle import is_in_prompts
from chatsvc.domain.parts import ToolCall
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.jobs import JobRunner
from chatsvc.memory.summaries import SUMMARY_JOB, summary_is_due
from chatsvc.memory.window import WindowLoader
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.inputs import History, PromptInputs
from chatsvc.storage.stores import Stores
from chatsvc.storage.turns.rows import WORKER_LOST
from chatsvc.storage.turns.writes import Committed, LeaseLost, TurnWrite
from chatsvc.storage.vectors import EMBEDDING_JOB
from chatsvc.turns.admission import AdmittedTurn
from chatsvc.turns.prompting import PromptBuilder, history_after
from chatsvc.turns.titles import TITLE_JOB

T = TypeVar("T")
RETRY_SECONDS = 0.2


class Ending(NamedTuple):
    """A turn that has stopped running, and what the session's next prompt is to go on from."""

    write: TurnWrite
    admitted: AdmittedTurn
    history: History | None  # None if no model was asked
    first_prompt: Prompt | None  # None unless the profile's own model answered


class Recorder(Protocol):
    """A run's way to the outside. `before` is the turn as it was last committed."""

    is_leased: bool

    def first_prompt(
        self, session: Session, turn: Turn, admitted: AdmittedTurn, question: PromptInputs
    ) -> tuple[History, Prompt]:
        """The run's first prompt, and the history that it was built from."""

    def up_to_date(self, user: str, inputs: PromptInputs) -> PromptInputs:
        """See `QuoteStore.up_to_date`."""

    def holds_lease(self, session: Session, turn: Turn) -> bool:
        """Whether the turn may go on."""

    def owner(self, session: Session) -> str:
        """Whose session it is now."""

    def open_requests(self, session: Session, turn: Turn) -> list[ToolCall]:
        """The calls of the turns before this one that still await approval."""

    def checkpoint(self, session: Session, before: Turn, write: TurnWrite) -> Committed:
        """Commit the turn's calls or results. Raises LeaseLost or StorageUnavailable."""

    def finish(self, session: Session, before: Turn, ending: Ending) -> tuple[Turn, bool]:
        """Record the end. Returns the turn as it is recorded, and whether others may be queued behind it."""


@dataclass
class SqlRecorder:
    """The `Recorder` of stored turns. While the database is unavailable, it retries for as long as a lease lasts."""

    stores: Stores
    prompts: PromptBuilder
    windows: WindowLoader
    jobs: JobRunner
    is_leased: bool = True

    def first_prompt(
        self, session: Session, turn: Turn, admitted: AdmittedTurn, question: PromptInputs
    ) -> tuple[History, Prompt]:
        """See `Recorder`, as for the other methods. An edit takes effect with its first call."""
        return self.prompts.build(session, admitted, question, turn.number, None if turn.used_tools else turn.replaces)

    def up_to_date(self, user: str, inputs: PromptInputs) -> PromptInputs:
        """It asks SQL only if the inputs quote anything by reference."""
        return self.stores.quotes.up_to_date(user, inputs)

    def holds_lease(self, session: Session, turn: Turn) -> bool:
        """It is false once the turn is cancelled, or its session erased."""
        return self.stores.leases.holds_lease(session, turn.number)

    def owner(self, session: Session) -> str:
        """Only a guest's session can change hands."""
        if is_guest_name(session.user):
            with suppress(NotFound, StorageUnavailable):
                return self.stores.sessions.get(session.id).user
        return session.user

    def open_requests(self, session: Session, turn: Turn) -> list[ToolCall]:
        """Those of the turns that an edit replaces do not count."""
        return self._retrying(lambda: self.stores.approvals.open_before(session, turn.replaces or turn.number))

    def checkpoint(self, session: Session, before: Turn, write: TurnWrite) -> Committed:
        """An attempt that was reported as failed may have been committed, and is then found in the row."""

        def commit() -> Committed:
            with suppress(LeaseLost):
                return self.stores.turn_writes.save(session, before, write)
            if not ((stored := self._stored(session, before)) and self._is_one_ahead(stored, before)):
                raise LeaseLost
            return Committed(is_wanted=self.holds_lease(session, stored), is_handed_over=self._has_human(session))

        return self._retrying(commit)

    def finish(self, session: Session, before: Turn, ending: Ending) -> tuple[Turn, bool]:
        """The turn is never `completed` unless its commit is known to have succeeded."""
        write, next_history = self._with_next_prompt(ending)
        turn = write.turn
        try:
            committed = self._retrying(lambda: self._commit_end(session, before, write))
        except StorageUnavailable as error:
            return turn.failed(error), False
        if isinstance(committed, Turn):
            return committed, True
        if next_history and committed.cache_token:
            self.windows.keep(session, ending.admitted.profile, committed.cache_token, ending.history, next_history)
        if write.jobs:
            self.jobs.wake(session)
        return replace(turn, revision=turn.revision + 1), committed.has_queue

    def _with_next_prompt(self, ending: Ending) -> tuple[TurnWrite, History | None]:
        """Add where the next window begins and the jobs that are due. Also returns the history for a hot copy."""
        write, admitted, history, first_prompt = ending
        turn, profile = write.turn, admitted.profile
        finished_at = None if turn.status == "waiting" else self.stores.clock()
        write = replace(write, turn=self.stores.turn_writes.with_deadlines(replace(turn, finished_at=finished_at)))
        if history and is_in_prompts(turn) and not turn.replaces:  # the version that an edit replaces may need them
            loaded, history = history, history.without_attempts_at(admitted.question)
            write = replace(write, retried=[it.number for it in loaded.turns[len(history.turns) :]])
        if not (turn.usable and history):
            return write, None
        is_first = history.start == 1 and not any(it.reply for it in history.turns)
        jobs = [TITLE_JOB] if profile.title_model and is_first and not turn.handed_over else []
        if not first_prompt:
            return replace(write, window_start=min(history.start, turn.number), jobs=jobs), None
        after, tokens = history_after(turn, history, first_prompt, admitted)
        if was_trimmed := after.start != history.start:
            metrics.truncations.labels("window").inc()
        jobs += [SUMMARY_JOB] if summary_is_due(profile, after) else []
        if profile.embedding_model and (was_trimmed or profile.settings.recall_scope == "user"):
            jobs.append(EMBEDDING_JOB)
        return replace(
            write, window_start=after.start, tokens=tokens, counted_by=profile.counter_name, jobs=jobs
        ), after

    def _commit_end(self, session: Session, before: Turn, write: TurnWrite) -> Committed | Turn:
        """If the turn is no longer ours, return what has become of it: it was interrupted, deleted or committed."""
        with suppress(LeaseLost):
            return self.stores.turn_writes.save(session, before, write)
        stored, turn = self._stored(session, before), write.turn
        if stored and self._is_one_ahead(stored, before):  # a checkpoint that we never heard of, with these tokens
            return self._commit_end(session, replace(stored, status="running"), replace(write, spent=()))
        if not stored or stored.usage.total < turn.usage.total:
            # Or deleting a session in mid-reply would be a way round the quota.
            self.stores.charge(turn.user, session.key, write.spent)
        if not stored:
            return replace(turn, status="cancelled", finish_reason=None, error=None)
        return turn.failed(WORKER_LOST) if stored.status == "running" else stored  # another run has claimed it

    def _stored(self, session: Session, turn: Turn) -> Turn | None:
        with suppress(NotFound):
            if not self.stores.sessions.get(session.id).is_hidden:
                return self.stores.turns.get(session, turn.number)
        return None

    def _is_one_ahead(self, stored: Turn, ours: Turn) -> bool:
        """A turn that was taken from this worker and then given to it again is at least two revisions ahead."""
        return stored.worker_id == self.stores.leases.worker_id and stored.revision == ours.revision + 1

    def _has_human(self, session: Session) -> bool:
        return self.stores.sessions.get(session.id).handler == "human"

    def _retrying(self, write: Callable[[], T]) -> T:
        give_up_at = time.monotonic() + self.stores.leases.lease_seconds
        while True:
            try:
                return write()
            except StorageUnavailable:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(RETRY_SECONDS)
