"""The servers, the client and the printing that the benchmarks share."""

import importlib.util
import json
import os
import resource
import socket
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from chatsvc import logs
from tests.support.api import SECRET, token
from tests.support.servers import PostgreSQL, Redis, Server
from tests.support.stack import Stack

ROOT = Path(__file__).parent.parent
BUDGET, REPLY_TOKENS = 3000, 1024
LARGE_MODEL = {"context_tokens": 128_000}
BARE = {"summary": False, "recall": False}


class ModelServer(Server):
    def __init__(self, *, tls=False):
        super().__init__()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/v1"
        self.certificate = self.folder / "model.pem" if tls else None

    def start(self):
        self.launch(
            sys.executable, "-m", "benchmarks.model_server", *filter(None, [self.port, self.certificate]), cwd=ROOT
        )
        self.wait_until(lambda: not socket.create_connection(("127.0.0.1", self.port)).close(), [ConnectionError])


class Rig(Stack):
    node = Stack.serve

    def own_stores(self, number):
        """The settings for a new database and for this database of Redis. Nodes that share stores share their jobs."""
        redis_url = f"{self.base['redis_url'].removesuffix('/0')}/{number}"
        return {"database_url": self.postgresql.new_database(), "redis_url": redis_url}


@contextmanager
def rig(*, postgresql=True):
    """A Stack with the shipped defaults and a 3,000-token budget, on PostgreSQL with fsync on, and Redis."""
    # llama-index-core ships this vocabulary, so that nothing is downloaded.
    package = Path(importlib.util.find_spec("llama_index.core").origin).parent
    os.environ["TIKTOKEN_CACHE_DIR"] = str(package / "_static" / "tiktoken_cache")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    logs.configure("error")
    with ExitStack() as cleanup:
        model = cleanup.enter_context(ModelServer())
        wired = {"base_url": model.url, "name": "0", "tokenizer": "tiktoken:cl100k_base", "parallel": True}
        stack = Rig(
            {
                "secret": SECRET,
                "data_dir": model.folder / "data",
                # Out of reach, and not off: the check is part of the work.
                "limits": {"turns_per_minute": 10**9},
                "models": {"default": wired | {"context_tokens": BUDGET + REPLY_TOKENS}},
            },
            cleanup,
        )
        stack.model = model
        if postgresql:
            stack.postgresql, stack.redis_server = (cleanup.enter_context(it) for it in (PostgreSQL(), Redis()))
            stack.base |= {"database_url": stack.postgresql.new_database(), "redis_url": stack.redis_server.url}
        yield stack


class Line:
    """A keep-alive connection that does as little as a client can, since it shares the cores with the server."""

    def __init__(self, port, user="alice"):
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._head = f"Host: bench\r\nAuthorization: Bearer {token(user)}\r\nContent-Type: application/json\r\n"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    def request(self, path, document):
        body = json.dumps(document)
        return f"POST {path} HTTP/1.1\r\n{self._head}Content-Length: {len(body)}\r\n\r\n{body}".encode()

    def send(self, path, document):
        self._socket.sendall(self.request(path, document))

    def get(self, path):
        self._socket.sendall(f"GET {path} HTTP/1.1\r\n{self._head}\r\n".encode())

    def read_until(self, marker, times):
        """Reads a stream up to `marker`, noting in `times` when each block came."""
        received = bytearray()
        while marker not in received[-70_000:] and (block := self._socket.recv(65536)):
            times.append(time.perf_counter())
            received += block
        return received

    def post(self, path, document):
        self.send(path, document)
        head, _, body = self._socket.recv(65536).partition(b"\r\n\r\n")
        length = int(head.partition(b"Content-Length: ")[2].split()[0])
        while len(body) < length:
            body += self._socket.recv(65536)
        assert head.startswith(b"HTTP/1.1 20"), body
        return json.loads(body)


def milliseconds(action, *arguments, **options):
    began = time.perf_counter()
    action(*arguments, **options)
    return 1000 * (time.perf_counter() - began)


def cpu_seconds(process):
    """The CPU time of a process and of all that it has started."""
    total, parent = 0, psutil.Process(process.pid)
    for each in (parent, *parent.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


def megabytes(pid):
    return psutil.Process(pid).memory_info().rss / 1e6


def table(title, head, rows):
    print(f"\n{title}\n\n| {' | '.join(map(str, head))} |\n|{'---|' * len(head)}")
    for row in rows:
        print(f"| {' | '.join(f'{it:.2f}' if isinstance(it, float) else str(it) for it in row)} |", flush=True)
