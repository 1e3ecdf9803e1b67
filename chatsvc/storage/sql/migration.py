"""Brings a database up to the schema of this version, and its search index up to this version's analysis."""

import math
from collections.abc import Callable

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from chatsvc import metrics
from chatsvc.domain.errors import SetupError
from chatsvc.logs import log
from chatsvc.resources import packaged_folder
from chatsvc.storage.indexing import Indexer
from chatsvc.storage.sql.database import Database

_ADVISORY_LOCK = int.from_bytes(b"chatsvc")
REPORT_SECONDS = 5

# Is told how many sessions are still to be indexed. The last call has 0, and there is none if none were.
Progress = Callable[[int], object]


def log_progress(sessions_left: int) -> None:
    """The `Progress` of a process that has no terminal."""
    log.info("reindexing", sessions_left=sessions_left)


def require_migrated(database: Database) -> None:
    """Raise SetupError unless the database has exactly this version's schema, and its index is complete."""
    with database.read() as connection:
        if pending := _pending(connection):
            raise SetupError(f"{database.address} has migrations pending: {', '.join(pending)}. Run `chatsvc migrate`.")
    if left := Indexer(database).sessions_left():
        raise SetupError(f"{database.address} has {left} sessions that are not indexed yet. Run `chatsvc migrate`.")


def migrate(database: Database, progress: Progress = log_progress) -> list[str]:
    """Apply the pending migrations, index the sessions that they mark, and return the migrations' names.

    If it is cut short, the next call goes on from there.
    """
    applied, indexer = _upgrade_schema(database), Indexer(database)
    if left := indexer.sessions_left():
        progress(left)
    while left:
        metrics.sessions_to_reindex.set(left)
        indexer.rebuild(REPORT_SECONDS)
        progress(left := indexer.sessions_left())
    metrics.sessions_to_reindex.set(0)
    return applied


def _upgrade_schema(database: Database) -> list[str]:
    """It takes one transaction. If several nodes start together, one does the work while the others wait."""
    with database.write(math.inf) as connection:
        if database.is_postgresql:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})")
            # A schema change that queues for a lock makes every later query queue behind it.
            connection.exec_driver_sql("SET LOCAL lock_timeout = '10s'")
        if pending := _pending(connection):
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(packaged_folder("migrations")).replace("%", "%%"))
            command.upgrade(config, "head")
        return pending


def _pending(connection: Connection) -> list[str]:
    known = [script.revision for script in ScriptDirectory(packaged_folder("migrations")).walk_revisions()][::-1]
    current = MigrationContext.configure(connection).get_current_revision()
    if current and current not in known:
        raise SetupError(
            f"The database's schema ({current}) is newer than this program's ({known[-1]}). Upgrade chatsvc."
        )
    return known[known.index(current) + 1 :] if current else known
