"""Brings a database up to this program's schema."""

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from chatsvc.errors import SetupError
from chatsvc.resources import shipped
from chatsvc.storage.database import Database

_ADVISORY_LOCK = int.from_bytes(b"chatsvc")


def require_migrated(database: Database) -> None:
    """Raises SetupError unless the schema is exactly this program's."""
    with database.read() as connection:
        if pending := _pending(connection):
            raise SetupError(f"{database.address} has migrations pending: {', '.join(pending)}. Run `chatsvc migrate`.")


def migrate(database: Database) -> list[str]:
    """Applies what is pending, in one transaction. Of several nodes that start together, one does the work."""
    with database.write() as connection:
        if database.is_postgresql:
            connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})")
            # A schema change that queues for a lock makes every later query queue behind it.
            connection.exec_driver_sql("SET LOCAL lock_timeout = '10s'")
        if pending := _pending(connection):
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(shipped("migrations")).replace("%", "%%"))
            command.upgrade(config, "head")
        return pending


def _pending(connection: Connection) -> list[str]:
    known = [script.revision for script in ScriptDirectory(shipped("migrations")).walk_revisions()][::-1]
    current = MigrationContext.configure(connection).get_current_revision()
    if current and current not in known:
        raise SetupError(
            f"The database's schema ({current}) is newer than this program's ({known[-1]}). Upgrade chatsvc."
        )
    return known[known.index(current) + 1 :] if current else known
