"""Folds turns that have left the window into the session's summary, apart from any request."""

import threading
from collections.abc import Mapping
from dataclasses import replace

from chatsvc import metrics
from chatsvc.chat.background import Repeating, spawn
from chatsvc.chat.limits import Limits
from chatsvc.chat.memory import Memory
from chatsvc.chat.precedence import Precedence
from chatsvc.chat.profiles import Profile
from chatsvc.domain import Session, Summary, Usage
from chatsvc.errors import ChatError, ModelError, NotFound
from chatsvc.logs import log
from chatsvc.models.backend import Control, PromptTooLong, Sampling, Stopped
from chatsvc.models.call import Call
from chatsvc.models.catalog import Model
from chatsvc.prompts import notes
from chatsvc.prompts.assembly import Assembler, History
from chatsvc.prompts.frame import Parts
from chatsvc.prompts.window import WindowPolicy
from chatsvc.storage.history import NewSummary
from chatsvc.storage.stores import Stores

AT_ONCE = 4
HOLD_SECONDS = 6
TEMPERATURE = 0.2
# Room is left over because counts of separate texts do not add up exactly.
BATCH_SHARE = 0.9


class Summariser:
    """Work that fails or is cut short leaves no trace, and the session's next turn asks for it again."""

    def __init__(self, stores: Stores, memory: Memory, limits: Limits, precedence: Mapping[str, Precedence]) -> None:
        self._stores = stores
        self._memory = memory
        self._limits = limits
        self._precedence = precedence
        self._lock = threading.Lock()
        self._wanted: dict[str, Profile] = {}
        self._working: set[str] = set()
        self._threads: set[threading.Thread] = set()
        self._closed = threading.Event()
        self._holding: set[str] = set()
        self._holder = Repeating(HOLD_SECONDS / 3, self._extend_holds)

    def catch_up(self, session: Session, profile: Profile, history: History) -> None:
        """Returns at once."""
        if not profile.summary_model or history.start - 1 <= (history.summary.through if history.summary else 0):
            return
        with self._lock:
            self._wanted[session.id] = profile
            if len(self._threads) < AT_ONCE and session.id not in self._working and not self._closed.is_set():
                self._threads.add(spawn(self._work))

    @property
    def idle(self) -> bool:
        return not self._threads

    def close(self) -> None:
        self._closed.set()
        while threads := tuple(self._threads):
            for precedence in self._precedence.values():
                precedence.stop_summaries()
            threads[0].join(0.05)
        self._holder.close()

    def _work(self) -> None:
        while job := self._next_job():
            session_id, profile = job
            try:
                self._summarise(session_id, profile)
            except Stopped:
                metrics.summaries.labels("gave_way").inc()
            except NotFound:
                pass  # the session was deleted meanwhile
            except Exception as error:
                metrics.summaries.labels("failed").inc()
                known = isinstance(error, ChatError)
                log.warning("summary_failed", session_id=session_id, cause=known and str(error), exc_info=not known)
            finally:
                self._working.discard(session_id)

    def _next_job(self) -> tuple[str, Profile] | None:
        with self._lock:
            session_id = next((it for it in self._wanted if it not in self._working), None)
            if not session_id or self._closed.is_set():
                self._threads.discard(threading.current_thread())
                return None
            self._working.add(session_id)
            return session_id, self._wanted.pop(session_id)

    def _summarise(self, session_id: str, profile: Profile) -> None:
        if not self._stores.hot.hold_summary(session_id, self._stores.leases.worker, HOLD_SECONDS):
            return
        self._holding.add(session_id)
        try:
            share = BATCH_SHARE
            while True:
                try:
                    if not self._one_step(self._stores.sessions.any(session_id), profile, share):
                        return
                except PromptTooLong:
                    if (share := share / 2) < BATCH_SHARE / 4:
                        raise
        finally:
            self._holding.discard(session_id)
            self._stores.hot.release_summary(session_id)

    def _extend_holds(self) -> None:
        for session_id in tuple(self._holding):
            self._stores.hot.hold_summary(session_id, self._stores.leases.worker, HOLD_SECONDS)

    def _one_step(self, session: Session, profile: Profile, share: float) -> bool:
        """Stores the next summary. False when there is nothing more to do."""
        model, base = profile.summary_model, self._stores.history.summary(session)
        assert model
        cap = min(profile.settings.summary_tokens, profile.budget // 5, model.context_tokens // 5)
        frame = model.dialect.frame(notes.INSTRUCTIONS, self._stores.clock().date())
        assembler = Assembler(frame, model.dialect.meter, model.context_tokens - cap, WindowPolicy())

        def count(text: str) -> int:
            return max(it.dialect.meter.count(frame.defused(text)) for it in (model, profile.model))

        room = int(share * (assembler.budget - cap - assembler.require_fit(Parts(notes.request("-", "", cap)))))
        if room < 8:
            raise ModelError(f"The window of {model.name} is too small for a summary.")
        turns = self._memory.turns(session, profile, base.through + 1 if base else 1, session.window_start - 1)
        text, usage = notes.clip(base.text, cap, count) if base else "", Usage()
        for batch in notes.batches(turns, room, count):
            prompt = assembler.assemble(Parts(notes.request(text, batch.transcript, cap)), History())
            call = Call(model, prompt, Sampling(cap, TEMPERATURE))
            text = notes.clip(self._run(call, model, profile), cap, count)
            usage += call.usage
            if batch.through:
                new = NewSummary(Summary(batch.through, text), model.name, usage, self._stores.clock())
                return self._store(session, profile, base, new)
        return False

    def _run(self, call: Call, model: Model, profile: Profile) -> str:
        precedence = self._precedence[profile.settings.summary_model or profile.settings.model]
        precedence.wait_for_quiet(self._closed)
        if self._closed.is_set():
            raise Stopped
        with precedence.summary(control := Control(model.settings.timeout_seconds)):
            text, _ = call.whole(control)
        if not text:
            raise ModelError("The model wrote an empty summary.")
        return text

    def _store(self, session: Session, profile: Profile, base: Summary | None, new: NewSummary) -> bool:
        versions = self._stores.history.add_summary(
            session, base, new, self._limits.quota(session.user, new.created_at)
        )
        metrics.summaries.labels("stored" if versions else "overtaken").inc()
        if versions and (hot := self._memory.hot(session, profile, versions[0])):
            self._memory.keep_hot(session, profile, versions[1], replace(hot, summary=new.summary))
        return bool(versions)
