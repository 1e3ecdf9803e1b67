"""The gunicorn worker. It puts deadlines on slow clients, and lets running turns finish before it exits.

This module is imported before gevent patches the process, so it must not import the rest of chatsvc.
"""

import select
import signal
import socket
import time
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import gevent
from gevent.server import StreamServer
from gunicorn.workers import ggevent

from chatsvc.domain.errors import RequestTimeout
from chatsvc.pacing import pace
from chatsvc.server.polling import EagerPoll

# A body has `limits.request_seconds` to arrive, and one second more for each this many bytes that have.
MIN_BYTES_PER_SECOND = 10_000
READ_BYTES, READS_PER_PAUSE = 8192, 8
# The time for the rest of a body that the application did not read, as after a refusal.
DISCARD_SECONDS = 5
# A client that takes no data for this long is disconnected.
SEND_SECONDS = 60
ACCEPTS_WHEN_BUSY = 50
# Like SIGTERM, but other workers have taken over, so requests that still arrive on open connections are served.
RETIRE, RETIRE_SECONDS = signal.SIGUSR2, 3


class _Server(StreamServer):  # type: ignore[misc]
    """gunicorn has each of several workers accept one connection in a round of its event loop, to spread them evenly.

    A busy worker's rounds are long. Connections would then wait for minutes, and not even be refused.
    """

    max_accept = 1

    def do_read(self) -> Any:
        self.max_accept = ACCEPTS_WHEN_BUSY if pace.seconds else 1
        return super().do_read()


class _TimedBody:
    """A request's body that raises RequestTimeout if it arrives too slowly."""

    def __init__(self, body: Any, seconds: float) -> None:
        self._body = body
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._reads = 0
        self.timed_out = False

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return b"".join(iter(partial(self.read, READ_BYTES), b""))
        self._reads += 1
        if self._reads % READS_PER_PAUSE == 0:
            gevent.sleep(0.001)  # a fast upload never makes the read wait, so nothing else would run
        with suppress(TimeoutError), gevent.Timeout(max(0.001, self._deadline - time.monotonic()), False):
            block: bytes = self._body.read(min(size, READ_BYTES))
            self._deadline += len(block) / MIN_BYTES_PER_SECOND
            return block
        self.timed_out = True
        raise RequestTimeout(f"The request's body did not arrive within {self._seconds:g} seconds.")

    def discard_rest(self) -> bool:
        """Read to the end. Returns whether that succeeded, so that the connection can take another request."""
        if self.timed_out or getattr(self._body, "failed", False):
            return False
        with suppress(Exception), gevent.Timeout(DISCARD_SECONDS, False):
            while self.read(READ_BYTES):
                pass
            return True
        return False


class DrainingWorker(ggevent.GeventWorker):  # type: ignore[misc]
    """A gevent worker that lets its running turns finish before it exits."""

    def init_process(self) -> None:
        """Start the worker, after the fork."""
        self._idle_sockets: set[socket.socket] = set()
        self._draining: Any = None
        super().init_process()

    def patch(self) -> None:
        """Make the standard library cooperative. The application is loaded after this."""
        super().patch()
        select.poll = EagerPoll  # type: ignore[misc, assignment]
        ggevent.StreamServer = _Server

    def handle(self, listener: Any, client: socket.socket, address: Any) -> None:
        """Serve one connection."""
        self._idle_sockets.add(client)
        try:
            super().handle(listener, client, address)
        finally:
            self._idle_sockets.discard(client)

    def handle_request(self, listener_name: Any, request: Any, client: socket.socket, address: Any) -> None:
        """Serve one request, with deadlines for reading and writing."""
        self._idle_sockets.discard(client)
        original = request.body
        request.body = body = _TimedBody(original, self.app.service.settings.limits.request_seconds)
        client.settimeout(SEND_SECONDS)
        try:
            super().handle_request(listener_name, request, client, address)
        except TimeoutError:
            raise StopIteration from None  # gunicorn's way to close the connection
        if not body.discard_rest():
            raise StopIteration
        request.body = original
        client.settimeout(None)
        self._idle_sockets.add(client)

    def init_signals(self) -> None:
        """Also listen for `RETIRE`."""
        super().init_signals()
        signal.signal(RETIRE, self._retire)

    def _retire(self, number: int, frame: FrameType | None) -> None:
        self.alive = False  # it accepts no more connections, and closes each after its next answer
        gevent.spawn_later(RETIRE_SECONDS, self.handle_exit, number, frame)

    def handle_exit(self, number: int, frame: FrameType | None) -> None:
        """On SIGTERM, stop taking turns and start the grace period."""
        super().handle_exit(number, frame)
        if (service := self.app.service) and self._draining is None:
            self._draining = gevent.spawn(
                service.worker.drain, service.settings.grace_seconds, refuses_turns=number != RETIRE
            )
            gevent.spawn(self._close_idle_connections)

    def run(self) -> None:
        """Serve until told to stop, wait for the running turns, and close the service."""
        super().run()
        self.handle_exit(RETIRE, None)
        # gunicorn waits only for open connections, and a reply whose client has left has none.
        while self._draining is not None and not self._draining.ready():
            self.notify()
            self._draining.join(1)
        self.app.chat.close()

    def _close_idle_connections(self) -> None:
        """gunicorn would wait for their keep-alive to run out."""
        while True:
            gevent.sleep(1)
            for client in tuple(self._idle_sockets):
                with suppress(OSError):
                    client.shutdown(socket.SHUT_RD)
