"""`chatsvc chat`."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress

import click

from chatsvc.app import Service
from chatsvc.cli.common import (
    load_command_settings,
    model_options,
    model_overrides,
    printable,
    require_profile,
    user_name,
)
from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import ChatError
from chatsvc.domain.events import Delta, Done
from chatsvc.domain.requests import ExistingSession, TurnRequest
from chatsvc.domain.text import repair_text
from chatsvc.turns.handle import TurnHandle


@click.command()
@click.option("--user", default="me", type=user_name, metavar="USER", show_default=True, help="Whose session it is.")
@click.option("--profile", default="default", show_default=True, help="The profile of a new session.")
@click.option("--session", "session_id", metavar="ID", help="Continue this session.")
@model_options
def chat(user: str, profile: str, session_id: str | None, model_url: str | None, model: str | None) -> None:
    """Hold a conversation in the terminal. It needs no running service.

    Each line is a message. Ctrl-C stops a reply, and Ctrl-D ends the conversation.
    """
    settings = load_command_settings(model_overrides(model_url, model))
    require_profile(settings, profile)
    caller, failed = Caller(user, frozenset([Scope.DEVELOPER])), False
    with closing(Service(settings, own_jobs_only=True)) as service:
        service.migrate()
        if session_id:
            service.sessions.get(caller, session_id)
        elif greeting := settings.profiles[profile].greeting:
            click.echo(greeting)
        for message in _messages():
            try:
                session_id = session_id or service.sessions.create(caller, profile).id
                _show(
                    service, caller, service.pipeline.start(caller, TurnRequest(ExistingSession(session_id), message))
                )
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
            if message := repair_text(input("\n> " if sys.stdin.isatty() else "")).strip():
                yield message


def _show(service: Service, caller: Caller, handle: TurnHandle) -> None:
    try:
        for event in handle.events():
            match event:
                case Delta(text):
                    click.echo(printable(text), nl=False)
                case Done(turn):
                    click.echo(turn.notice or (" [cut off]" if turn.finish_reason == "length" else ""))
                    turn.raise_if_failed()
    except KeyboardInterrupt:
        service.turns.cancel(caller, handle.session.id, handle.turn.number)
        click.echo(" [stopped]")
