"""`chatsvc knowledge`."""

import sys
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import get_args

import click

from chatsvc.cli import listing
from chatsvc.cli.common import open_stores, operator, printable, with_progress
from chatsvc.domain.errors import ModelError
from chatsvc.domain.paging import iter_pages
from chatsvc.domain.text import repair_text
from chatsvc.knowledge.search import KnowledgeSearch
from chatsvc.knowledge.service import KnowledgeService
from chatsvc.knowledge.sync import FolderSync, Result
from chatsvc.memory.embeddings import Payer, QueryEmbedder
from chatsvc.memory.query import read_query
from chatsvc.models.catalog import load_embedding_models
from chatsvc.settings.schema import ProfileSettings

_name_argument = click.argument("name", type=repair_text, metavar="NAME")


@click.group()
def knowledge() -> None:
    """Fill and search the collections that profiles answer from."""


@knowledge.command()
@_name_argument
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--url-prefix", metavar="URL", help="Citations link to this, followed by the file's path.")
@click.option("--charset", metavar="NAME", help="The encoding of the text files, such as gbk. Unset: it is detected.")
def sync(name: str, folder: Path, url_prefix: str | None, charset: str | None) -> None:
    """Make a collection equal to a folder, reading only what has changed.

    A file that cannot be read is reported and the rest go on; the exit status is then 1.
    """
    service, counts = _open(name, create=True), Counter[Result]()
    run = FolderSync(service.stores.articles, service.settings.limits, name, folder, url_prefix, charset)
    for outcome in with_progress(service.sync(operator(), run), len(run.paths), "files"):
        counts[outcome.result] += 1
        kept = (
            " Its earlier version stays until the file is mended or deleted."
            if outcome.result == "unreadable" and outcome.key
            else ""
        )
        for note in outcome.notes:
            click.echo(printable(f"{outcome.id}: {note}{kept}"), err=True)
    click.echo(", ".join(f"{result} {counts[result]}" for result in get_args(Result)))
    if not service.profiles_with(name):
        click.echo(f'No profile answers from it yet. Give one the setting knowledge = ["{name}"].', err=True)
    _embed(service, name)
    sys.exit(bool(counts["unreadable"]))


@knowledge.command()
@_name_argument
def embed(name: str) -> None:
    """Make the vectors that a collection lacks, as after a restore or a change of model. `sync` does so too."""
    service = _open(name)
    service.stores.articles.require(name)
    click.echo(f"embedded {_embed(service, name)}")


@knowledge.command("list")
@click.argument("name", type=repair_text, metavar="[NAME]", required=False)
def list_collections(name: str | None) -> None:
    """List the collections, or the documents of one."""
    service = _open(create=True)
    if name:
        pages = iter_pages(partial(service.page, operator(), name), 1000)
        click.echo(listing.articles(it for page in pages for it in page))
    else:
        click.echo(listing.collections(service.collections(operator()), service.profiles_with))


@knowledge.command()
@_name_argument
@click.argument("message")
def search(name: str, message: str) -> None:
    """Show what a model would be given from a collection for a message."""
    service = _open(name)
    service.stores.articles.require(name)
    profile = next(iter(service.profiles_with(name)), "default")
    own = service.settings.profiles.get(profile, ProfileSettings()).model_copy(update={"knowledge": [name]})
    engine = KnowledgeSearch(service.stores, {profile: own}, service.models, QueryEmbedder(service.stores.ledger.add))
    query = read_query(message)
    found = engine.search(Payer(operator().user, None, profile), query) if query else []
    click.echo(printable("\n\n".join(f"[{it.id}] {it.title}\n{it.text}" for it in found)) or "Nothing was found.")


@knowledge.command()
@_name_argument
@click.option("--yes", is_flag=True, help="Do not ask first.")
def remove(name: str, yes: bool) -> None:
    """Delete a collection. Past turns keep what they were given from it."""
    service = _open()
    service.stores.articles.require(name)
    if not yes:
        click.confirm(f"Delete the collection '{name}'?", abort=True, err=True)
    service.remove(operator(), name)
    click.echo(f"The collection '{name}' is deleted.")


def _open(name: str | None = None, *, create: bool = False) -> KnowledgeService:
    """With a collection's name, the embedding models of its profiles are loaded."""
    stores, settings = open_stores(create=create)
    its_profiles = {key: it for key, it in settings.profiles.items() if name in it.knowledge}
    models = load_embedding_models(settings.model_copy(update={"profiles": its_profiles}))
    for model in models.values():
        click.get_current_context().with_resource(closing(model.encoder))
    return KnowledgeService(stores, settings, models)


def _embed(service: KnowledgeService, name: str) -> int:
    done = 0
    try:
        for count in service.embed(operator(), name):
            click.echo(f"{(done := done + count)} documents embedded", err=True)
    except ModelError as error:
        advice = f"Only words find the remaining documents until `chatsvc knowledge embed {name}` succeeds."
        raise click.ClickException(f"{error.for_operator} {advice}") from None
    return done
