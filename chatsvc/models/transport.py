"""HTTP to a model server, under one deadline and open to interruption at any point.

The usual clients hand over a stream one HTTP chunk, and so one token, per call. Here, all that has arrived is taken
at once, which costs a busy worker a fraction of that.
"""

import http.client
import json
import socket
import ssl
import time
from base64 import b64encode
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

import httptools
import orjson

from chatsvc.errors import ModelError
from chatsvc.models.backend import Control
from chatsvc.settings import ModelSettings

CONNECT_SECONDS = 5
IDLE_CONNECTIONS = 100
# Firewalls forget a quiet connection without a word, and a request on it would wait for its whole timeout.
IDLE_SECONDS = 30
LARGEST_EVENT_BYTES = 4 * 2**20
_NETWORK_ERRORS = (OSError, http.client.HTTPException, httptools.HttpParserError, httptools.HttpParserUpgrade)


class PassingError(ModelError):
    """A failure that may be gone at the next attempt."""

    wait_seconds: float | None = None


class Answer:
    """One exchange on a socket. The `on_` methods are the parser's callbacks."""

    def __init__(self, sock: socket.socket, control: Control) -> None:
        self.sock = sock
        self.status = 0
        self.headers: dict[str, str] = {}
        self.reusable = False
        self._control = control
        self._ended = False
        self._received: list[bytes] = []
        self.on_body = self._received.append
        self._parser = httptools.HttpResponseParser(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self.status = status if (status := self._parser.get_status_code()) >= 200 else 0

    def on_message_complete(self) -> None:
        self._ended, self.reusable = bool(self.status), bool(self.status) and self._parser.should_keep_alive()

    def ask(self, request: bytes) -> None:
        """Returns once the status and the headers have come."""
        self.sock.settimeout(self._control.check())
        self.sock.sendall(request)
        while not self.status:
            if not self._receive():
                raise ConnectionResetError("the server closed the connection without an answer")

    def text(self) -> str:
        body = b""
        while len(body) < LARGEST_EVENT_BYTES and (block := self._read()):
            body += block
        return body.decode(errors="replace")

    def events(self) -> Iterator[list[str]]:
        """The data of the server-sent events in each read. Lines end only at LF, and are decoded only when whole."""
        rest = b""
        while block := self._read():
            whole, _, rest = (rest + block).rpartition(b"\n")
            if len(rest) > LARGEST_EVENT_BYTES:
                raise ModelError("The model server sent an event that is too large.")
            yield _data(whole)
        yield _data(rest)

    def release(self) -> None:
        """Reads the end of a finished stream, if it comes at once, so that the connection can serve again."""
        if not self._ended:
            with suppress(*_NETWORK_ERRORS):
                self._receive(patience=0.05)

    def hang_up(self) -> None:
        self.reusable = False
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        del self._parser  # it refers back to this object

    def _read(self) -> bytes:
        while not (self._received or self._ended) and self._receive():
            pass
        block = b"".join(self._received)
        self._received.clear()
        return block

    def _receive(self, patience: float = float("inf")) -> bool:
        # Keep-alives would renew a plain read timeout for ever.
        self.sock.settimeout(min(self._control.check(), patience))
        if block := self.sock.recv(65536):
            self._parser.feed_data(block)
        else:
            self._control.check()
        return bool(block)


def _data(lines: bytes) -> list[str]:
    return [
        line[5:].strip() if line[0] == "d" else json.dumps({"error": line[6:].strip()})
        for line in lines.decode(errors="replace").split("\n")
        if line.startswith(("data:", "error:"))
    ]


def _login(header: str, url: SplitResult) -> dict[str, str]:
    if url.username is None:
        return {}
    return {header: "Basic " + b64encode(unquote(f"{url.username}:{url.password or ''}").encode()).decode()}


class Transport:
    def __init__(self, settings: ModelSettings) -> None:
        self._url = url = urlsplit(settings.base_url or "")
        self._proxy = urlsplit(settings.proxy) if settings.proxy else None
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._idle: deque[tuple[socket.socket, float]] = deque()
        self._host = url.netloc.rpartition("@")[2]
        self.base_path = quote(url.path.rstrip("/"), "/%:@")
        self._for_proxy = _login("Proxy-Authorization", self._proxy) if self._proxy else {}
        headers = {"Host": self._host, "Content-Type": "application/json", "User-Agent": "chatsvc"}
        headers |= _login("Authorization", url) | ({} if self._tls else self._for_proxy)
        if settings.api_key:
            headers["Authorization"] = f"Bearer {settings.api_key.get_secret_value()}"
        self._head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())

    @contextmanager
    def open(self, path: str, body: Mapping[str, Any] | None, control: Control) -> Iterator[Answer]:
        """A POST of `body`, or a GET without one. Network failures are raised as PassingError."""
        request = self._request(path, body)
        try:
            for idle in (self._take_idle(), None):
                with self._exchange(idle or self._connect(control), control) as answer:
                    try:
                        answer.ask(request)
                    except (ConnectionError, ssl.SSLError):
                        if idle and not answer.headers:
                            continue  # the server had closed it since its last use
                        raise
                    yield answer
                    return
        except _NETWORK_ERRORS as error:
            control.check()
            failure = PassingError(f"The connection to the model server failed ({type(error).__name__}).")
            failure.detail = str(error)
            raise failure from None

    def fetch(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """A small JSON document from the server, or ModelError."""
        with self.open(path, body, Control(10)) as answer:
            text = answer.text()
        if answer.status != 200:
            raise ModelError(f"The model server answered {answer.status}.")
        try:
            return json.loads(text)
        except ValueError:
            raise ModelError("The model server's answer is not JSON.") from None

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def _request(self, path: str, body: Mapping[str, Any] | None) -> bytes:
        target = f"{path}?{self._url.query}" if self._url.query else path
        if self._proxy and not self._tls:
            target = f"http://{self._host}{target}"
        content = b"" if body is None else orjson.dumps(body)
        method = "GET" if body is None else "POST"
        return f"{method} {target} HTTP/1.1\r\n{self._head}Content-Length: {len(content)}\r\n\r\n".encode() + content

    @contextmanager
    def _exchange(self, sock: socket.socket, control: Control) -> Iterator[Answer]:
        answer = Answer(sock, control)
        try:
            with control.interrupted_by(answer.hang_up):
                yield answer
        finally:
            answer.close()
            if answer.reusable and len(self._idle) < IDLE_CONNECTIONS:
                self._idle.append((sock, time.monotonic()))
            else:
                sock.close()

    def _take_idle(self) -> socket.socket | None:
        with suppress(IndexError):
            while True:
                sock, idle_since = self._idle.pop()
                if time.monotonic() - idle_since < IDLE_SECONDS:
                    return sock
                sock.close()
        return None

    def _connect(self, control: Control) -> socket.socket:
        peer, timeout = self._proxy or self._url, min(CONNECT_SECONDS, control.check())
        host, port = peer.hostname or "", peer.port or (443 if peer.scheme == "https" else 80)
        connection = (
            http.client.HTTPSConnection(host, port, timeout=timeout, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(host, port, timeout=timeout)
        )
        if self._tls and self._proxy:
            connection.set_tunnel(self._url.hostname or "", self._url.port or 443, self._for_proxy)
        connection.connect()
        sock: socket.socket = connection.sock
        return sock
