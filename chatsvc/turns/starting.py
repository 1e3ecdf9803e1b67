"""The second step of a turn: storing the message as its session's one running turn."""

from contextlib import suppress
from dataclasses import dataclass, replace

from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import ChatError, InvalidRequest, QuotaExceeded, RateLimited, SessionBusy, StorageUnavailable
from chatsvc.domain.requests import AfterTurn, TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.sessions.resent_history import align_history
from chatsvc.sessions.service import SessionService
from chatsvc.storage.leases import IdempotencyKey
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.stores import Stores
from chatsvc.turns.admission import AdmittedTurn
from chatsvc.turns.handle import TurnHandle
from chatsvc.turns.worker import TurnWorker

MAX_ATTEMPTS = 4


@dataclass(frozen=True)
class StartedTurn:
    """The stored turn for a request. If `is_repeat`, an earlier request with the same idempotency key started it."""

    session: Session
    turn: Turn
    is_repeat: bool = False


class TurnStarter:
    """Stores a message, first creating, forking or extending its session if the request calls for that."""

    def __init__(self, stores: Stores, sessions: SessionService, worker: TurnWorker) -> None:
        self._stores = stores
        self._sessions = sessions
        self._worker = worker

    def find_repeat(self, caller: Caller, request: TurnRequest) -> StartedTurn | None:
        """The turn that an earlier request with this idempotency key started, unless it has failed."""
        key = request.idempotency_key
        if not (key and (found := self._stores.turns.find_by_idempotency_key(caller.user, key))):
            return None
        turn, fingerprint = found
        if fingerprint != request.fingerprint:
            raise InvalidRequest("Idempotency-Key: this key was used for a different request.")
        return StartedTurn(self._stores.sessions.get_owned(caller.user, turn.session_id), turn, is_repeat=True)

    def begin(self, caller: Caller, session: Session | None, admitted: AdmittedTurn) -> StartedTurn:
        """Store the message as a running turn. Raises SessionBusy, RateLimited or QuotaExceeded, and stores nothing."""
        request = admitted.request
        if not session:
            new = self._sessions.create(caller, admitted.profile.name, history=request.history)
            return self._begin_in_new_session(caller, new, admitted)
        if isinstance(target := request.target, AfterTurn):
            if target.number == session.turn_count:
                with suppress(SessionBusy):
                    return self._begin(caller, session, admitted, number=target.number + 1)
            return self._begin_in_new_session(caller, self._sessions.fork(caller, session.id, target.number), admitted)
        if request.history:
            return self._begin_after_history(caller, session, admitted)
        return self._begin(caller, session, admitted, replaces=request.replaces)

    def _begin_after_history(self, caller: Caller, session: Session, admitted: AdmittedTurn) -> StartedTurn:
        """Store the part of the request's history that the session does not have yet, and then begin the turn."""
        for _ in range(MAX_ATTEMPTS):
            stored = self._stores.history.iter_turns(session, 1, session.turn_count, backwards=True)
            alignment = align_history(admitted.request.history, (it.turn for it in stored))
            try:
                if alignment.new_turns:
                    self._stores.quotas.require_turn_allowed(caller.user)  # first, since a refusal must store nothing
                    as_chosen = replace(session, profile=admitted.profile.name)
                    self._sessions.append(caller, as_chosen, alignment.new_turns, if_unchanged=True)
            except (Conflict, RateLimited, QuotaExceeded) as refusal:
                # Another request has added turns since we compared. It may be a repeat of this one.
                if repeat := self.find_repeat(caller, admitted.request):
                    return repeat
                if not isinstance(refusal, Conflict):
                    raise
                session = self._stores.sessions.get_owned(caller.user, session.id)
            else:
                return self._begin(caller, session, admitted, replaces=alignment.replaces)
        raise SessionBusy.with_turn(session.id, None)

    def _begin_in_new_session(self, caller: Caller, new: Session, admitted: AdmittedTurn) -> StartedTurn:
        """Begin the turn, and erase the session again if the turn is refused or is a repeat."""
        try:
            started = self._begin(caller, new, admitted)
        except StorageUnavailable:
            raise  # the turn may have been stored
        except ChatError:
            self._stores.transcripts.erase(new)
            raise
        if started.is_repeat:
            self._stores.transcripts.erase(new)
        return started

    def _begin(
        self, caller: Caller, session: Session, admitted: AdmittedTurn, *, replaces: int | None = None, number: int = 0
    ) -> StartedTurn:
        request, running = admitted.request, None
        key = IdempotencyKey(request.idempotency_key, request.fingerprint) if request.idempotency_key else None
        for _ in range(MAX_ATTEMPTS):
            try:
                return StartedTurn(
                    *self._stores.leases.begin(session, self._draft(session, admitted, replaces, number), key)
                )
            except (Conflict, RateLimited, QuotaExceeded, InvalidRequest) as refusal:
                # A request with the same key may have got in since this one looked.
                if repeat := self.find_repeat(caller, request):
                    return repeat
                if not isinstance(refusal, Conflict):
                    raise
            # Reading the running turn fails it if its worker has died, which frees the session.
            if running := self._stores.turns.running(session):
                if request.if_busy == "reject":
                    break
                stopped = TurnHandle(self._stores, self._worker, session, running).cancel()
                if stopped.usable and stopped.replaces and stopped.replaces == replaces:
                    replaces = stopped.number  # it has taken the place of the turn that we meant to replace
        raise SessionBusy.with_turn(session.id, running.number if running else None)

    def _draft(self, session: Session, admitted: AdmittedTurn, replaces: int | None, number: int) -> Turn:
        return Turn(
            session_id=session.id,
            number=number,
            user=session.user,
            profile=admitted.profile.name,
            message=admitted.request.message,
            created_at=self._stores.clock(),
            model=admitted.profile.model.name,
            opening=admitted.question.opening,
            replaces=replaces,
            message_id=admitted.request.message_id,
        )
