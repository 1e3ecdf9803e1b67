"""Runs background jobs, such as summaries, from the queue in SQL."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from chatsvc import metrics
from chatsvc.concurrency import Cancellation, Cancelled, PeriodicTask, spawn
from chatsvc.domain.errors import ChatError, NotFound
from chatsvc.domain.jobs import Job, RunAgain
from chatsvc.domain.sessions import Session
from chatsvc.logs import log
from chatsvc.storage.jobs import JobStore

THREADS_PER_KIND = 4  # so a kind whose server hangs holds up no other
POLL_SECONDS = 2
FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 5, 3600
# A job is dropped after this many failures in a row, which take about half a day. A later turn can ask for it again.
MAX_FAILURES = 20

# Does one step of a job, and returns None if the job is finished. A step must be safe to repeat.
JobHandler = Callable[[Job, Cancellation], RunAgain | None]


class JobRunner:
    """Takes due jobs and has their handlers do one step at a time. A step that raises is tried again after a wait.

    A job is cancelled when its session is deleted. With `own_jobs_only`, only the sessions given to `wake` are served.
    """

    def __init__(
        self,
        store: JobStore,
        handlers: Mapping[str, JobHandler],
        *,
        own_jobs_only: bool = False,
        poll_seconds: float = POLL_SECONDS,
    ) -> None:
        self._store = store
        self._handlers = handlers
        self._own_sessions = set[int]() if own_jobs_only else None
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._running: dict[Job, Cancellation] = {}
        self._wakings = 0
        self._closed = False
        self._tasks = [PeriodicTask(store.lease_seconds / 4, self._renew), PeriodicTask(poll_seconds, self._poll)]

    def wake(self, session: Session) -> None:
        """Look at the queue now, because a job for `session` has been added."""
        if self._own_sessions is not None:
            self._own_sessions.add(session.key)
        self._add_thread()

    @property
    def idle(self) -> bool:
        """Whether this worker has found nothing more to do."""
        return not self._threads

    def close(self) -> None:
        """Cancel the running steps, which leaves their jobs to other workers, and wait for them."""
        self._closed = True
        while threads := tuple(self._threads):
            for cancellation in tuple(self._running.values()):
                cancellation.cancel()
            threads[0].join(0.05)
        for task in self._tasks:
            task.close()

    def _poll(self) -> None:
        if self._own_sessions != set():
            self._store.free_abandoned()
            self._add_thread()

    def _renew(self) -> None:
        for job, cancellation in tuple(self._running.items()):
            if not self._store.renew(job):
                cancellation.cancel()

    def _add_thread(self) -> None:
        with self._lock:
            self._wakings += 1
            if len(self._threads) < THREADS_PER_KIND * len(self._handlers) and not self._closed:
                self._threads.add(spawn(self._work, for_request=False))

    def _work(self) -> None:
        try:
            while not self._closed:
                wakings = self._wakings
                running = Counter(job.kind for job in tuple(self._running))
                kinds = [kind for kind in self._handlers if running[kind] < THREADS_PER_KIND]
                if taken := kinds and self._store.take(kinds, self._own_sessions and list(self._own_sessions)):
                    job, has_more = taken
                    if has_more:
                        self._add_thread()
                    self._run_step(job)
                elif wakings == self._wakings:
                    return
        finally:
            with self._lock:
                self._threads.discard(threading.current_thread())

    def _run_step(self, job: Job) -> None:
        if job.failures >= MAX_FAILURES:  # its last worker died, and so could not drop it
            self._store.release(job, None)
            return
        self._running[job] = cancellation = Cancellation(math.inf, partial(self._store.is_wanted, job))
        try:
            again = self._handlers[job.kind](job, cancellation)
        except (Cancelled, NotFound):
            outcome, delay, failures = "cancelled", 0.0 if self._store.is_wanted(job) else None, job.failures
        except Exception as error:
            failures = job.failures + 1
            if isinstance(error, ChatError):
                log.warning(f"{job.kind}_failed", session_id=job.session_id, cause=error.message)
            else:
                log.exception(f"{job.kind}_failed", session_id=job.session_id)
            backoff = min(FIRST_BACKOFF_SECONDS * 2.0**job.failures, MAX_BACKOFF_SECONDS)
            outcome, delay = "failed", backoff if failures < MAX_FAILURES else None
        else:
            outcome, delay, failures = "done", again.after_seconds if again else None, 0
        finally:
            del self._running[job]
        metrics.jobs.labels(job.kind, outcome).inc()
        self._store.release(job, delay, failures)
