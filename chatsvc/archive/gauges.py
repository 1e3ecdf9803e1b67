"""The metrics that describe the whole deployment, and so come from its database."""

from collections.abc import Iterator
from contextlib import suppress

from chatsvc.archive.inbox import InboxWatcher
from chatsvc.domain.errors import StorageUnavailable
from chatsvc.metrics import Reading
from chatsvc.storage.ledger import UsageFilters
from chatsvc.storage.stores import Stores


def read_gauges(stores: Stores, watcher: InboxWatcher) -> Iterator[Reading]:
    """There are none while the database is down, so that the other metrics can still be read."""
    with suppress(StorageUnavailable):
        shares = {
            (it.kind, it.name if it.kind == "profile" else ""): share for it, share in stores.budgets.shares().items()
        }
        description = "The share of the day's budget that is spent. For `user`, it is the highest of any user."
        yield Reading("chatsvc_budget_used_ratio", description, ["budget", "profile"], dict(shares.items()))

        now = stores.clock()
        today = UsageFilters.model_validate({"since": str(now.astimezone(stores.archive.timezone).date())})
        costs: dict[tuple[str, ...], float] = {
            (it.key or "",): it.cost for it in stores.ledger.report("profile", today).items
        }
        yield Reading("chatsvc_cost_today", "What has been spent since midnight.", ["profile"], costs)

        entries = watcher.current().items
        kinds = {
            "waiting": [it for it in entries if it.session.handler == "human" and it.session.waiting_since],
            "approval": [it for it in entries if it.awaits_approval],
            "follow_up": [it for it in entries if it.session.handler == "bot" and it.session.needs_follow_up],
        }
        counts: dict[tuple[str, ...], float] = {(kind,): len(found) for kind, found in kinds.items()}
        yield Reading("chatsvc_inbox_sessions", "Sessions that need staff, up to 200 of a kind.", ["kind"], counts)
        waits: dict[tuple[str, ...], float] = {
            (kind,): (now - found[0].since).total_seconds() if found else 0 for kind, found in kinds.items()
        }
        yield Reading("chatsvc_inbox_longest_wait_seconds", "How long the first of them has waited.", ["kind"], waits)
