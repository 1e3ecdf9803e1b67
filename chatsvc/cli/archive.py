"""`chatsvc archive`: what the admin routes do, directly on the database."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Any, BinaryIO, get_args

import click
from pydantic import ValidationError

from chatsvc.archive.importing import Outcome, Report
from chatsvc.archive.service import ArchiveService, ExportFormat
from chatsvc.cli import listing
from chatsvc.cli.common import open_stores, operator, user_name, without_none
from chatsvc.domain.errors import InvalidRequest, SetupError
from chatsvc.domain.paging import PageRequest, iter_pages
from chatsvc.domain.validation import FilterModel, describe_errors
from chatsvc.storage.archive.queries import Filters
from chatsvc.storage.archive.statistics import Grouping
from chatsvc.storage.ledger import UsageFilters, UsageGrouping
from chatsvc.web.admin.schemas import ArchivedSessionPage, ArchivedTurn, ArchivedTurnPage, Stats, UsageReport
from chatsvc.web.inputs import Phrase
from chatsvc.web.native import schemas

PROGRESS_EVERY = 100

Command = Callable[..., None]
as_json = click.option("--json", "as_json", is_flag=True, help="Print what the admin route would answer.")


@click.group()
def archive() -> None:
    """Find, review, export, import and erase conversations."""


def open_archive(*, create: bool = False) -> ArchiveService:
    """The archive, for as long as the command runs."""
    return ArchiveService(*open_stores(create=create))


def options_of(model: type[FilterModel]) -> Callable[[Command], Command]:
    """A decorator that gives a command one option for each of these filters, and passes them to it as `filters`."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**options: Any) -> None:
            try:
                filters = model(**without_none(**{name: options.pop(name) for name in model.model_fields}))
            except ValidationError as error:
                raise InvalidRequest(describe_errors(error)) from None
            command(filters=filters, **options)

        for name, field in reversed(model.model_fields.items()):
            flags = ("--q", "-q") if name == "q" else (f"--{name.replace('_', '-')}",)
            run = click.option(*flags, name, help=field.description)(run)
        return run

    return decorate


filter_options = options_of(Filters)


def page_options(command: Command) -> Command:
    """Give a command the options `--limit`, `--cursor` and `--json`."""
    limit = click.option("--limit", default=50, type=click.IntRange(1, 1000), show_default=True, help="Rows to list.")
    return limit(click.option("--cursor", help="Where the page before ended.")(as_json(command)))


@archive.command()
@filter_options
@page_options
def sessions(filters: Filters, limit: int, cursor: str | None, as_json: bool) -> None:
    """Find sessions, newest first."""
    page = open_archive().sessions(operator(), filters, PageRequest(limit, cursor, descending=True))
    click.echo(ArchivedSessionPage.model_validate(page).model_dump_json() if as_json else listing.sessions(page))


@archive.command()
@filter_options
@page_options
def turns(filters: Filters, limit: int, cursor: str | None, as_json: bool) -> None:
    """Find turns, newest first."""
    page = open_archive().turns(operator(), filters, PageRequest(limit, cursor, descending=True))
    click.echo(ArchivedTurnPage.model_validate(page).model_dump_json() if as_json else listing.turns(page))


@archive.command()
@click.argument("session_id")
@click.option("--json", "as_json", is_flag=True, help="Print each turn as a line of JSON.")
def show(session_id: str, as_json: bool) -> None:
    """Print a session's whole transcript."""
    for batch in iter_pages(partial(open_archive().transcript, operator(), session_id), 1000):
        for turn in batch:
            click.echo(
                ArchivedTurn.model_validate(turn).model_dump_json() if as_json else listing.transcript_entry(turn)
            )


@archive.command()
@click.argument("session_id")
@click.argument("number", type=click.IntRange(1))
@as_json
def prompt(session_id: str, number: int, as_json: bool) -> None:
    """Print exactly what the model was sent for a turn."""
    sent = open_archive().prompts(operator(), session_id, number)
    click.echo(
        schemas.Prompt.from_prompts(*sent).model_dump_json() if as_json else "\n\n".join(map(listing.prompt, sent))
    )


@archive.command()
@click.argument("session_id")
@click.argument("number", type=click.IntRange(1))
@click.argument("phrase")
@as_json
def why(session_id: str, number: int, phrase: str, as_json: bool) -> None:
    """Say where the earlier passages with PHRASE went when a turn's prompt was built."""
    try:
        phrase = Phrase(phrase=phrase).phrase
    except ValidationError as error:
        raise InvalidRequest(describe_errors(error)) from None
    found = open_archive().explain(operator(), session_id, number, phrase)
    click.echo(schemas.Explanation.model_validate(found).model_dump_json() if as_json else listing.explanation(found))


