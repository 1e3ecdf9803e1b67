"""HTTP to a model server, under one deadline and open to interruption at any point."""

import json
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from chatsvc.errors import ModelError
from chatsvc.models.backend import Control
from chatsvc.settings import ModelSettings

CONNECT_SECONDS = 5
IDLE_CONNECTIONS = 100
LARGEST_EVENT_BYTES = 4 * 2**20


class PassingError(ModelError):
    """A failure that may be gone at the next attempt."""

    wait_seconds: float | None = None


@dataclass
class _Line:
    """The socket of a request in flight. urllib3 offers no hold on it until the headers have come."""

    control: Control
    sock: socket.socket | None = None

    def hang_up(self) -> None:
        if self.sock:
            with suppress(OSError):
                self.sock.shutdown(socket.SHUT_RDWR)


_line: ContextVar[_Line] = ContextVar("line")


class _Connection(HTTPConnection):
    def getresponse(self) -> urllib3.HTTPResponse:  # type: ignore[override]
        line = _line.get()
        line.sock = self.sock
        line.control.check()
        return super().getresponse()


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


class Answer:
    def __init__(self, response: urllib3.BaseHTTPResponse, line: _Line) -> None:
        self.status = response.status
        self.headers = response.headers
        self._response = response
        self._line = line

    def text(self) -> str:
        body = b""
        while len(body) < LARGEST_EVENT_BYTES and (block := self._read()):
            body += block
        return body.decode(errors="replace")

    def events(self) -> Iterator[str]:
        """The data of each server-sent event. Lines are split as bytes, so no character can be cut or end one."""
        rest = b""
        while block := self._read():
            *lines, rest = (rest + block).split(b"\n")
            if len(rest) > LARGEST_EVENT_BYTES:
                raise ModelError("The model server sent an event that is too large.")
            yield from (_data(line) for line in lines if line.startswith((b"data:", b"error:")))
        if rest.startswith(b"data:"):
            yield _data(rest)

    def release(self) -> None:
        """Reads the end of a finished stream, if it comes at once, so that the connection can serve again."""
        with suppress(urllib3.exceptions.HTTPError, OSError):
            self._read(patience=0.05)

    def _read(self, patience: float = float("inf")) -> bytes:
        remaining = self._line.control.check()
        if self._response.isclosed() or not self._line.sock:  # type: ignore[attr-defined]
            self._line.sock = None
        else:
            # Keep-alives would renew a plain read timeout for ever.
            with suppress(OSError):
                self._line.sock.settimeout(min(remaining, patience))
        block = self._response.read1(65536)
        if self._response.isclosed():  # type: ignore[attr-defined]
            self._line.sock = None  # back in the pool, and no longer ours to hang up
        if not block:
            self._line.control.check()
        return block


def _data(line: bytes) -> str:
    field, _, value = line.decode(errors="replace").partition(":")
    return value.strip() if field == "data" else json.dumps({"error": value.strip()})


class Transport:
    def __init__(self, settings: ModelSettings) -> None:
        self.base_url = (settings.base_url or "").rstrip("/")
        self._headers = {"Content-Type": "application/json", "User-Agent": "chatsvc"}
        if settings.api_key:
            self._headers["Authorization"] = f"Bearer {settings.api_key.get_secret_value()}"
        self._pools = (
            urllib3.ProxyManager(settings.proxy, maxsize=IDLE_CONNECTIONS)
            if settings.proxy
            else urllib3.PoolManager(maxsize=IDLE_CONNECTIONS)
        )
        self._pools.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}

    @contextmanager
    def open(self, url: str, body: Mapping[str, Any] | None, control: Control) -> Iterator[Answer]:
        """A POST of `body`, or a GET without one. Network failures are raised as PassingError."""
        _line.set(line := _Line(control))
        remaining = control.check()
        try:
            with control.interrupted_by(line.hang_up):
                response = self._pools.urlopen(
                    "GET" if body is None else "POST",
                    url,
                    body=None if body is None else json.dumps(body, ensure_ascii=False).encode(),
                    headers=self._headers,
                    timeout=urllib3.Timeout(connect=min(CONNECT_SECONDS, remaining), total=remaining),
                    retries=False,
                    redirect=False,
                    preload_content=False,
                )
                try:
                    yield Answer(response, line)
                finally:
                    line.sock = None
                    response.close()
                    response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            control.check()
            if isinstance(error, urllib3.exceptions.ReadTimeoutError):
                raise control.timeout() from None
            failure = PassingError(f"The connection to the model server failed ({type(error).__name__}).")
            failure.detail = str(error)
            raise failure from None

    def fetch(self, url: str, body: Mapping[str, Any] | None = None) -> Any:
        """A small JSON document from the server, or ModelError."""
        with self.open(url, body, Control(10)) as answer:
            text = answer.text()
        if answer.status != 200:
            raise ModelError(f"The model server answered {answer.status}.")
        try:
            return json.loads(text)
        except ValueError:
            raise ModelError("The model server's answer is not JSON.") from None

    def close(self) -> None:
        self._pools.clear()
