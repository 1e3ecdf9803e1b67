"""Outgoing HTTP, on urllib3. This module adds a deadline for the whole exchange, and cancellation at any point.

urllib3's own timeouts apply to each read, so a server that keeps sending would never run into them.
"""

import contextvars
import http.client
import re
import socket
import ssl
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from chatsvc import tracing
from chatsvc.concurrency import Cancellation, pause
from chatsvc.domain.errors import SetupError

CONNECT_SECONDS = 5
MAX_IDLE_CONNECTIONS = 100
# Firewalls silently drop idle connections, and a request on a dropped one would wait for its whole timeout.
MAX_IDLE_SECONDS = 30
READ_BYTES = 65536
BLOCKS_PER_PAUSE, BYTES_PER_PAUSE = 256, 65536
_CHUNK_SIZE = re.compile(rb"(0*[1-9A-Fa-f][0-9A-Fa-f]{0,7})(?:;[^\r\n]*)?\r\n")  # of any chunk but the last
_NEXT_CHUNK_SIZE = re.compile(rb"\r\n" + _CHUNK_SIZE.pattern)
# ValueError is what a TLS socket raises when it is shut down during a read.
_NETWORK_ERRORS = (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError, ValueError)


class NetworkError(Exception):
    """The connection failed, or what came back was not HTTP."""

    def __init__(self, error: BaseException, *, stale_connection: bool = False, connected: bool = True) -> None:
        while cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
            error = cause
        super().__init__(str(error))
        # The name of the root cause, such as `ConnectionRefusedError`. Unlike the message, it holds no address.
        self.kind = type(error).__name__
        self.connected = connected  # if it is false, the server cannot have seen the request
        # The server closed a kept-alive connection just as it was reused, so it probably never saw the request.
        self.stale_connection = stale_connection and isinstance(error, ConnectionError | ssl.SSLError)


class HttpClient:
    """A pool of connections to one server. It never repeats a request and never follows a redirect.

    `user:password@` in `url` or `proxy` is sent as basic authentication. With no `proxy`, the environment may name one.
    """

    def __init__(self, url: str, headers: Mapping[str, str], proxy: str | None = None) -> None:
        self._origin, login = _split_login(url)
        self._headers = urllib3.HTTPHeaderDict(urllib3.make_headers(user_agent="chatsvc", basic_auth=login))
        self._headers.update(headers)
        # One context for all connections, since loading the trusted certificates is slow.
        tls = ssl.create_default_context() if url.startswith("https:") else None
        self._pools = urllib3.PoolManager(maxsize=MAX_IDLE_CONNECTIONS, ssl_context=tls)
        if proxy := proxy or _proxy_from_environment(self._origin):
            proxy_origin, proxy_login = _split_login(proxy)
            proxy_headers = urllib3.make_headers(proxy_basic_auth=proxy_login)
            self._pools = urllib3.ProxyManager(
                proxy_origin, proxy_headers=proxy_headers, maxsize=MAX_IDLE_CONNECTIONS, ssl_context=tls
            )
        self._pools.pool_classes_by_scheme = {"http": _HttpPool, "https": _HttpsPool}

    @contextmanager
    def request(
        self,
        method: str,
        path: str,
        body: bytes | None,
        cancellation: Cancellation,
        headers: Mapping[str, str] | None = None,
    ) -> Iterator["HttpResponse"]:
        """Send a request, and give its response as soon as the headers have arrived.

        Leaving the block before the body has been read closes the connection. Sending and reading raise NetworkError,
        Cancelled or DeadlineExceeded.
        """
        request_socket = _RequestSocket(cancellation)
        with closing(request_socket), cancellation.interrupting(request_socket.shut_down):
            response = self._send(method, path, body, headers, request_socket)
            try:
                yield HttpResponse(response, request_socket)
            finally:
                response.close()
                response.release_conn()

    def close(self) -> None:
        """Close the idle connections. The client can still be used afterwards."""
        self._pools.clear()

    def _send(
        self,
        method: str,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str] | None,
        request_socket: "_RequestSocket",
    ) -> urllib3.BaseHTTPResponse:
        timeout = urllib3.Timeout(connect=min(CONNECT_SECONDS, request_socket.cancellation.check()), read=None)
        headers = {**(headers or {}), **tracing.outgoing_headers()}
        previous = _current_request.set(request_socket)
        try:
            return self._pools.urlopen(
                method,
                self._origin + path,
                body=body,
                headers={**self._headers, **headers} if headers else self._headers,
                timeout=timeout,
                retries=False,
                redirect=False,
                preload_content=False,
            )
        except _NETWORK_ERRORS as error:
            request_socket.cancellation.check()
            raise NetworkError(
                error, stale_connection=request_socket.reused, connected=request_socket.connected
            ) from None
        finally:
            _current_request.reset(previous)


