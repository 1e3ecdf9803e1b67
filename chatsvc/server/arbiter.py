"""gunicorn's master process, with a reload that cannot take the service down."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from gunicorn.arbiter import Arbiter
from gunicorn.errors import HaltServer

from chatsvc.server.worker import RETIRE

POLL_SECONDS = 0.1


class ReloadingArbiter(Arbiter):  # type: ignore[misc]
    """On SIGHUP, the old workers retire only once all the new ones are serving."""

    def __init__(self, app: Any) -> None:
        super().__init__(app)
        self.has_served = False
        self._retired: dict[int, Any] = {}
        self._config: str | None = app.launch.config
        self._good_config = self._read_config()

    def spawn_worker(self) -> int:
        """Note the worker's heartbeat, which first changes when it has loaded the service."""
        pid: int = super().spawn_worker()
        self.WORKERS[pid].spawned_at = self.WORKERS[pid].tmp.last_update()
        return pid

    def handle_hup(self) -> None:
        """Start new workers, which read the settings anew."""
        old, launch = dict(self.WORKERS), self.app.launch
        self.app.launch, self.has_served = launch._replace(config=self._config, found={}), True
        config = self._read_config()
        new = {self.spawn_worker() for _ in range(self.num_workers)}
        give_up_at = time.monotonic() + self.cfg.timeout
        while new <= self.WORKERS.keys() and time.monotonic() < give_up_at:
            if all(_is_serving(self.WORKERS[pid]) for pid in new):
                self._good_config = config
                self._retire(set(old))
                return
            time.sleep(POLL_SECONDS)
            self.reap_workers()
        self.log.error("The reload failed, so the old workers go on with the old settings.")
        self.app.launch = launch
        self._retire(new)
        if self._good_config is not None:  # a worker that has to be replaced needs the old settings too
            with suppress(OSError):
                (copy := Path(os.environ["PROMETHEUS_MULTIPROC_DIR"], "settings.toml")).write_bytes(self._good_config)
                self.app.launch = launch._replace(config=str(copy))

    def stop(self, graceful: bool = True) -> None:
        """Also wait for the retired workers that are still finishing their turns."""
        for pid, worker in self._retired.items():
            with suppress(ChildProcessError):
                if os.waitpid(pid, os.WNOHANG) == (0, 0):
                    self.WORKERS[pid] = worker
        self._retired = {}
        super().stop(graceful)

    def reap_workers(self) -> None:
        """A worker that cannot start stops the server only if none has ever served. Otherwise it is tried again."""
        self.has_served = self.has_served or any(map(_is_serving, self.WORKERS.values()))
        try:
            super().reap_workers()
        except HaltServer:
            if not self.has_served:
                raise
            self.reap_workers()

    def _retire(self, pids: set[int]) -> None:
        """They are forgotten, or gunicorn would count them and stop some at once."""
        for pid in pids:
            if worker := self.WORKERS.get(pid):
                self.kill_worker(pid, RETIRE if _is_serving(worker) else signal.SIGKILL)
                self.WORKERS.pop(pid, None)
                self._retired[pid] = worker
                worker.tmp.close()

    def _read_config(self) -> bytes | None:
        with suppress(OSError):
            return Path(self._config).read_bytes() if self._config else None
        return None


def _is_serving(worker: Any) -> bool:
    return bool(worker.tmp.last_update() != worker.spawned_at)
