"""Brings a database up to the schema of this version."""

import math

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from chatsvc.domain.errors import SetupError
from chatsvc.resources import packaged_folder
from chatsvc.storage.sql.database import Database

_ADVISORY_LOCK = int.from_bytes(b"chatsvc")


def require_migrated(database: Database) -> None:
    """Raise SetupError unless the database has exactly this version's schema."""
    with database.read() as connection:
        if pending := _pending(connection):
            raise SetupError(f"{database.address} has migrations pending: {', '.join(pending)}. Run `chatsvc migrate`.")


def migrate(database: Database) -> list[str]:
    """Apply the pending migrations in one transaction, and return their names.

    If several nodes start together, one does the work while the others wait.
    """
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
