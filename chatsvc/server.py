"""gunicorn with gevent workers. `chatsvc serve` checks everything, binds the port, and then becomes this program.

It is a fresh process because psycopg, redis and ssl must first be imported after a worker has patched itself.
"""

import gc
import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Generator
from types import FrameType
from typing import TYPE_CHECKING, Any

import gevent
from gunicorn.app.base import BaseApplication
from gunicorn.workers.ggevent import GeventWorker

from chatsvc.settings import Settings, load_settings

if TYPE_CHECKING:
    from chatsvc.app import Service

# Beyond the grace period, for storing the replies that it cut off.
CLOSING_SECONDS = 5


class Worker(GeventWorker):  # type: ignore[misc]
    def handle_exit(self, signal: int, frame: FrameType | None) -> None:
        super().handle_exit(signal, frame)
        if service := self.app.service:
            self._draining = gevent.spawn(service.worker.drain, service.settings.grace_seconds)

    def run(self) -> None:
        super().run()
        # gunicorn has waited for connections only, and a reply whose client has left has none.
        if draining := getattr(self, "_draining", None):
            while not draining.ready():
                self.notify()
                draining.join(1)
        self.app.service.close()


class Server(BaseApplication):  # type: ignore[misc]
    def __init__(self, settings: Settings, listener: int) -> None:
        self.settings = settings
        self.service: Service | None = None
        self._listener = listener
        super().__init__()

    def load_config(self) -> None:
        settings = self.settings
        options = {
            "bind": f"fd://{self._listener}",
            "workers": settings.workers,
            "worker_class": Worker,
            # Followers of a turn, and idle keep-alives, take connections too.
            "worker_connections": max(1000, 4 * settings.limits.running_turns),
            "timeout": settings.worker_timeout_seconds,
            "graceful_timeout": math.ceil(settings.grace_seconds) + CLOSING_SECONDS,
            "keepalive": 5,
            "limit_request_line": 8190,  # filters in Chinese take nine bytes a character
            "control_socket_disable": True,
            "loglevel": "warning",
            "proc_name": "chatsvc",
            "on_exit": lambda _: shutil.rmtree(os.environ["PROMETHEUS_MULTIPROC_DIR"], ignore_errors=True),
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        from psycopg import waiting

        from chatsvc import logs
        from chatsvc.app import Service
        from chatsvc.web.application import create_app

        waiting.wait = _wait_for_postgresql
        logs.configure(self.settings.log_level)
        self.service = Service(self.settings)
        application = create_app(self.service)
        # What start-up made lives for good, and the collector would walk all of it while streams wait.
        gc.freeze()
        logs.log.info("worker_started", pid=os.getpid())
        return application


def _wait_for_postgresql(
    gen: Generator[Any, Any, Any], fileno: int, interval: float = 0, timeout: float | None = None
) -> Any:
    """Waits on gevent's loop itself. psycopg's own way, through an emulated `poll`, takes half of a query's time."""
    hub = gevent.get_hub()
    try:
        wanted = next(gen)
        while True:
            # psycopg and gevent both spell readable as 1 and writable as 2.
            with hub.loop.io(fileno, int(wanted)) as watcher:
                hub.wait(watcher)
            wanted = gen.send(wanted)
    except StopIteration as done:
        return done.value


if __name__ == "__main__":
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = tempfile.mkdtemp(prefix="chatsvc-metrics-")
    Server(load_settings(overrides=json.loads(sys.argv[2])), int(sys.argv[1])).run()
