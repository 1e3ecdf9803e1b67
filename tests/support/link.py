"""A TCP link on loopback that a test can break, as a network breaks."""

import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer


class _Relay(BaseRequestHandler):
    def handle(self):
        link = self.server
        if link.is_cut:
            return
        with suppress(OSError), socket.create_connection(("127.0.0.1", link.target_port)) as target:
            link.open.update(ends := {self.request, target})
            for end in ends:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._copy, args=(self.request, target, lambda: False), daemon=True).start()
            self._copy(target, self.request, lambda: link.loses_answers or target in link.stalled)
            link.open -= ends

    def _copy(self, source, sink, is_lost):
        with suppress(OSError):
            while data := source.recv(65536):
                if not is_lost():
                    sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Link(ThreadingTCPServer):
    """With `loses_answers`, requests arrive and nothing comes back."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target_port, self.port = target_port, self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.open = set()
        self.mend()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.cut()
        self.shutdown()
        self.server_close()

    def cut(self):
        """Ends every connection, and each new one at once."""
        self.is_cut = True
        for end in list(self.open):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def stall(self):
        """The connections that are open go silent, and new ones work."""
        self.stalled = set(self.open)

    def mend(self):
        self.is_cut, self.loses_answers, self.stalled = False, False, set()
