"""`chatsvc archive`: the admin routes' work, straight on the database."""

import getpass
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial, wraps
from pathlib import Path
from typing import Any, BinaryIO, get_args

import click
from pydantic import ValidationError

from chatsvc.app import utc_now
from chatsvc.archive.archive import Archive, ExportFormat
from chatsvc.archive.importing import Report
from chatsvc.cli import listing
from chatsvc.cli.common import given, settings_in_force, user_name
from chatsvc.domain import Caller, Scope
from chatsvc.errors import InvalidRequest, SetupError
from chatsvc.storage.filters import Filters
from chatsvc.storage.migration import migrate, require_migrated
from chatsvc.storage.paging import PageRequest, pages
from chatsvc.storage.stores import Stores
from chatsvc.storage.tallies import Grouping
from chatsvc.validation import describe
from chatsvc.web import admin, shapes

Command = Callable[..., None]
as_json = click.option("--json", "as_json", is_flag=True, help="Print what the admin route would answer.")


@click.group()
def archive() -> None:
    """Find, review, export, import and erase conversations."""


def _opened(*, create: bool = False) -> Archive:
    settings = settings_in_force()
    stores = click.get_current_context().with_resource(closing(Stores(settings, utc_now)))
    if create:
        migrate(stores.database)
    require_migrated(stores.database)
    return Archive(stores, settings)


def _operator() -> Caller:
    """Whoever can read the settings can read the database, so there is no token to ask for."""
    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        name = str(os.getuid())
    return Caller(f"cli:{name}", frozenset([Scope.ADMIN]))


def filtered(command: Command) -> Command:
    @wraps(command)
    def run(**options: Any) -> None:
        try:
            filters = Filters(**given(**{name: options.pop(name) for name in Filters.model_fields}))
        except ValidationError as error:
            raise InvalidRequest(describe(error)) from None
        command(filters=filters, **options)

    for name, field in reversed(Filters.model_fields.items()):
        flags = ("--q", "-q") if name == "q" else (f"--{name}",)
        run = click.option(*flags, name, help=field.description)(run)
    return run


def paged(command: Command) -> Command:
    limit = click.option("--limit", default=50, type=click.IntRange(1, 1000), show_default=True, help="Rows to list.")
    return limit(click.option("--cursor", help="Where the page before ended.")(as_json(command)))


@archive.command()
@filtered
@paged
def sessions(filters: Filters, limit: int, cursor: str | None, as_json: bool) -> None:
    """Find sessions, newest first."""
    page = _opened().sessions(_operator(), filters, PageRequest(limit, cursor, descending=True))
    click.echo(admin.ArchivedSessionPage.of(page).model_dump_json() if as_json else listing.sessions(page))


@archive.command()
@filtered
@paged
def turns(filters: Filters, limit: int, cursor: str | None, as_json: bool) -> None:
    """Find turns, newest first."""
    page = _opened().turns(_operator(), filters, PageRequest(limit, cursor, descending=True))
    click.echo(admin.ArchivedTurnPage.of(page).model_dump_json() if as_json else listing.turns(page))


@archive.command()
@click.argument("session_id")
@click.option("--json", "as_json", is_flag=True, help="Print each turn as a line of JSON.")
def show(session_id: str, as_json: bool) -> None:
    """Print a session's whole transcript."""
    for batch in pages(partial(_opened().transcript, _operator(), session_id), 1000):
        for turn in batch:
            click.echo(admin.ArchivedTurn.of(turn).model_dump_json() if as_json else listing.transcript_entry(turn))


@archive.command()
@click.argument("session_id")
@click.argument("number", type=click.IntRange(1))
@as_json
def prompt(session_id: str, number: int, as_json: bool) -> None:
    """Print exactly what the model was sent for a turn."""
    sent = _opened().prompts(_operator(), session_id, number)
    click.echo(shapes.Prompt.sent(*sent).model_dump_json() if as_json else "\n\n".join(map(listing.prompt, sent)))


