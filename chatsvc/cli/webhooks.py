"""`chatsvc webhooks`."""

from typing import get_args

import click

from chatsvc.cli import listing
from chatsvc.cli.archive import open_archive, page_options
from chatsvc.cli.common import operator, user_name
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.webhooks import DeliveryStatus
from chatsvc.web.admin.schemas import DeliveryPage


@click.group()
def webhooks() -> None:
    """See and retry the events that a receiver has not acknowledged."""


@webhooks.command("list")
@click.option("--status", type=click.Choice(get_args(DeliveryStatus)), help="[default: both]")
@page_options
def list_deliveries(status: DeliveryStatus | None, limit: int, cursor: str | None, as_json: bool) -> None:
    """List them, oldest first."""
    page = open_archive().deliveries(operator(), status, PageRequest(limit, cursor))
    click.echo(DeliveryPage.model_validate(page).model_dump_json() if as_json else listing.deliveries(page))


@webhooks.command()
@click.argument("delivery_id", metavar="[ID]", type=user_name, required=False)
def retry(delivery_id: str | None) -> None:
    """Have a running service send one of them again now, or with no ID, all of them."""
    click.echo(f"deliveries due now: {open_archive().retry_deliveries(operator(), delivery_id)}")
