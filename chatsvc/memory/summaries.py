"""Adds the turns that have left the window to the session's summary, in the background."""

import threading
from collections.abc import Mapping
from dataclasses import replace

from chatsvc import metrics
from chatsvc.concurrency import Cancellation, Cancelled, PeriodicTask, spawn
from chatsvc.domain.errors import ChatError, ModelError, NotFound
from chatsvc.domain.sessions import Session, Summary
from chatsvc.domain.turns import Usage
from chatsvc.logs import log
from chatsvc.memory.summary_scheduler import SummaryScheduler
from chatsvc.memory.window import WindowLoader
from chatsvc.models.backend import PromptTooLong, Sampling
from chatsvc.models.call import ModelCall
from chatsvc.models.catalog import Model
from chatsvc.profiles import Profile
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.inputs import History, PromptInputs
from chatsvc.prompts.summary import SUMMARY_INSTRUCTIONS, summary_request, transcript_batches, truncate_to_tokens
from chatsvc.storage.history import NewSummary
from chatsvc.storage.stores import Stores

MAX_THREADS = 4
LOCK_SECONDS = 6
TEMPERATURE = 0.2
# A batch of turns fills only this share of its room, because token counts do not add up exactly.
BATCH_SHARE = 0.9


class Summariser:
    """Writes summaries. If one fails or is cancelled, nothing is stored, and the session's next turn asks again."""

    def __init__(self, stores: Stores, windows: WindowLoader, schedulers: Mapping[str, SummaryScheduler]) -> None:
        self._stores = stores
        self._windows = windows
        self._schedulers = schedulers
        self._lock = threading.Lock()
        self._pending: dict[str, Profile] = {}
        self._in_progress: set[str] = set()
        self._threads: set[threading.Thread] = set()
        self._closed = threading.Event()
        self._locked_sessions: set[str] = set()
        self._lock_renewal = PeriodicTask(LOCK_SECONDS / 3, self._renew_locks)

    def schedule(self, session: Session, profile: Profile, history: History) -> None:
        """Start a summary in the background, if there are turns between the last summary and the window."""
        if not profile.summary_model or history.start - 1 <= (history.summary.through if history.summary else 0):
            return
        with self._lock:
            self._pending[session.id] = profile
            if len(self._threads) < MAX_THREADS and session.id not in self._in_progress and not self._closed.is_set():
                self._threads.add(spawn(self._work))

    @property
    def idle(self) -> bool:
        """Whether no summary is being written or waiting to be."""
        return not self._threads

    def close(self) -> None:
        """Cancel the summaries in progress, and wait for their threads."""
        self._closed.set()
        while threads := tuple(self._threads):
            for scheduler in self._schedulers.values():
                scheduler.cancel_summaries()
            threads[0].join(0.05)
        self._lock_renewal.close()

    def _work(self) -> None:
        while job := self._next_job():
            session_id, profile = job
            try:
                self._summarise(session_id, profile)
            except Cancelled:
                metrics.summaries.labels("gave_way").inc()
            except NotFound:
                pass  # the session was deleted in the meantime
            except Exception as error:
                metrics.summaries.labels("failed").inc()
                known = isinstance(error, ChatError)
                log.warning("summary_failed", session_id=session_id, cause=known and str(error), exc_info=not known)
            finally:
                self._in_progress.discard(session_id)

    def _next_job(self) -> tuple[str, Profile] | None:
        with self._lock:
            session_id = next((it for it in self._pending if it not in self._in_progress), None)
            if not session_id or self._closed.is_set():
                self._threads.discard(threading.current_thread())
                return None
            self._in_progress.add(session_id)
            return session_id, self._pending.pop(session_id)

    def _summarise(self, session_id: str, profile: Profile) -> None:
        if not self._stores.hot_copies.lock_summary(session_id, self._stores.leases.worker_id, LOCK_SECONDS):
            return
        self._locked_sessions.add(session_id)
        try:
            share = BATCH_SHARE
            while True:
                try:
                    if not self._summarise_next_batch(self._stores.sessions.get(session_id), profile, share):
                        return
                except PromptTooLong:
                    if (share := share / 2) < BATCH_SHARE / 4:
                        raise
        finally:
            self._locked_sessions.discard(session_id)
            self._stores.hot_copies.unlock_summary(session_id)

    def _renew_locks(self) -> None:
        for session_id in tuple(self._locked_sessions):
            self._stores.hot_copies.lock_summary(session_id, self._stores.leases.worker_id, LOCK_SECONDS)

    def _summarise_next_batch(self, session: Session, profile: Profile, share: float) -> bool:
        """Extend the summary by as many turns as fit one request. Returns False when there is nothing more to do."""
        model, base = profile.summary_model, self._stores.history.latest_summary(session)
        assert model
        cap = min(profile.settings.summary_tokens, profile.budget // 5, model.context_tokens // 5)
        prompt_format = model.chat_format.prompt_format(SUMMARY_INSTRUCTIONS, self._stores.clock().date())
        assembler = Assembler(prompt_format, model.chat_format.counter, model.context_tokens - cap)

        def count(text: str) -> int:
            return max(it.chat_format.counter.count(prompt_format.escape(text)) for it in (model, profile.model))

        overhead = assembler.require_fit(PromptInputs(summary_request("-", "", cap)))
        if (room := int(share * (assembler.budget - cap - overhead))) < 8:
            raise ModelError(f"The window of {model.name} is too small for a summary.")
        turns = self._windows.iter_turns(session, profile, base.through + 1 if base else 1, session.window_start - 1)
        text, usage = truncate_to_tokens(base.text, cap, count) if base else "", Usage()
        for batch in transcript_batches(turns, room, count):
            plan = assembler.plan(PromptInputs(summary_request(text, batch.transcript, cap)), History())
            call = ModelCall(model, assembler.assemble(plan), Sampling(cap, TEMPERATURE))
            text = truncate_to_tokens(self._complete(call, model), cap, count)
            usage += call.usage
            if batch.through:
                new = NewSummary(Summary(batch.through, text), model.name, usage, self._stores.clock())
                return self._store(session, profile, base, new)
        return False

    def _complete(self, call: ModelCall, model: Model) -> str:
        scheduler = self._schedulers[model.key]
        scheduler.wait_until_idle(self._closed)
        if self._closed.is_set():
            raise Cancelled
        with scheduler.summary(cancellation := Cancellation(model.settings.timeout_seconds)):
            text, _ = call.complete(cancellation)
        if not text:
            raise ModelError("The model wrote an empty summary.")
        return text

    def _store(self, session: Session, profile: Profile, base: Summary | None, new: NewSummary) -> bool:
        versions = self._stores.history.add_summary(session, base, new)
        metrics.summaries.labels("stored" if versions else "overtaken").inc()
        if versions and (history := self._windows.read_hot_copy(session, profile, versions.old)):
            self._windows.write_hot_copy(session, profile, versions.new, replace(history, summary=new.summary))
        return bool(versions)
