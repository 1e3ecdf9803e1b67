"""A `select.poll` for gevent that does not wait when a socket is ready already.

gevent's own always lets every other greenlet run first, which takes long on a worker with hundreds of streams. psycopg
polls for each answer, and redis-py and urllib3 poll a connection each time they take one from their pools.
"""

import select
from typing import Any

import gevent.monkey
import gevent.select

_system_poll = gevent.monkey.get_original("select", "poll")


class EagerPoll:
    """Asks the operating system first, and waits in gevent's way only if nothing is ready."""

    def __init__(self) -> None:
        self._system = _system_poll()
        self._events: dict[int, int] = {}

    def register(self, fd: Any, eventmask: int = select.POLLIN | select.POLLOUT) -> None:
        """Watch `fd` for these events, in place of any others."""
        self._system.register(fd, eventmask)
        self._events[_number(fd)] = eventmask

    modify = register

    def unregister(self, fd: Any) -> None:
        """Stop watching `fd`."""
        self._system.unregister(fd)
        del self._events[_number(fd)]

    def poll(self, timeout: float | None = None) -> list[tuple[int, int]]:
        """The sockets that are ready, after waiting up to `timeout` milliseconds for one."""
        if (ready := self._system.poll(0)) or timeout == 0:
            return list(ready)
        waiting = gevent.select.poll()
        for fd, eventmask in self._events.items():
            waiting.register(fd, eventmask)
        return list(waiting.poll(timeout))


def _number(fd: Any) -> int:
    return fd if isinstance(fd, int) else int(fd.fileno())
