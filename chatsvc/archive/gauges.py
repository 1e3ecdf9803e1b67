"""The metrics that describe the whole deployment, and so come from its database."""

from collections.abc import Iterator
from contextlib import suppress

from chatsvc.domain.errors import StorageUnavailable
from chatsvc.metrics import Reading
from chatsvc.storage.stores import Stores


def read_gauges(stores: Stores) -> Iterator[Reading]:
    """There are none while the database is down, so that the other metrics can still be read."""
    with suppress(StorageUnavailable):
        shares = {
            (it.kind, it.name if it.kind == "profile" else ""): share for it, share in stores.budgets.shares().items()
        }
        description = "The share of the day's budget that is spent. For `user`, it is the highest of any user."
        yield Reading("chatsvc_budget_used_ratio", description, ["budget", "profile"], dict(shares.items()))
