"""Work that runs apart from any request. In a gevent worker, these threads are greenlets."""

import contextvars
import threading
from collections.abc import Callable

from chatsvc.errors import StorageUnavailable
from chatsvc.logs import log


def spawn(task: Callable[[], None]) -> threading.Thread:
    """The task's log lines carry the ID of the request that started it."""
    thread = threading.Thread(target=contextvars.copy_context().run, args=(_guarded, task), daemon=True)
    thread.start()
    return thread


class Repeating:
    """Runs a task every `seconds` until it is closed, whatever the task raises."""

    def __init__(self, seconds: float, task: Callable[[], None]) -> None:
        self._closed = threading.Event()

        def repeat() -> None:
            while not self._closed.wait(seconds):
                _guarded(task)

        self._thread = spawn(repeat)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()


def _guarded(task: Callable[[], None]) -> None:
    try:
        task()
    except StorageUnavailable:
        pass  # the storage layer has logged it, and all background work is tried again later
    except Exception:
        log.exception("background_task_failed")