@archive.command()
@click.option("--by", type=click.Choice(get_args(Grouping)), default="day", show_default=True, help="The grouping.")
@filtered
@as_json
def stats(by: Grouping, filters: Filters, as_json: bool) -> None:
    """Print figures over the selected turns."""
    found = _opened().stats(_operator(), filters, by)
    click.echo(admin.Stats.of(found).model_dump_json() if as_json else listing.stats(found))


@archive.command()
@click.option("--format", "form", type=click.Choice(get_args(ExportFormat)), help="[default: by --output, or jsonl]")
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="[default: standard output]")
@filtered
def export(form: ExportFormat | None, output: Path | None, filters: Filters) -> None:
    """Write whole sessions as JSONL, which `import` restores, or turns as CSV."""
    form = form or ("csv" if output and output.suffix.lower() == ".csv" else "jsonl")
    lines = _opened().export(_operator(), filters, form)
    if not output:
        sys.stdout.buffer.writelines(lines)
        return
    try:
        if output.exists() and not output.is_file():
            raise SetupError(f"{output} is not a regular file; leave out --output to write to a pipe.")
        # An export that fails must not replace the last good one, or pass for a whole one.
        with tempfile.TemporaryDirectory(dir=output.resolve().parent) as scratch:
            (draft := Path(scratch, output.name)).touch(0o600)
            with draft.open("wb") as file:
                file.writelines(lines)
            draft.replace(output.resolve())
    except OSError as error:
        raise SetupError(f"Cannot write {output}: {error.strerror}.") from None


@archive.command("import")
@click.argument("file", type=click.File("rb"))
@click.option("--user", type=user_name, metavar="USER", help='Whom lists of "messages" are to belong to.')
@click.option("--profile", default="default", show_default=True, help='The profile for lists of "messages".')
def import_file(file: BinaryIO, user: str | None, profile: str) -> None:
    """Restore an export, or import OpenAI-style JSONL. It is safe to run twice.

    A bad line is reported by number and the rest go on; the exit status is then 1.
    """
    report = Report()
    for outcome in _opened(create=True).import_lines(_operator(), _with_progress(file), user, profile):
        report.add(outcome)
        if outcome.problem:
            click.echo(f"line {outcome.line}: {outcome.problem}", err=True)
    click.echo(listing.counts(report))
    sys.exit(bool(report.refused))


def _with_progress(file: BinaryIO) -> Iterator[bytes]:
    size = os.fstat(file.fileno()).st_size if file.seekable() and sys.stderr.isatty() else 0
    with click.progressbar(length=size, label="Importing", file=sys.stderr, hidden=not size) as bar:
        for number, line in enumerate(file, 1):
            yield line
            bar.update(len(line))
            if not size and number % 1000 == 0:
                click.echo(f"{number} lines read", err=True)


@archive.command()
@click.option("--session", "session_id", metavar="ID", help="The session to erase.")
@click.option("--user", type=user_name, metavar="USER", help="The user, all of whose sessions are to be erased.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
def erase(session_id: str | None, user: str | None, yes: bool) -> None:
    """Erase a session or a user for good, and print the counts."""
    if bool(session_id) == bool(user):
        raise click.UsageError("Give either --session or --user.")
    opened = _opened()
    if not yes:
        click.confirm(f"Erase {session_id or f'all sessions of {user}'} for good?", abort=True, err=True)
    erased = opened.erase_user(_operator(), user) if user else opened.erase_session(_operator(), session_id or "")
    click.echo(listing.counts(erased))


@archive.command()
@click.option("--dry-run", is_flag=True, help="Count what is due, and erase nothing.")
def prune(dry_run: bool) -> None:
    """Erase now what has been idle for `delete_after_days`. A running service does so by itself."""
    opened = _opened()
    if not opened.settings.sessions.delete_after_days:
        click.echo("sessions.delete_after_days is 0, so everything is kept.", err=True)
    erased = opened.prune(_operator(), dry_run=dry_run)
    click.echo(f"due: sessions {erased.sessions}, turns {erased.turns}" if dry_run else listing.counts(erased))
