"""Runs gunicorn with gevent workers. `chatsvc serve` checks the set-up, binds the port, and then executes this module.

It must be a fresh process, because psycopg, redis and ssl may only be imported after gevent has patched a worker.
"""

import gc
import json
import math
import os
import shutil
import sys
import tempfile
from typing import TYPE_CHECKING, Any

from gunicorn.app.base import BaseApplication

from chatsvc.server.worker import DrainingWorker
from chatsvc.settings import Settings, load_settings

if TYPE_CHECKING:
    from chatsvc.app import Service

# Time after the grace period for storing the replies that were interrupted.
CLOSING_SECONDS = 5


class Server(BaseApplication):  # type: ignore[misc]
    """The gunicorn application, on a socket that is already listening."""

    def __init__(self, settings: Settings, listener: int) -> None:
        self.settings = settings
        self.service: Service | None = None
        self._listener = listener
        super().__init__()

    def load_config(self) -> None:
        """Translate chatsvc's settings into gunicorn's."""
        settings = self.settings
        options = {
            "bind": f"fd://{self._listener}",
            "workers": settings.workers,
            "worker_class": DrainingWorker,
            # Resumed streams and idle keep-alives take connections too.
            "worker_connections": max(1000, 4 * settings.limits.running_turns),
            "timeout": settings.worker_timeout_seconds,
            "graceful_timeout": math.ceil(settings.grace_seconds) + CLOSING_SECONDS,
            "keepalive": settings.keepalive_seconds,
            "limit_request_field_size": 32768,  # a token that lists 200 groups takes about 11 KB
            "limit_request_line": 8190,  # filters in Chinese take nine bytes a character
            "control_socket_disable": True,
            "loglevel": "warning",
            "proc_name": "chatsvc",
            "on_exit": lambda _: shutil.rmtree(os.environ["PROMETHEUS_MULTIPROC_DIR"], ignore_errors=True),
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        """Build the service. This runs in each worker, after the fork."""
        from chatsvc import logs
        from chatsvc.app import Service
        from chatsvc.web.application import create_app

        logs.configure(self.settings.log_level)
        self.service = Service(self.settings)
        application = create_app(self.service)
        # Objects from start-up are never freed, so spare the garbage collector from scanning them while streams wait.
        gc.freeze()
        logs.log.info("worker_started", pid=os.getpid())
        return application


if __name__ == "__main__":
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = tempfile.mkdtemp(prefix="chatsvc-metrics-")
    Server(load_settings(overrides=json.loads(sys.argv[2])), int(sys.argv[1])).run()
