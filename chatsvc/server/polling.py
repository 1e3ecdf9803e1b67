"""A `select.poll` for gevent that does not wait when a socket is ready already.

gevent's own always lets every other greenlet run first. psycopg polls before each statement of a pipeline, so on a
worker with hundreds of streams a transaction would hold its connection and its locks for seconds.
"""

import select
from typing import Any

import gevent.monkey
import gevent.select

_system_poll = gevent.monkey.get_original("select", "poll")


class EagerPoll(gevent.select.poll):  # type: ignore[misc]
    """Asks the operating system first, and waits in gevent's way only if nothing is ready."""

    def __init__(self) -> None:
        super().__init__()
        self._system = _system_poll()

    def register(self, fd: Any, eventmask: int = select.POLLIN | select.POLLOUT) -> None:
        """Watch `fd`. gevent's `modify` calls this too."""
        super().register(fd, eventmask)
        self._system.register(fd, eventmask)

    def unregister(self, fd: Any) -> None:
        """Stop watching `fd`."""
        super().unregister(fd)
        self._system.unregister(fd)

    def poll(self, timeout: float | None = None) -> list[tuple[int, int]]:
        """The sockets that are ready, after waiting up to `timeout` milliseconds for one."""
        return list(self._system.poll(0) or super().poll(timeout))