class HttpResponse:
    """A response whose body is still to be read. A compressed body is decompressed."""

    def __init__(self, response: urllib3.BaseHTTPResponse, request_socket: "_RequestSocket") -> None:
        self.status = response.status
        self.headers = response.headers
        self._socket = request_socket
        self._blocks = iter(partial(response.read1, READ_BYTES, decode_content=True), b"")

    def blocks(self) -> Iterator[bytes]:
        """Yield the body piece by piece. Each piece is all that one read has brought."""
        check, unpaused = self._socket.cancellation.check, 0
        try:
            for block in self._blocks:
                check()
                yield block
                unpaused += max(len(block), BYTES_PER_PAUSE // BLOCKS_PER_PAUSE)
                if unpaused >= BYTES_PER_PAUSE:
                    unpaused = 0
                    pause()  # a server that floods us never makes the read wait, so nothing else would run
        except _NETWORK_ERRORS as error:
            check()
            raise NetworkError(error) from None
        check()

    @property
    def has_backlog(self) -> bool:
        """Whether more of the body is waiting to be read. Over TLS, one read takes only one record of it."""
        return self._socket.is_readable()

    def text(self, max_bytes: int) -> str:
        """Read the body as UTF-8, stopping once `max_bytes` have come."""
        body = bytearray()
        for block in self.blocks():
            body += block
            if len(body) >= max_bytes:
                break
        return body.decode(errors="replace")

    def skip_end(self) -> None:
        """Read the end of the body if it arrives at once, so that the connection can be used again."""
        with suppress(*_NETWORK_ERRORS):
            self._socket.set_timeout(0.05)
            next(self._blocks, None)


class _RequestSocket:
    """Gives one request access to the socket that urllib3 picks for it, for as long as no other request has it."""

    def __init__(self, cancellation: Cancellation) -> None:
        self.cancellation = cancellation
        self.reused = self.connected = False
        self._connection: _Connection | None = None
        self._socket: socket.socket | None = None

    def attach(self, connection: "_Connection") -> None:
        self._connection, self._socket, self.reused = connection, connection.sock, connection.last_used_at is not None
        connection.used_by, self.connected = self, True
        self.cancellation.check()  # a cancellation during the connect had no socket to shut down

    def set_timeout(self, seconds: float) -> None:
        if sock := self._own_socket():
            sock.settimeout(seconds)

    def is_readable(self) -> bool:
        return bool((sock := self._own_socket()) and sock.fileno() >= 0 and urllib3.util.wait_for_read(sock, 0))

    def shut_down(self) -> None:
        if sock := self._own_socket():
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._connection and self._connection.used_by is self:
            self._connection.used_by, self._connection.last_used_at = None, time.monotonic()

    def _own_socket(self) -> socket.socket | None:
        return self._socket if self._connection and self._connection.used_by is self else None


_current_request = contextvars.ContextVar[_RequestSocket]("request")


class _Response(http.client.HTTPResponse):
    def begin(self) -> None:
        """Skip interim responses such as 103 Early Hints. http.client skips only 100 Continue."""
        super().begin()
        while 101 < self.status < 200:
            self.headers = None  # type: ignore[assignment]
            super().begin()

    def read1(self, n: int = -1) -> bytes:
        """Take all the chunks that have arrived. http.client takes one, and a model sends a chunk for each token."""
        if not (self.chunked and self.fp and n >= READ_BYTES):
            return super().read1(n)
        # `left` is what is to come of the current chunk: 0 if only its line break is, and None between two chunks.
        arrived, at, left, pieces = self.fp.peek()[:n], 0, self.chunk_left, []
        while True:
            if left:
                pieces.append(piece := arrived[at : at + left])
                at, left = at + len(piece), left - len(piece)
            if left or not (size := (_CHUNK_SIZE if left is None else _NEXT_CHUNK_SIZE).match(arrived, at)):
                break  # http.client reads the last chunk, and anything unusual
            at, left = size.end(), int(size[1], 16)
        if left == 0 and arrived.startswith(b"\r\n", at):
            at, left = at + 2, None
        self.fp.read(at)
        self.chunk_left = left
        return b"".join(pieces) or super().read1(n)


class _Connection(HTTPConnection):
    response_class = _Response
    used_by: _RequestSocket | None = None
    last_used_at: float | None = None

    def connect(self) -> None:
        super().connect()
        self.last_used_at = None

    @property
    def is_connected(self) -> bool:
        idle_too_long = self.last_used_at and time.monotonic() - self.last_used_at >= MAX_IDLE_SECONDS
        return not idle_too_long and super().is_connected

    def request(self, *arguments: Any, **options: Any) -> None:
        if self.is_closed:
            self.connect()
        _current_request.get().attach(self)
        self.timeout = None  # from here on, the deadline is the only limit
        super().request(*arguments, **options)


class _TlsConnection(_Connection, HTTPSConnection):
    pass


class _HttpPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _HttpsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TlsConnection


def _proxy_from_environment(origin: str) -> str | None:
    """The proxy that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` give. Plain HTTP to this machine never has one."""
    url, proxies = urlsplit(origin), urllib.request.getproxies_environment()
    is_local = url.scheme == "http" and re.fullmatch(r"localhost|127(\.[0-9]+){3}|::1", url.hostname or "")
    if is_local or not (proxy := proxies.get(url.scheme)) or urllib.request.proxy_bypass(url.netloc):
        return None
    if not (proxy := proxy if "://" in proxy else f"http://{proxy}").startswith(("http://", "https://")):
        raise SetupError(f"{url.scheme.upper()}_PROXY should be a URL that starts with http://.")
    return proxy


def _split_login(url: str) -> tuple[str, str | None]:
    """A URL's scheme, host and port, and its `user:password` if it has one."""
    parts = urlsplit(url)
    origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    if parts.username is None:
        return origin, None
    # urllib3 encodes the login as Latin-1, which then gives back exactly the bytes of the URL.
    return origin, unquote(f"{parts.username}:{parts.password or ''}".encode(), "latin-1")


def retry_after_seconds(header: str | None) -> float | None:
    """The wait that a `Retry-After` header asks for, as a number, which may have a fraction, or as a date."""
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", value := (header or "").strip()):
        return float(value)
    date = parsedate_tz(value)
    return max(0, mktime_tz(date) - time.time()) if date and date[0] < 9999 else None
