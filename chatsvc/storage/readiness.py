"""Checks that the database would take a turn, which is more than that it answers."""

import math
import secrets
import time

from chatsvc.domain.clock import utc_now
from chatsvc.domain.errors import StorageUnavailable
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import UtcDateTime
from chatsvc.storage.sql.statements import BoundStatement, Statement

CHECK_SECONDS = 3
# A passed check stands for this long, unless the database fails meanwhile, so that probes cannot flood it with writes.
VALID_SECONDS = 1
# The probe is larger than most turns, so that it fails on a disk that is nearly full.
_PROBE_CHARS = 64_000

_TABLES_OF_A_TURN = (
    "sessions",
    "turns",
    "summaries",
    "frames",
    "jobs",
    "session_counters",
    "allowances",
    "search_index",
    "passages",
)


class ReadinessCheck:
    """Writes to the database in the way that a turn does, and leaves nothing behind."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._passed_at, self._failures_then = -math.inf, 0

    def run(self) -> None:
        """Raise StorageUnavailable, saying whether reads still work, unless a turn could be stored now."""
        with self._database.read(CHECK_SECONDS) as connection:
            connection.exec_driver_sql("SELECT 1")
        if time.monotonic() - self._passed_at < VALID_SECONDS and self._database.failures == self._failures_then:
            return
        try:
            self._database.execute_batch(_probe(), CHECK_SECONDS)
        except StorageUnavailable as error:
            failure = StorageUnavailable("The database can be read, but not written. It may be full or read-only.")
            failure.detail = error.detail
            raise failure from None
        self._passed_at, self._failures_then = time.monotonic(), self._database.failures


# These touch no row, but need their tables to exist and to be writable.
_TOUCH_TABLES = [Statement(f"DELETE FROM {table} WHERE 1 = 0").bind() for table in _TABLES_OF_A_TURN]
_INSERT_PROBE = Statement(
    """INSERT INTO sessions (id, user_id, profile, title, metadata, created_at, last_active_at, version)
    VALUES (:id, '', '', :title, '{{}}', :now, :now, '')""",
    now=UtcDateTime,
)
_DELETE_PROBE = Statement("DELETE FROM sessions WHERE id = :id")


def _probe() -> list[BoundStatement]:
    name = f"probe {secrets.token_hex(8)}"
    insert = _INSERT_PROBE.bind(id=name, title=" " * _PROBE_CHARS, now=utc_now())
    return [*_TOUCH_TABLES, insert, _DELETE_PROBE.bind(id=name)]
