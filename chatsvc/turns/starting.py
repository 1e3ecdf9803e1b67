"""The second step of a turn: storing the message as its session's one running turn, or in its queue."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import (
    ChatError,
    InvalidRequest,
    QueueFull,
    QuotaExceeded,
    RateLimited,
    SessionBusy,
    StorageUnavailable,
)
from chatsvc.domain.parts import calls_of, files_of
from chatsvc.domain.requests import AfterTurn, TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import PastTurn, Turn, TurnStatus
from chatsvc.prompts.inputs import HistoryTurn
from chatsvc.prompts.manifest import PromptManifest
from chatsvc.sessions.resent_history import align_history
from chatsvc.sessions.service import SessionService
from chatsvc.storage.new_turns import IdempotencyKey
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.stores import Stores
from chatsvc.turns.admission import AdmittedTurn
from chatsvc.turns.handle import TurnHandle
from chatsvc.turns.worker import TurnWorker

MAX_ATTEMPTS = 4


@dataclass(frozen=True)
class StartedTurn:
    """The stored turn for a request."""

    session: Session
    turn: Turn
    admitted: AdmittedTurn | None = None  # set if this worker has just leased the turn, and must now run it
    manifests: tuple[PromptManifest, ...] = ()  # of the prompts that it has sent so far
    is_repeat: bool = False  # an earlier request with the same idempotency key started it


class TurnStarter:
    """Stores a message, first creating, forking or extending its session if the request calls for that."""

    def __init__(self, stores: Stores, sessions: SessionService, worker: TurnWorker) -> None:
        self._stores = stores
        self._sessions = sessions
        self._worker = worker

    def find_repeat(self, caller: Caller, request: TurnRequest) -> StartedTurn | None:
        """The turn that an earlier request with this idempotency key started, unless it failed with no tool call."""
        key = request.idempotency_key
        if not (key and (found := self._stores.turns.find_by_idempotency_key(caller.user, key))):
            return None
        turn, fingerprint = found
        if fingerprint != request.fingerprint:
            raise InvalidRequest("Idempotency-Key: this key was used for a different request.")
        return StartedTurn(self._stores.sessions.get_owned(caller.user, turn.session_id), turn, is_repeat=True)

    def begin(
        self, caller: Caller, session: Session | None, request: TurnRequest, admitted: AdmittedTurn
    ) -> StartedTurn:
        """Store the message. Raises SessionBusy, QueueFull, RateLimited or QuotaExceeded, and then stores nothing."""
        if not session:
            new = self._sessions.create(caller, admitted.profile.name, history=request.history)
            return self._begin_in_new_session(caller, new, request, admitted)
        if isinstance(target := request.target, AfterTurn):
            if target.number == session.turn_count and not self._stores.turns.get(session, target.number).superseded_by:
                with suppress(SessionBusy):
                    return self._begin(caller, session, request, admitted, number=target.number + 1)
            return self._begin_in_new_session(
                caller, self._sessions.fork(caller, session.id, target.number), request, admitted
            )
        if request.history:
            return self._begin_after_history(caller, session, request, admitted)
        return self._begin(caller, session, request, admitted, replaces=request.replaces)

    def _begin_after_history(
        self, caller: Caller, session: Session, request: TurnRequest, admitted: AdmittedTurn
    ) -> StartedTurn:
        """Store the part of the request's history that the session does not have yet, and then begin the turn."""
        for _ in range(MAX_ATTEMPTS):
            alignment = align_history(request.history, self._turns_to_compare(session, request.history))
            try:
                if alignment.new_turns:
                    self._stores.quotas.require_turn_allowed(caller.user)  # first, since a refusal must store nothing
                    as_chosen = replace(session, profile=admitted.profile.name)
                    self._sessions.append(caller, as_chosen, alignment.new_turns, if_unchanged=True)
            except (Conflict, RateLimited, QuotaExceeded) as refusal:
                # Another request has added turns since we compared. It may be a repeat of this one.
                if repeat := self.find_repeat(caller, request):
                    return repeat
                if not isinstance(refusal, Conflict):
                    raise
                session = self._stores.sessions.get_owned(caller.user, session.id)
            else:
                return self._begin(caller, session, request, admitted, replaces=alignment.replaces)
        raise SessionBusy.with_turn(session.id, None)

    def _turns_to_compare(self, session: Session, history: Sequence[PastTurn]) -> Iterator[HistoryTurn]:
        """The session's turns, newest first.

        A turn that called a tool and was not completed is among them only if the client has it too. Otherwise a retry
        would be taken for an edit of that turn, and the model would never learn that the tool has run.
        """
        sent = {(turn.message.strip(), turn.reply.strip()) for turn in history}

        def was_sent(turn: Turn | HistoryTurn) -> bool:
            return (turn.message.strip(), turn.reply.strip()) in sent

        if (turn := self._stores.turns.open(session)) and turn.status == "waiting" and was_sent(turn):
            yield HistoryTurn.of(turn)
        for stored in self._stores.history.iter_turns(session, 1, session.turn_count, backwards=True):
            if stored.is_completed or not calls_of(stored.turn.content) or was_sent(stored.turn):
                yield stored.turn

    def _begin_in_new_session(
        self, caller: Caller, new: Session, request: TurnRequest, admitted: AdmittedTurn
    ) -> StartedTurn:
        """Begin the turn, and erase the session again if the turn is refused or is a repeat."""
        try:
            started = self._begin(caller, new, request, admitted)
        except StorageUnavailable:
            raise  # the turn may have been stored
        except ChatError:
            self._stores.transcripts.erase(new)
            raise
        if started.is_repeat:
            self._stores.transcripts.erase(new)
        return started

    def _begin(
        self,
        caller: Caller,
        session: Session,
        request: TurnRequest,
        admitted: AdmittedTurn,
        *,
        replaces: int | None = None,
        number: int = 0,
    ) -> StartedTurn:
        key = IdempotencyKey(request.idempotency_key, request.fingerprint) if request.idempotency_key else None
        # An edit is never queued: by its time, it would take the turns that were ahead of it out of the conversation.
        may_queue = request.if_busy == "enqueue" and not replaces
        queue, blocking = may_queue and bool(session.running_turn or session.queued_turns), None
        for _ in range(MAX_ATTEMPTS):
            draft = self._draft(session, request, admitted, replaces, number, "queued" if queue else "running")
            try:
                stored = self._stores.new_turns.begin(session, draft, key, admitted.options)
                return StartedTurn(*stored, None if queue else admitted)
            except (Conflict, QueueFull, RateLimited, QuotaExceeded, InvalidRequest) as refusal:
                # A request with the same key may have got in since this one looked.
                if repeat := self.find_repeat(caller, request):
                    return repeat
                if not (isinstance(refusal, Conflict) or self._interrupts_an_edit_of(replaces, session, request)):
                    raise
            for file in files_of(draft.content):
                self._stores.files.get_owned(caller.user, file.file_id)  # one may have been deleted just now
            self._stores.end_waiting_turn(session)
            running, queued = self._stores.turns.running(session), self._stores.turns.queued(session)
            if not (blocking := running or next(iter(queued), None)):
                continue
            if request.if_busy == "interrupt":
                replaces = self._interrupt(session, running, queued, replaces)
            elif not (queue := may_queue):
                break
        raise SessionBusy.with_turn(session.id, blocking.number if blocking else None)

    def _interrupts_an_edit_of(self, replaces: int | None, session: Session, request: TurnRequest) -> bool:
        """Whether turn `replaces` is gone only because a running edit of it has called a tool."""
        running = self._stores.turns.running(session) if replaces and request.if_busy == "interrupt" else None
        return bool(running and running.replaces == replaces and running.used_tools)

    def _interrupt(
        self, session: Session, running: Turn | None, queued: Sequence[Turn], replaces: int | None
    ) -> int | None:
        """Stop every turn that is under way. Their messages stay in later prompts. Returns the turn to replace now."""
        if queued:
            self._stores.pending.end(session, [replace(turn, status="cancelled") for turn in queued])
        stopped = TurnHandle(self._stores, self._worker, session, running).cancel() if running else None
        if stopped and stopped.usable and stopped.replaces and stopped.replaces == replaces:
            return stopped.number  # it has taken the place of the turn that we meant to replace
        return replaces

    def _draft(
        self,
        session: Session,
        request: TurnRequest,
        admitted: AdmittedTurn,
        replaces: int | None,
        number: int,
        status: TurnStatus,
    ) -> Turn:
        return Turn(
            session_id=session.id,
            number=number,
            user=session.user,
            profile=admitted.profile.name,
            message=request.message,
            created_at=self._stores.clock(),
            status=status,
            model=admitted.profile.model.name,
            opening=admitted.question.opening,
            replaces=replaces,
            message_id=request.message_id,
            content=admitted.question.content,
        )
