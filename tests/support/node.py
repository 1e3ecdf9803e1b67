"""`chatsvc` as a real process."""

import json
import os
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path

import httpx

from chatsvc.server.options import Launch, gunicorn_options
from chatsvc.settings import load_settings
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.migration import migrate
from tests.support.api import SECRET, Api
from tests.support.servers import Server, child_processes, eventually

COMMAND = [sys.executable, "-m", "chatsvc"]


def environment(settings):
    """This process's environment, with no CHATSVC_ variables but those that spell `settings`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CHATSVC_")}
    return inherited | dict(variables(settings))


def variables(settings, prefix="CHATSVC_"):
    for key, value in settings.items():
        if isinstance(value, dict) and key not in (
            "vars",
            "extra_body",
            "reply_schema",
            "parameters",
            "headers",
            "env",
            "approval",
            "price",
        ):
            yield from variables(value, f"{prefix}{key.upper()}__")
        elif value is not None:
            yield prefix + key.upper(), str(value) if isinstance(value, str | Path) else json.dumps(value)


class Node(Server):
    """One `chatsvc serve`. Its `api` speaks for alice, as a developer."""

    def __init__(self, settings, command=(*COMMAND, "serve"), **environ):
        super().__init__()
        self.settings = {"secret": SECRET, "data_dir": self.folder / "data", "port": self.port} | settings
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, limits=httpx.Limits())
        self.api = Api(self.http)
        self.command, self._environ = command, environ | {"TMPDIR": str(self.folder)}

    def start(self, wait=True):
        with (self.folder / "out").open("wb") as out:
            self.launch(*self.command, env=environment(self.settings) | self._environ, stdout=out)
        if wait:
            self.wait_for_workers()

    def wait_for_workers(self):
        self.wait_until(lambda: self.http.get("/healthz").is_success, [httpx.TransportError], 240)
        if expected := self.settings.get("workers"):
            eventually(lambda: len(self.workers()) == expected)

    @property
    def banner(self):
        return (self.folder / "out").read_text()

    def events(self, name):
        """The log lines of one kind."""
        lines = [json.loads(line) for line in self.log.splitlines() if line.startswith("{") and name in line]
        return [line for line in lines if line["event"] == name]

    def workers(self):
        """The IDs of the workers that are up."""
        return sorted({line["pid"] for line in self.events("worker_started")} & {*self.children()})

    def children(self):
        return child_processes(self.process)

    def stop(self):
        """As a power cut would."""
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None

    def __exit__(self, *_):
        self.http.close()
        super().__exit__()


class Workers(Node):
    """The processes that `chatsvc serve` ends in, which start in half the time without its checks and its banner."""

    def __init__(self, settings):
        super().__init__(settings)
        loaded = load_settings(overrides=self.settings, environ={})
        with closing(Database(loaded)) as database:
            migrate(database)
        options = gunicorn_options(loaded, 0)
        launch = Launch(None, None, {}, options | {"bind": f"127.0.0.1:{self.port}"})
        self.command = sys.executable, "-P", "-m", "chatsvc.server", json.dumps(launch)
