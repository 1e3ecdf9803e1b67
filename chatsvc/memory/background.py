"""Asks a model for a summary or a title, while no user is waiting for the answer."""

import math
from collections.abc import Sequence
from contextlib import suppress

from chatsvc.concurrency import Cancellation, Cancelled
from chatsvc.domain.sessions import Session
from chatsvc.domain.spending import Purpose
from chatsvc.domain.turns import Usage
from chatsvc.memory.summary_scheduler import SummaryScheduler
from chatsvc.models.backend import Finish, PromptRefused
from chatsvc.models.call import ModelCall
from chatsvc.storage.stores import Stores


def complete_in_background(
    stores: Stores,
    scheduler: SummaryScheduler,
    session: Session,
    purpose: Purpose,
    calls: Sequence[ModelCall],
    cancellation: Cancellation,
) -> tuple[str, Finish]:
    """The answer to the first of `calls` that is not refused. Users' turns go first, and the tokens are charged."""

    def require_no_item_erased() -> None:
        if stores.sessions.get(session.id).rewrites != session.rewrites:
            raise Cancelled  # the job's next step reads the turns again

    model = calls[0].model
    cancellation.restart_clock(math.inf)
    scheduler.wait_until_idle(cancellation)
    cancellation.restart_clock(model.settings.timeout_seconds)
    try:
        with scheduler.summary(cancellation), cancellation.requiring(require_no_item_erased):
            for call in calls[:-1]:
                with suppress(PromptRefused):
                    return call.complete(cancellation)
            return calls[-1].complete(cancellation)
    finally:
        usage = sum((call.usage for call in calls), Usage())
        stores.charge(session.user, session.key, [model.spending(session.profile, purpose, usage)])