@archive.command()
@click.option("--by", type=click.Choice(get_args(Grouping)), default="day", show_default=True, help="The grouping.")
@filter_options
@as_json
def stats(by: Grouping, filters: Filters, as_json: bool) -> None:
    """Print figures over the selected turns."""
    found = open_archive().stats(operator(), filters, by)
    click.echo(Stats.model_validate(found).model_dump_json() if as_json else listing.stats(found))


@archive.command()
@click.option(
    "--by", type=click.Choice(get_args(UsageGrouping)), default="day", show_default=True, help="The grouping."
)
@options_of(UsageFilters)
@as_json
def usage(by: UsageGrouping, filters: UsageFilters, as_json: bool) -> None:
    """Print tokens and cost from the ledger. Deleting sessions does not change them."""
    found = open_archive().usage(operator(), filters, by)
    click.echo(UsageReport.model_validate(found).model_dump_json() if as_json else listing.stats(found))


@archive.command()
@click.option("--format", "form", type=click.Choice(get_args(ExportFormat)), help="[default: by --output, or jsonl]")
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="[default: standard output]")
@filter_options
def export(form: ExportFormat | None, output: Path | None, filters: Filters) -> None:
    """Write whole sessions as JSONL, which `import` restores, or turns as CSV."""
    form = form or ("csv" if output and output.suffix.lower() == ".csv" else "jsonl")
    lines = open_archive().export(operator(), filters, form)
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
@click.option("--user", type=user_name, metavar="USER", help="The owner of the conversations that name none.")
@click.option("--profile", default="default", show_default=True, help="The profile for other products' conversations.")
def import_file(file: BinaryIO, user: str | None, profile: str) -> None:
    """Restore an export, or import conversations from elsewhere. It is safe to run twice.

    FILE may be from ChatGPT, Claude or DeepSeek (also as their zip), LibreChat, Open WebUI, ShareGPT or LangChain, or
    hold lists of "messages". A bad conversation is reported by its place and the rest go on; the exit status is then 1.
    """
    report = Report()
    for outcome in _with_progress(
        open_archive(create=True).import_file(operator(), file, user, profile, with_keys=True), file
    ):
        report.add(outcome)
        if outcome.problem:
            click.echo(outcome.problem, err=True)
    click.echo(listing.import_counts(report))
    sys.exit(bool(report.refused))


def _with_progress(outcomes: Iterator[Outcome], file: BinaryIO) -> Iterator[Outcome]:
    """A terminal gets a bar, and a log gets a line now and then."""
    size = os.fstat(file.fileno()).st_size if sys.stderr.isatty() and file.seekable() else 0
    with click.progressbar(length=size, label="Importing", file=sys.stderr, hidden=not size) as bar:
        for count, outcome in enumerate(outcomes, 1):
            yield outcome
            if size:
                bar.update(max(0, file.tell() - bar.pos))
            elif count % PROGRESS_EVERY == 0:
                click.echo(f"{count} conversations read", err=True)
        bar.update(size)


@archive.command()
@click.option("--session", "session_id", metavar="ID", help="The session to erase.")
@click.option("--user", type=user_name, metavar="USER", help="The user, all of whose sessions are to be erased.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
def erase(session_id: str | None, user: str | None, yes: bool) -> None:
    """Erase a session or a user for good, and print the counts."""
    if bool(session_id) == bool(user):
        raise click.UsageError("Give either --session or --user.")
    service = open_archive()
    if not yes:
        click.confirm(f"Erase {session_id or f'all sessions of {user}'} for good?", abort=True, err=True)
    erased = service.erase_user(operator(), user) if user else service.erase_session(operator(), session_id or "")
    click.echo(listing.counts(erased))


@archive.command()
def reindex() -> None:
    """Finish rebuilding the search index, if an upgrade was cut short. `migrate` and `serve` do so too."""
    open_archive(create=True)
    click.echo("The search index is up to date.")


@archive.command()
@click.option("--dry-run", is_flag=True, help="Count what is due, and erase nothing.")
def prune(dry_run: bool) -> None:
    """Erase now what has been idle for `delete_after_days`. A running service does so by itself."""
    service = open_archive()
    if not service.settings.sessions.delete_after_days:
        click.echo("sessions.delete_after_days is 0, so everything is kept.", err=True)
    erased = service.prune(operator(), dry_run=dry_run)
    click.echo(f"due: sessions {erased.sessions}, turns {erased.turns}" if dry_run else listing.counts(erased))
