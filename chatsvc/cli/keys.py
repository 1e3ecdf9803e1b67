"""`chatsvc keys`."""

import click

from chatsvc.auth.keys import OWN_USER_PREFIX, ApiKeys
from chatsvc.cli import listing
from chatsvc.cli.common import open_stores, scope_option


@click.group()
def keys() -> None:
    """Create, list and revoke API keys, for backends and chat UIs."""


@keys.command()
@click.argument("name")
@scope_option
@click.option("--user-header", metavar="HEADER", help="The header that must name the user, such as X-User-Id.")
def create(name: str, scopes: tuple[str, ...], user_header: str | None) -> None:
    """Print a new key. It is not stored, and cannot be shown again."""
    key = ApiKeys(open_stores(create=True)[0].api_keys).create(name, scopes, user_header)
    user = f"that {user_header} names" if user_header else OWN_USER_PREFIX + name
    click.echo(f"This key acts for the user {user}. It is shown only now.", err=True)
    click.echo(key)


@keys.command("list")
def list_keys() -> None:
    """List the keys, without their secrets."""
    click.echo(listing.api_keys(open_stores(create=True)[0].api_keys.all()))


@keys.command()
@click.argument("name")
def revoke(name: str) -> None:
    """Make a key stop working, on every worker at once."""
    ApiKeys(open_stores()[0].api_keys).revoke(name)
    click.echo(f"The key '{name}' is revoked.")
