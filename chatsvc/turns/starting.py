"""The second step of a turn: storing the message as its session's one running turn, or in its queue."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import cast

from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import (
    ChatError,
    HandedOver,
    InvalidRequest,
    QueueFull,
    QuotaExceeded,
    RateLimited,
    SessionBusy,
    StaleRequest,
    StorageUnavailable,
)
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.parts import author_of, calls_of, files_of, next_step, reply_of
from chatsvc.domain.requests import NewSession, TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.tools import Answers
from chatsvc.domain.turns import MAX_TURN_NUMBER, PastTurn, Step, Turn, Usage
from chatsvc.prompts.inputs import HistoryTurn
from chatsvc.prompts.manifest import PromptManifest
from chatsvc.sessions.resent_history import align_history
from chatsvc.sessions.retries import RetryDetector
from chatsvc.sessions.screening import MessageScreen
from chatsvc.sessions.service import SessionService
from chatsvc.sessions.supplied_turns import require_may_supply
from chatsvc.storage.new_turns import IdempotencyKey
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.stores import Stores
from chatsvc.tools.calls import with_answers
from chatsvc.turns.admission import AdmittedTurn
from chatsvc.turns.handle import TurnHandle
from chatsvc.turns.placing import Placement
from chatsvc.turns.worker import TurnWorker

MAX_ATTEMPTS = 4


@dataclass(frozen=True)
class StartedTurn:
    """The stored turn for a request."""

    session: Session
    turn: Turn
    admitted: AdmittedTurn | None = None  # set if this worker has just leased the turn, and must now run it
    manifests: tuple[PromptManifest, ...] = ()  # of the prompts that it has sent so far
    is_repeat: bool = False  # an earlier attempt at the same request started it


class TurnStarter:
    """Stores a message, first creating, forking or extending its session if the request calls for that."""

    def __init__(
        self,
        stores: Stores,
        sessions: SessionService,
        screen: MessageScreen,
        retries: RetryDetector,
        worker: TurnWorker,
    ) -> None:
        self._stores = stores
        self._sessions = sessions
        self._screen = screen
        self._retries = retries
        self._worker = worker

    def with_retries_tracked(self, session: Session | None, request: TurnRequest) -> TurnRequest:
        """The request, less its `attempt` if it has a key, or if nothing could make it count as a retry."""
        profile = request.profile or session.profile if session else cast(NewSession, request.target).profile
        if request.attempt and (request.idempotency_key or not self._retries.applies_to(request.attempt, profile)):
            return replace(request, attempt=None)
        return request

    def find_repeat(self, caller: Caller, request: TurnRequest) -> StartedTurn | None:
        """The turn that an earlier attempt at this request started. One that failed with no tool call frees its key."""
        if not (key := request.idempotency_key):
            first = self._retries.find_first_attempt(caller.user, request.attempt)
            return first and StartedTurn(*first, is_repeat=True)
        if not (found := self._stores.turns.find_by_idempotency_key(caller.user, key)):
            return None
        turn, fingerprint = found
        if not self._screen.has_fingerprint(request, fingerprint):
            raise InvalidRequest("Idempotency-Key: this key was used for a different request.")
        return StartedTurn(self._stores.sessions.get_owned(caller.user, turn.session_id), turn, is_repeat=True)

    def begin(self, caller: Caller, placement: Placement, admitted: AdmittedTurn) -> StartedTurn:
        """Store the message. Raises SessionBusy, QueueFull, RateLimited or QuotaExceeded, and then stores nothing."""
        session, request, profile = placement.session, placement.request, admitted.profile
        origin = request.target.origin if isinstance(request.target, NewSession) else "messages"
        if not session:
            new = self._sessions.create(caller, profile.name, None, None, request.history, origin, placement.recorded)
            return self._begin_in_new_session(caller, new, request, admitted)
        if request.last_turn:
            return self._begin_after_last_turn(caller, session, request, admitted)
        if placement.after is None:
            self._close_with_results(session, request)
            if request.history:
                return self._begin_after_history(caller, session, request, admitted)
            return self._begin(caller, session, request, admitted, replaces=request.replaces)
        require_may_supply(caller, profile, request.history)
        self._close_with_results(session, request)
        if not placement.must_fork:
            with suppress(SessionBusy, Conflict):
                return self._begin_if_unchanged(caller, session, request, admitted)
            if repeat := self.find_repeat(caller, request):
                return repeat
        fork = self._sessions.fork(caller, session.id, placement.after, origin)
        return self._begin_in_new_session(caller, fork, request, admitted, request.history)

    def _close_with_results(self, session: Session, request: TurnRequest) -> None:
        """A client may send its calls' results together with the next message. The turn that waited keeps them."""
        if request.results and (turn := self._stores.turns.open(session)) and turn.status == "waiting":
            awaited = {call.id for call in calls_of(turn.content) if call.state == "awaiting_result"}
            if results := {it.id: it for it in request.results if it.id in awaited}:
                answered = with_answers(turn.content, Answers(list(results.values())))
                self._stores.pending.cancel(session, turn.with_content(answered))

    def _begin_after_last_turn(
        self, caller: Caller, session: Session, request: TurnRequest, admitted: AdmittedTurn
    ) -> StartedTurn:
        """Raises StaleRequest if the client has not seen the end of the conversation, which an edit would remove."""
        last = self._stores.turns.list_for_session(session, PageRequest(1, descending=True)).items
        if [turn.number for turn in last] == [request.last_turn]:
            # Naming the turn's number keeps it from following one that is added in the meantime.
            number = max(session.turn_count, last[0].number) + 1
            return self._begin(caller, session, request, admitted, replaces=request.replaces, number=number)
        if repeat := self.find_repeat(caller, request):
            return repeat
        message = f"The conversation has changed: turn {request.last_turn} is not its last. Read its turns again."
        raise StaleRequest(message, session_id=session.id)

    def _begin_if_unchanged(
        self, caller: Caller, session: Session, request: TurnRequest, admitted: AdmittedTurn
    ) -> StartedTurn:
        """Raises SessionBusy or Conflict if another request has added a turn since the session was read."""
        session = self._append(caller, session, request.history, admitted)
        return self._begin(caller, session, request, admitted, replaces=request.replaces, number=session.turn_count + 1)

    def _append(self, caller: Caller, session: Session, turns: Sequence[PastTurn], admitted: AdmittedTurn) -> Session:
        if not turns:
            return session
        self._stores.quotas.require_turn_allowed(caller.user)  # first, since a refusal must store nothing
        return self._sessions.append(caller, replace(session, profile=admitted.profile.name), turns, if_unchanged=True)

    def _begin_after_history(
        self, caller: Caller, session: Session, request: TurnRequest, admitted: AdmittedTurn
    ) -> StartedTurn:
        """Store the part of the request's history that the session does not have yet, and then begin the turn."""
        for _ in range(MAX_ATTEMPTS):
            alignment = align_history(request.history, self._turns_to_compare(session, request.history))
            try:
                self._append(caller, session, alignment.new_turns, admitted)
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
        would be taken for an edit of that turn, and the model would never learn that the tool has run. The same goes
        for a message from staff.
        """
        sent = {(turn.message.strip(), turn.reply.strip()) for turn in history}

        def was_sent(turn: Turn | HistoryTurn) -> bool:
            return (turn.message.strip(), turn.reply.strip()) in sent

        if (turn := self._stores.turns.open(session)) and turn.status == "waiting" and was_sent(turn):
            yield HistoryTurn.of(turn)
        for stored in self._stores.history.iter_turns(session, 1, session.turn_count, backwards=True):
            is_usual = not author_of(stored.turn.content) and (stored.is_completed or not calls_of(stored.turn.content))
            if is_usual or was_sent(stored.turn):
                yield stored.turn

    def _begin_in_new_session(
        self, caller: Caller, new: Session, request: TurnRequest, admitted: AdmittedTurn, first: Sequence[PastTurn] = ()
    ) -> StartedTurn:
        """Add the turns that come `first`, and begin this one. If it is refused or a repeat, erase the session."""
        try:
            started = self._begin(caller, self._append(caller, new, first, admitted), request, admitted)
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
        for attempts_left in reversed(range(MAX_ATTEMPTS)):
            # Many identical requests that are no retries of each other cannot all be recorded, and need not be.
            request = request if attempts_left else replace(request, attempt=None)
            draft = draft_turn(session.id, session.user, request, admitted, self._stores.clock())
            draft = replace(draft, number=number, replaces=replaces, status="queued" if queue else "running")
            try:
                if session.handler == "human":
                    return self._leave_to_human(session, draft, key, request)
                history, options = request.sent_history, admitted.options
                stored = self._stores.new_turns.begin(session, draft, key, options, history, request.attempt)
                return StartedTurn(*stored, None if queue else admitted)
            except (Conflict, QueueFull, RateLimited, QuotaExceeded, InvalidRequest) as refusal:
                # Another attempt at this request may have got in since this one looked.
                if repeat := self.find_repeat(caller, request):
                    return repeat
                if not (isinstance(refusal, Conflict) or self._interrupts_an_edit_of(replaces, session, request)):
                    raise
            for file in files_of(draft.content):
                self._stores.files.get_owned(caller.user, file.file_id)  # one may have been deleted just now
            handler, before = self._stores.sessions.get_owned(caller.user, session.id).handler, session.handler
            session = replace(session, handler=handler)
            if "human" in (handler, before):
                continue
            self._stores.end_waiting_turn(session, number or MAX_TURN_NUMBER)
            running, queued = self._stores.turns.running(session), self._stores.turns.queued(session)
            if not (blocking := running or next(iter(queued), None)):
                continue
            if request.if_busy == "interrupt":
                replaces = self._interrupt(session, running, queued, replaces)
            elif not (queue := may_queue):
                break
        raise SessionBusy.with_turn(session.id, blocking.number if blocking else None)

    def _leave_to_human(
        self, session: Session, draft: Turn, key: IdempotencyKey | None, request: TurnRequest
    ) -> StartedTurn:
        if draft.replaces or request.steps:
            raise HandedOver.no_edits(session.id)
        draft = replace(draft, profile=session.profile, model=None, content=tuple(files_of(draft.content)))
        turn = self._stores.handovers.add_turn(session, draft, key, request.sent_history, request.attempt)
        return StartedTurn(session, turn)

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


def draft_turn(session_id: str, user: str, request: TurnRequest, admitted: AdmittedTurn, now: datetime) -> Turn:
    """The running turn for a request, with no number yet. It has any steps that the client sent."""
    first_step = next_step(request.steps)
    return Turn(
        session_id=session_id,
        number=0,
        user=user,
        profile=admitted.profile.name,
        message=request.message,
        created_at=now,
        reply=reply_of(request.steps),
        model=admitted.profile.model.name,
        opening=admitted.question.opening,
        message_id=request.message_id,
        content=admitted.question.content + request.steps,
        steps=(Step("tool_calls", Usage()),) * (first_step - 1),
        echoes={first_step: request.echo or {}} if request.echo or first_step > 1 else {},
    )
