"""Step two of a turn: becoming the session's one running turn, or finding that this request has been made before."""

import json
from dataclasses import replace

from chatsvc.chat.admission import Admitted
from chatsvc.chat.events import Ask
from chatsvc.chat.following import Following
from chatsvc.chat.limits import Limits
from chatsvc.chat.worker import Worker
from chatsvc.domain import Caller, Session, Turn, digest
from chatsvc.errors import InvalidRequest, QuotaExceeded, RateLimited, SessionBusy
from chatsvc.storage.claiming import claim_turn
from chatsvc.storage.database import Conflict
from chatsvc.storage.stores import Stores

ATTEMPTS = 4


class Repeated(Exception):
    """An earlier request with the same idempotency key has a turn, which answers this one too."""

    def __init__(self, following: Following) -> None:
        self.following = following


class Claims:
    def __init__(self, stores: Stores, worker: Worker, limits: Limits) -> None:
        self._stores = stores
        self._worker = worker
        self._limits = limits

    def raise_if_repeated(self, caller: Caller, target: str, ask: Ask) -> None:
        """`target` says what the request was addressed to: a session, or a profile to start one with."""
        if not (
            ask.idempotency_key and (found := self._stores.turns.by_idempotency_key(caller.user, ask.idempotency_key))
        ):
            return
        turn, first_request = found
        if first_request != _request_digest(target, ask):
            raise InvalidRequest("Idempotency-Key: this key was used for a different request.")
        session = self._stores.sessions.owned(caller.user, turn.session_id)
        raise Repeated(Following(self._stores, self._worker, session, turn))

    def claim(self, caller: Caller, session: Session, target: str, admitted: Admitted) -> tuple[Session, Turn]:
        ask, running = admitted.ask, None
        idempotency = (ask.idempotency_key, _request_digest(target, ask)) if ask.idempotency_key else None
        for _ in range(ATTEMPTS):
            draft = self._draft(session, admitted)
            rate, quota = (
                self._limits.rate(caller.user, draft.created_at),
                self._limits.quota(caller.user, draft.created_at),
            )
            try:
                lease_seconds = self._stores.leases.lease_seconds
                return claim_turn(self._stores.database, session, draft, lease_seconds, idempotency, rate, quota)
            except (Conflict, RateLimited, QuotaExceeded, InvalidRequest) as refusal:
                # The first request may have overtaken this one since the key was looked up.
                self.raise_if_repeated(caller, target, ask)
                if not isinstance(refusal, Conflict):
                    raise
            # Looking also frees a session whose turn has lost its worker.
            if running := self._stores.turns.running(session):
                if ask.if_busy == "reject":
                    break
                stopped = self.cancel(session, running)
                if stopped.usable and stopped.replaces and stopped.replaces == admitted.replaces:
                    admitted = replace(admitted, replaces=stopped.number)  # it has taken our target's place
        raise SessionBusy.with_turn(session.id, running.number if running else None)

    def require_allowance(self, caller: Caller) -> None:
        """Raises what a claim would now, for the quota or the rate limit, and spends nothing."""
        now = self._stores.clock()
        with self._stores.database.write() as connection:
            for allowance in filter(None, (self._limits.quota(caller.user, now), self._limits.rate(caller.user, now))):
                allowance.draw(connection, 0)

    def cancel(self, session: Session, turn: Turn) -> Turn:
        """Returns the turn once it has ended. One that has ended already stays as it is."""
        following = Following(self._stores, self._worker, session, turn)
        if turn.status == "running":
            self._stores.turns.request_cancel(session, turn.number)
            self._worker.nudge(turn)
        return following.wait()

    def _draft(self, session: Session, admitted: Admitted) -> Turn:
        return Turn(
            session_id=session.id,
            number=admitted.number,
            user=session.user,
            profile=admitted.profile.name,
            message=admitted.ask.message,
            created_at=self._stores.clock(),
            model=admitted.profile.model.name,
            opening=admitted.question.opening,
            replaces=admitted.replaces,
            message_id=admitted.ask.message_id,
            worker=self._stores.leases.worker,
        )


def _request_digest(target: str, ask: Ask) -> str:
    # Whether to stream, and what to do when busy, do not make it another request.
    steering = {name: value for name, value in vars(ask.steering).items() if value is not None}
    return digest(json.dumps([target, ask.message, ask.replaces, steering], sort_keys=True))
