"""Runs gunicorn with gevent workers. `chatsvc serve` checks the set-up, binds the port, and then executes this module.

It must be a fresh process, because psycopg, redis and ssl may only be imported after gevent has patched a worker.
"""

import gc
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gunicorn.app.base import BaseApplication

from chatsvc.domain.errors import ChatError
from chatsvc.server.arbiter import ReloadingArbiter
from chatsvc.server.options import Launch
from chatsvc.server.worker import DrainingWorker

if TYPE_CHECKING:
    from chatsvc.app import Service
    from chatsvc.extension.core import ChatSvc

# At the default of 700, the collector runs several times in each turn, and finds next to nothing.
OBJECTS_PER_COLLECTION = 10_000


class Server(BaseApplication):  # type: ignore[misc]
    """The gunicorn application, on a socket that is already listening."""

    def __init__(self, launch: Launch) -> None:
        self.chat: ChatSvc | None = None
        self.service: Service | None = None
        self.launch = launch
        super().__init__()

    def load_config(self) -> None:
        """Set gunicorn's options."""
        for name, value in self.launch.gunicorn.items():
            self.cfg.set(name, value)
        self.cfg.set("worker_class", DrainingWorker)
        self.cfg.set("on_exit", lambda _: shutil.rmtree(os.environ["PROMETHEUS_MULTIPROC_DIR"], ignore_errors=True))

    def run(self) -> None:
        """Serve until told to stop."""
        ReloadingArbiter(self).run()

    def load(self) -> Any:
        """Build the service. This runs in each worker, after the fork."""
        try:
            return self._load()
        except ChatError as error:
            from chatsvc import logs

            logs.configure("error")
            logs.log.error("worker_cannot_start", cause=error.message)
            time.sleep(1)  # the master starts another at once
            sys.exit(ReloadingArbiter.WORKER_BOOT_ERROR)

    def _load(self) -> Any:
        gc.disable()  # collections slow the imports down, and find little
        from chatsvc import logs, tracing
        from chatsvc.extension.loading import import_app
        from chatsvc.storage.search.languages import load_detector

        self.chat = chat = import_app(self.launch.app)
        chat.config = Path(self.launch.config) if self.launch.config else chat.config
        chat.configure(self.launch.overrides)
        chat.configure(self.launch.found)
        logs.configure(chat.load_settings().log_level)
        if tracing.is_export_wanted() and tracing.can_export():
            tracing.start_export()
        self.service = chat.start(migrate=False)
        if not self.launch.is_local:
            self.service.tokens.require_strong_secrets()
        load_detector()
        # Objects from start-up are never freed, so spare the garbage collector from scanning them while streams wait.
        gc.freeze()
        gc.set_threshold(OBJECTS_PER_COLLECTION)
        gc.enable()
        logs.log.info("worker_started", pid=os.getpid())
        return chat.wsgi_app


if __name__ == "__main__":
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = tempfile.mkdtemp(prefix="chatsvc-metrics-")
    Server(Launch(*json.loads(sys.argv[1]))).run()
