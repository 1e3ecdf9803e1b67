"""Background tasks, cancellation, and fairness between requests.

The code uses ordinary threads. In a gunicorn worker, gevent turns them into greenlets, which run one at a time and
switch only when one of them waits.
"""

import contextvars
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from chatsvc.domain.errors import StorageUnavailable
from chatsvc.logs import log

T = TypeVar("T")

TIME_SLICE_SECONDS = 0.005
ALARM_SECONDS = 0.1  # a blocked read ends up to this long after its deadline


def has_real_threads() -> bool:
    """Whether each request holds one of its server's few threads, as it does anywhere but under gevent."""
    monkey = sys.modules.get("gevent.monkey")
    return not (monkey and monkey.is_module_patched("threading"))


def heartbeat_seconds(usual: float) -> float:
    """A server notices that a client has left only two writes later, and holds a thread until then."""
    return min(usual, 0.7) if has_real_threads() else usual


def spawn(task: Callable[[], object], *, for_request: bool = True) -> threading.Thread:
    """Run `task` in the background. If it is `for_request`, it belongs to the current request in logs and traces."""
    context = contextvars.copy_context() if for_request else contextvars.Context()
    thread = threading.Thread(target=context.run, args=(_run_and_log_errors, task), daemon=True)
    thread.start()
    return thread


class PeriodicTask:
    """Runs a task in the background every `seconds` until it is closed. An exception does not stop it."""

    def __init__(self, seconds: float, task: Callable[[], None]) -> None:
        self._closed = threading.Event()

        def repeat() -> None:
            while not self._closed.wait(seconds):
                _run_and_log_errors(task)

        self._thread = spawn(repeat, for_request=False)

    def close(self) -> None:
        """Stop repeating, and wait for a run that is in progress."""
        self._closed.set()
        self._thread.join()


def _run_and_log_errors(task: Callable[[], object]) -> None:
    try:
        task()
    except StorageUnavailable:
        pass  # the storage layer has logged it, and all background work is tried again later
    except Exception:
        log.exception("background_task_failed")


def pause() -> None:
    """Let other requests run. It sleeps briefly, since gevent polls its sockets only when nothing is ready to run."""
    time.sleep(0.001)


class TimeSlice:
    """Lets other requests run during a long computation, which would otherwise block the whole worker."""

    def __init__(self) -> None:
        self._started_at = time.monotonic()
        self.seconds_used = 0.0  # in whole slices, without the pauses

    def pause_if_due(self) -> None:
        """Sleep briefly if the computation has run for a whole time slice since its last pause."""
        if (seconds := time.monotonic() - self._started_at) > TIME_SLICE_SECONDS:
            self.seconds_used += seconds
            pause()
            self._started_at = time.monotonic()


def cooperatively(items: Iterable[T]) -> Iterator[T]:
    """Iterate over `items`, pausing now and then so that other requests can run.

    Loops of queries need this too: a query that is answered at once never waits, so nothing else gets to run.
    """
    time_slice = TimeSlice()
    for item in items:
        time_slice.pause_if_due()
        yield item


class Cancelled(Exception):
    """The operation was cancelled."""


class DeadlineExceeded(Exception):
    """The operation ran out of time."""


