"""`chatsvc migrate`."""

from contextlib import closing

import click

from chatsvc.cli.common import load_command_settings, show_indexing
from chatsvc.storage.sql import migration
from chatsvc.storage.sql.database import Database


@click.command()
@click.option("--check", is_flag=True, help="Change nothing, and exit with 1 if migrations are pending.")
def migrate(check: bool) -> None:
    """Upgrade the database to this program's schema, and rebuild its search index if that is due."""
    with closing(Database(load_command_settings())) as database:
        if check:
            migration.require_migrated(database)
        elif applied := migration.migrate(database, show_indexing):
            click.echo(f"Applied {', '.join(applied)}.")
        click.echo(f"{database.address} is up to date.")
