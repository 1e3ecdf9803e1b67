"""Options and helpers that several commands share."""

import getpass
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import click

from chatsvc import logs
from chatsvc.auth.tokens import MAX_USER_CHARS, is_valid_user
from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.clock import utc_now
from chatsvc.domain.errors import SetupError
from chatsvc.extension.core import ChatSvc
from chatsvc.extension.loading import import_app
from chatsvc.settings import Settings, load_settings
from chatsvc.storage.sql.migration import migrate, require_migrated
from chatsvc.storage.stores import Stores

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
PROGRESS_EVERY = 200

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def config_file() -> Path | None:
    """The file that `--config` names, if any."""
    file: Path | None = click.get_current_context().find_root().params["config"]
    return file


def load_command_settings(overrides: dict[str, Any] | None = None) -> Settings:
    """Load the settings, and log only warnings and audit lines, so that they do not drown the command's output."""
    settings = load_settings(config_file(), overrides)
    logs.configure("warning")
    return settings


def load_app(name: str | None, overrides: dict[str, Any]) -> ChatSvc:
    """The object that `--app` names, or a plain one, with the command's settings. Only warnings are logged."""
    chat = import_app(name)
    chat.config = config_file() or chat.config
    chat.configure(overrides)
    logs.configure("warning")
    return chat


def open_stores(*, create: bool = False) -> tuple[Stores, Settings]:
    """The stores, for as long as the command runs. With `create`, the database is made or upgraded first."""
    settings = load_command_settings()
    stores = click.get_current_context().with_resource(closing(Stores(settings, utc_now)))
    if create:
        migrate(stores.database, show_indexing)
    require_migrated(stores.database)
    return stores, settings


def operator() -> Caller:
    """The caller for audit lines. It needs no token, since whoever can read the settings can read the database."""
    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        name = str(os.getuid())
    return Caller(f"cli:{name}", frozenset([Scope.ADMIN]))


def with_progress(items: Iterable[T], total: int, unit: str) -> Iterator[T]:
    """A terminal gets a bar, and a log gets a line now and then."""
    is_terminal = sys.stderr.isatty()
    with click.progressbar(length=total, label=unit.capitalize(), file=sys.stderr, hidden=not is_terminal) as bar:
        for count, item in enumerate(items, 1):
            yield item
            bar.update(1)
            if not is_terminal and count % PROGRESS_EVERY == 0 and count <= total:
                click.echo(f"{count} of {total} {unit}", err=True)


def show_indexing(sessions_left: int) -> None:
    """Show how far a migration has come with the search index."""
    click.echo(f"Rebuilding the search index; sessions left: {sessions_left}", err=True)


app_option = click.option("--app", metavar="MODULE:NAME", help="A ChatSvc object, for its settings, tools and hooks.")
scope_option = click.option(
    "--scope", "scopes", multiple=True, type=click.Choice([*map(str, Scope)]), help="May be repeated."
)


def model_options(command: F) -> F:
    """Give a command the options `--model-url` and `--model`."""
    url = click.option("--model-url", metavar="URL", help="An OpenAI-compatible server, for the default model.")
    name = click.option("--model", metavar="NAME", help="The default model's name.")
    return url(name(command))


def model_overrides(model_url: str | None, model: str | None) -> dict[str, Any]:
    """The settings that `--model-url` and `--model` stand for."""
    return {"models": {"default": without_none(base_url=model_url, name=model)}}


def without_none(**values: Any) -> dict[str, Any]:
    """The options that were given."""
    return {name: value for name, value in values.items() if value is not None}


def require_profile(settings: Settings, name: str) -> None:
    """Raise SetupError unless there is a profile with this name."""
    if name not in settings.profiles:
        raise SetupError(f"There is no profile called '{name}'; there are: {', '.join(settings.profiles)}.")


def user_name(text: str) -> str:
    """Validate an argument that names a user."""
    if not is_valid_user(text):
        raise ValueError(f"it should be 1 to {MAX_USER_CHARS} characters of text")
    return text


def printable(text: str) -> str:
    """Replace control characters, so that a terminal does not obey escape sequences in a conversation."""
    return _CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))