class Cancellation:
    """The deadline of one operation, such as a reply, and the means to cancel it from another thread.

    `is_wanted` is a slower and more certain way to find out, such as a query. `confirm` calls it.
    """

    def __init__(self, timeout_seconds: float, is_wanted: Callable[[], bool] = lambda: True) -> None:
        self._is_wanted = is_wanted
        self._require: Callable[[], object] = lambda: None
        self.timeout_seconds = timeout_seconds
        self._deadline = time.monotonic() + timeout_seconds
        self._cancelled = threading.Event()
        self._interrupt: Callable[[], object] | None = None

    def restart_clock(self, timeout_seconds: float) -> None:
        """Set a new deadline, for an operation that has several steps with a time limit each."""
        self.timeout_seconds, self._deadline = timeout_seconds, time.monotonic() + timeout_seconds

    def cancel(self) -> None:
        """Make the operation raise Cancelled as soon as possible."""
        self._cancelled.set()
        if interrupt := self._interrupt:
            interrupt()

    @property
    def is_cancelled(self) -> bool:
        """Whether `cancel` has been called."""
        return self._cancelled.is_set()

    @property
    def remaining_seconds(self) -> float:
        """The time until the deadline. It is negative once that has passed."""
        return self._deadline - time.monotonic()

    def check(self) -> float:
        """Raise Cancelled or DeadlineExceeded if the operation should end. Otherwise return the seconds left."""
        if self._cancelled.is_set():
            raise Cancelled
        if (remaining := self._deadline - time.monotonic()) <= 0:
            raise DeadlineExceeded
        return remaining

    def confirm(self) -> None:
        """Like `check`, but also ask `is_wanted`. Call it before sending a user's text anywhere."""
        if not self._is_wanted():
            self._cancelled.set()
        self.check()
        self._require()

    @contextmanager
    def requiring(self, require: Callable[[], object]) -> Iterator[None]:
        """Within the block, `confirm` also calls `require`, which raises if the text to be sent has been erased."""
        before, self._require = self._require, require
        try:
            yield
        finally:
            self._require = before

    def sleep(self, seconds: float) -> None:
        """Wait, but raise as `check` does as soon as the operation should end."""
        self._cancelled.wait(min(seconds, self.check()))
        self.check()

    @contextmanager
    def interrupting(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Within the block, call `interrupt` on cancellation or at the deadline, so that a blocked read wakes up."""
        self.check()
        self._interrupt = interrupt
        _alarms.set(name := object(), self._deadline, interrupt)
        try:
            yield
        finally:
            self._interrupt = None
            _alarms.clear(name)


class _Alarms:
    """Calls functions just after their deadlines. One thread serves all, and it lives only while some are set.

    It has no lock, since this module may be imported before gevent patches the process. A race can at worst start a
    second thread, which does no harm.
    """

    def __init__(self) -> None:
        self._pending: dict[object, tuple[float, Callable[[], object]]] = {}
        self._watched_in: int | None = None  # a process ID, since no thread survives a fork

    def set(self, name: object, deadline: float, ring: Callable[[], object]) -> None:
        self._pending[name] = deadline, ring
        if self._watched_in != os.getpid():
            self._watched_in = os.getpid()
            spawn(self._watch, for_request=False)

    def clear(self, name: object) -> None:
        self._pending.pop(name, None)

    def _watch(self) -> None:
        while True:
            time.sleep(ALARM_SECONDS)
            now = time.monotonic()
            for name, (deadline, ring) in self._pending.copy().items():
                if deadline < now and name in self._pending:
                    self.clear(name)
                    _run_and_log_errors(ring)
            self._watched_in = None  # first, so that an alarm which is set just now is not missed
            if not self._pending:
                return
            self._watched_in = os.getpid()


_alarms = _Alarms()


def call_within(cancellation: Cancellation, function: Callable[[], T]) -> T:
    """Call a function that knows nothing of deadlines. Raises its exception, Cancelled or DeadlineExceeded.

    Python cannot stop a thread, so after those two the function goes on in the background, and its result is dropped.
    """
    outcomes = queue.SimpleQueue[tuple[T] | BaseException | None]()

    def run() -> None:
        try:
            outcomes.put((function(),))
        except BaseException as error:
            outcomes.put(error)

    with cancellation.interrupting(lambda: outcomes.put(None)):
        cancellation.check()
        spawn(run)
        outcome = outcomes.get()
    if outcome is None:
        raise Cancelled if cancellation.is_cancelled else DeadlineExceeded
    if isinstance(outcome, BaseException):
        raise outcome if isinstance(outcome, Exception) else RuntimeError("The function tried to end the process.")
    return outcome[0]
