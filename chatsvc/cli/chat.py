import sys
from collections.abc import Iterator
from contextlib import closing, suppress

import click

from chatsvc.app import Service
from chatsvc.chat.events import Ask, Delta, Done
from chatsvc.chat.following import Following
from chatsvc.cli.common import model_options, model_overrides, printable, require_profile, settings_in_force, user_name
from chatsvc.domain import Caller, Scope
from chatsvc.errors import ChatError
from chatsvc.storage.migration import migrate
from chatsvc.text import repaired


@click.command()
@click.option("--user", default="me", type=user_name, metavar="USER", show_default=True, help="Whose session it is.")
@click.option("--profile", default="default", show_default=True, help="The profile of a new session.")
@click.option("--session", "session_id", metavar="ID", help="Carry on with this session.")
@model_options
def chat(user: str, profile: str, session_id: str | None, model_url: str | None, model: str | None) -> None:
    """Hold a conversation in the terminal. It needs no running service.

    Each line is a message. Ctrl-C stops a reply, and Ctrl-D ends the conversation.
    """
    settings = settings_in_force(model_overrides(model_url, model))
    require_profile(settings, profile)
    caller, failed = Caller(user, frozenset([Scope.DEVELOPER])), False
    with closing(Service(settings)) as service:
        migrate(service.stores.database)
        if session_id:
            service.sessions.get(caller, session_id)
        elif greeting := settings.profiles[profile].greeting:
            click.echo(greeting)
        for message in _messages():
            try:
                session_id = session_id or service.sessions.create(caller, profile).id
                _show(service, caller, service.pipeline.start(caller, session_id, Ask(message)))
            except ChatError as error:
                click.secho(f"Error: {error.for_operator}", fg="red", err=True)
                failed = True
    if session_id:
        click.secho(f"Carry on with: chatsvc chat --session {session_id}", dim=True, err=True)
    sys.exit(failed and not sys.stdin.isatty())


def _messages() -> Iterator[str]:
    if sys.stdin.isatty():
        import readline  # noqa: F401  (gives `input` line editing that knows wide characters)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if message := repaired(input("\n> " if sys.stdin.isatty() else "")).strip():
                yield message


def _show(service: Service, caller: Caller, following: Following) -> None:
    try:
        for event in following.events():
            match event:
                case Delta(text):
                    click.echo(printable(text), nl=False)
                case Done(turn):
                    click.echo(" [cut off]" if turn.finish_reason == "length" else "")
                    turn.raise_if_failed()
    except KeyboardInterrupt:
        service.turns.cancel(caller, following.session.id, following.turn.number)
        click.echo(" [stopped]")
