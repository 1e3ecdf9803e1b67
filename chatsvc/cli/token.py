"""`chatsvc token`."""

from datetime import timedelta

import click

from chatsvc.auth.tokens import Tokens
from chatsvc.cli.common import load_command_settings, scope_option, user_name


@click.command()
@click.argument("user", type=user_name)
@scope_option
@click.option("--hours", default=24, type=click.IntRange(1, 87600), show_default=True, help="How long it lasts.")
def token(user: str, scopes: tuple[str, ...], hours: int) -> None:
    """Print a JWT for USER."""
    click.echo(Tokens(load_command_settings()).issue(user, scopes, timedelta(hours=hours)))
