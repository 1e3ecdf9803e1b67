"""Step five of a turn: the commit, and then what may only follow it."""

import time
from dataclasses import replace

from chatsvc import metrics
from chatsvc.chat.admission import Admitted
from chatsvc.chat.limits import Limits
from chatsvc.chat.live import LiveTurn
from chatsvc.chat.memory import Memory
from chatsvc.chat.summaries import Summariser
from chatsvc.domain import Failure, Session, Turn
from chatsvc.errors import NotFound, StorageUnavailable
from chatsvc.logs import log
from chatsvc.prompts.assembly import History
from chatsvc.prompts.frame import Exchange
from chatsvc.storage.leases import Ending, LeaseLost
from chatsvc.storage.stores import Stores

RETRY_SECONDS = 0.2


class Finisher:
    def __init__(self, stores: Stores, memory: Memory, limits: Limits, summariser: Summariser) -> None:
        self._stores = stores
        self._memory = memory
        self._limits = limits
        self._summariser = summariser

    def finish(self, live: LiveTurn, admitted: Admitted, history: History, turn: Turn) -> Turn:
        """Returns the turn as the record has it, which is never `completed` unless it is committed."""
        session, profile, prompts, now = live.session, admitted.profile, live.writer.prompts, self._stores.clock()
        turn = replace(
            turn, reply=live.text, usage=live.writer.usage, first_token_ms=live.first_token_ms, finished_at=now
        )
        tokens = following = None
        if turn.usable:
            newest = profile.counted(Exchange(turn.number, turn.message, turn.reply, turn.opening))
            following = self._memory.after(
                history, prompts[0], turn, None if profile.is_refusal(turn.reply) else newest
            )
            tokens, following = newest.tokens, admitted.assembler.settle(following)
        quota = self._limits.quota(turn.user, now)
        try:
            ending = Ending(turn, prompts, tokens, profile.counter_name, following.start if following else None, quota)
            version = self._commit(session, ending)
        except (LeaseLost, NotFound):
            return self._as_recorded(session, turn)
        except StorageUnavailable as error:
            return turn.failed_by(Failure.of(error))
        _report(turn, jumped=following is not None and following.start != history.start)
        if following:
            if version:
                self._memory.keep_hot(session, profile, version, following)
            self._summariser.catch_up(session, profile, following)
        return turn

    def _commit(self, session: Session, ending: Ending) -> str | None:
        give_up_at = time.monotonic() + self._stores.leases.lease_seconds
        in_doubt = False
        while True:
            try:
                # The last attempt may have gone through unacknowledged, and another would draw on the quota again.
                if in_doubt and self._stores.turns.get(session, ending.turn.number).status != "running":
                    raise LeaseLost
                return self._stores.leases.finish(session, ending)
            except StorageUnavailable:
                if time.monotonic() > give_up_at:
                    raise
                in_doubt = True
                time.sleep(RETRY_SECONDS)

    def _as_recorded(self, session: Session, turn: Turn) -> Turn:
        """Someone marked the turn as interrupted or deleted it, or our own commit went through unacknowledged."""
        try:
            return self._stores.turns.get(session, turn.number)
        except NotFound:
            return replace(turn, status="cancelled", finish_reason=None, error=None)
        except StorageUnavailable as error:
            return turn.failed_by(Failure.of(error))


def _report(turn: Turn, *, jumped: bool) -> None:
    outcome = turn.error.code if turn.error else turn.status
    metrics.turns.labels(turn.profile, outcome).inc()
    if turn.first_token_ms is not None:
        metrics.first_token_seconds.labels(turn.profile).observe(turn.first_token_ms / 1000)
    if jumped:
        metrics.truncations.labels("window").inc()
    if turn.finish_reason == "length":
        metrics.truncations.labels("reply").inc()
    (log.warning if turn.error else log.info)(
        "turn",
        session_id=turn.session_id,
        turn=turn.number,
        outcome=outcome,
        cause=turn.error and turn.error.message,
        first_token_ms=turn.first_token_ms,
        **vars(turn.usage),
    )
