"""Faults between the stores and the database. They choose writes by their SQL, so they need to know of no store."""

import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from chatsvc.domain.errors import StorageUnavailable
from chatsvc.storage.sql.database import Database
from tests.support.servers import eventually


@dataclass
class Batch:
    """A transaction that is on its way to the database."""

    statements: list
    commit: object

    def values_of(self, start):
        """The parameters of its first statement that begins so, or None."""
        texts = (" ".join(str(it.statement.by_dialect["sqlite"]).split()) for it in self.statements)
        return next((it.values for it, sql in zip(self.statements, texts, strict=True) if sql.startswith(start)), None)

    @property
    def turn(self):
        """The values with which it moves a turn on, or an empty dict."""
        return self.values_of("UPDATE turns SET reply = :reply") or {}

    @property
    def is_checkpoint(self):
        return self.turn.get("status_before") == self.turn.get("status") == "running"

    @property
    def ends_a_run(self):
        return self.turn.get("status_before") == "running" and not self.is_checkpoint

    @property
    def renews_leases(self):
        return self.values_of("UPDATE turns SET lease_until") is not None


@dataclass
class Outage:
    """Reports the chosen batches as failed. With `committed`, they take effect all the same."""

    chooses: object
    committed: bool = False
    times: float = float("inf")
    lost: list = field(default_factory=list)

    def __call__(self, batch):
        if len(self.lost) >= self.times or not self.chooses(batch):
            return batch.commit()
        self.lost.append(batch)
        if self.committed:
            with suppress(StorageUnavailable):
                batch.commit()
        raise StorageUnavailable("The database is not available.")


def intercept(monkeypatch, handle):
    """Give every batch of this process to `handle`, which returns its rows or raises. Returns `handle`."""
    execute = Database.execute_batch

    def intercepted(database, statements, *options):
        batch = Batch(list(statements), lambda: execute(database, batch.statements, *options))
        return handle(batch)

    monkeypatch.setattr(Database, "execute_batch", intercepted)
    return handle


def lose_worker(stack):
    """Ends the lease of the only turn, and waits until its failure is recorded."""
    eventually(lambda: stack.sql("UPDATE turns SET lease_until = 0 RETURNING status") == [("failed",)])


class Interleaving:
    """Has something happen between two reads of a request that this thread makes, before the request first writes."""

    def __init__(self, monkeypatch):
        self._thread, self._reads_left, self._action, self.was_reached = threading.current_thread(), 0, None, False
        read, fetch, write = Database.read, Database.fetch, Database.write

        @contextmanager
        def counted_read(*call, **options):
            with read(*call, **options) as connection:
                yield connection
            self._count()

        def counted_fetch(*call):
            rows = fetch(*call)
            self._count()
            return rows

        def last_write(*call, **options):
            if threading.current_thread() is self._thread:
                self._reads_left = 0
            return write(*call, **options)

        for name, method in {"read": counted_read, "fetch": counted_fetch, "write": last_write}.items():
            monkeypatch.setattr(Database, name, method)

    @contextmanager
    def after(self, reads, action):
        self._reads_left, self._action, self.was_reached = reads, action, False
        yield
        self._reads_left = 0

    def _count(self):
        if threading.current_thread() is self._thread and self._reads_left:
            self._reads_left -= 1
            if not self._reads_left:
                self.was_reached = True
                self._action()
