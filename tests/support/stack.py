"""The service inside the test's process, over whichever stores the test asked for."""

import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

import httpx
from click.testing import CliRunner

from chatsvc.app import Service
from chatsvc.cli import cli
from chatsvc.settings import load_settings
from chatsvc.settings.sources import merged
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.migration import migrate
from chatsvc.web.application import create_app
from tests.support.api import Api
from tests.support.node import Node, Workers, variables
from tests.support.servers import PostgreSQL, eventually


@cache
def empty_sqlite_database():
    """Migrating one for each test would take longer than most tests do."""
    with tempfile.TemporaryDirectory() as folder:
        with closing(Database(load_settings(overrides={"data_dir": folder}, environ={}))) as database:
            migrate(database)
        return Path(folder, "chatsvc.db").read_bytes()


@cache
def empty_postgresql_database(server):
    """The same for PostgreSQL."""
    url = server.new_database()
    with closing(Database(load_settings(overrides={"database_url": url}, environ={}))) as database:
        migrate(database)
    return url


@dataclass
class Clock:
    """The real time, until a test sets it."""

    fixed: datetime | None = None

    def __call__(self):
        return self.fixed or datetime.now(UTC)

    def set(self, moment):
        self.fixed = datetime.fromisoformat(moment)

    def advance(self, **span):
        self.fixed = self() + timedelta(**span)


@dataclass
class Stack:
    """Each `start` or `node` is one more worker on the same stores."""

    base: dict
    cleanup: ExitStack
    clock: Clock = field(default_factory=Clock)
    service: Service | None = None
    postgresql: PostgreSQL | None = None

    def settings(self, model=None, profile=None, **others):
        """`model` and `profile` are settings of the default ones."""
        return merged(
            merged(self.base, {"models": {"default": model or {}}, "profiles": {"default": profile or {}}}), others
        )

    def start(self, **settings):
        self.service = Service(self._with_database(settings), self.clock)
        self.cleanup.enter_context(closing(self.service))
        self.service.migrate()
        transport = httpx.WSGITransport(create_app(self.service))
        return Api(self.cleanup.enter_context(httpx.Client(transport=transport, base_url="http://chatsvc.test")))

    def node(self, **settings):
        """Real processes."""
        self._with_database(settings)
        return self.cleanup.enter_context(Workers(self.settings(**settings)))

    def serve(self, **settings):
        """The same, through the command itself."""
        return self.cleanup.enter_context(Node(self.settings(**settings)))

    def _with_database(self, settings):
        loaded = load_settings(overrides=self.settings(**settings), environ={})
        if not (loaded.database_url or (file := loaded.private_data_dir() / "chatsvc.db").exists()):
            file.write_bytes(empty_sqlite_database())
        elif self.postgresql and self.postgresql.is_unused(url := self.base["database_url"]):
            self.postgresql.replace(url, empty_postgresql_database(self.postgresql))
        return loaded

    def run(self, *arguments, input=None, **settings):
        """A command. A traceback fails the test."""
        env = dict(variables(self.settings(**settings)))
        return CliRunner().invoke(cli, [*map(str, arguments)], input, env, catch_exceptions=False)

    def redis(self, command):
        return self.service.stores.redis.call(command)

    def flush_redis(self):
        assert self.redis(lambda redis: redis.flushall())

    def sql(self, statement):
        with self.service.stores.database.write() as connection:
            result = connection.exec_driver_sql(statement)
            return [tuple(row) for row in result] if result.returns_rows else None

    def settle(self):
        """Waits until no background job is running or due. A turn starts its jobs before it answers."""
        eventually(lambda: self.service.jobs.idle)
