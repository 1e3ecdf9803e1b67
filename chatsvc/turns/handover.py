"""Gives sessions to humans and back: for the user, for the built-in tool `hand_over`, and for staff."""

from dataclasses import dataclass, replace

from chatsvc.concurrency import Cancellation
from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import InvalidRequest, NotFound
from chatsvc.domain.parts import TextPart
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import digest, require_length
from chatsvc.domain.tools import Answers, Invocation, Output
from chatsvc.domain.turns import PastTurn, Turn
from chatsvc.logs import audit
from chatsvc.profiles import Profiles
from chatsvc.sessions.screening import MessageScreen
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.stores import Stores
from chatsvc.storage.turns.writes import IdempotencyKey, NewTurn
from chatsvc.turns.pipeline import TurnPipeline
from chatsvc.turns.stream import TurnHandle
from chatsvc.turns.worker import TurnWorker


@dataclass(frozen=True)
class HandoverService:
    """When a method has given a session to a human, the reply that was running has stopped. Each is audited."""

    stores: Stores
    profiles: Profiles
    screen: MessageScreen
    worker: TurnWorker
    pipeline: TurnPipeline
    max_message_chars: int

    def request(self, caller: Caller, session_id: str, reason: str | None) -> Session:
        """Have one of the caller's sessions wait for staff. If a human has it already, nothing changes."""
        session = self.stores.sessions.get_owned(caller.user, session_id)
        if reason and (profile := self.profiles.get(session.profile)):
            reason = self.screen.turns(caller, profile, session, [PastTurn(reason, "")])[0].message
        self.stores.handovers.request(session, reason)
        _audit("request_handover", caller.user, session)
        return self._once_stopped(session)

    def withdraw(self, caller: Caller, session_id: str) -> Session:
        """Give one of the caller's sessions back to the model. Raises AlreadyAssigned if staff have taken it."""
        session = self.stores.sessions.get_owned(caller.user, session_id)
        self.stores.handovers.hand_back(session, None)
        _audit("withdraw_handover", caller.user, session)
        return self._once_handed_back(session)

    def run_tool(self, invocation: Invocation, cancellation: Cancellation) -> Output:
        """Run a call of `hand_over`. Its turn then ends, since the model is not asked again."""
        try:
            session = self.stores.sessions.get_owned(invocation.user, invocation.session_id)
            self.stores.handovers.request(session, invocation.call.arguments.get("reason"), invocation.turn)
        except NotFound as error:
            return Output(error.message, is_error=True)
        _audit("request_handover", "model", session, turn=invocation.turn)
        return Output("The conversation was handed to a person.")

    def assign(self, caller: Caller, session_id: str, assignee: str | None, *, force: bool) -> Session:
        """Give any session to a member of staff, or have it wait for one. Raises AlreadyAssigned."""
        session = self._for_staff(caller, session_id)
        self.stores.handovers.assign(session, assignee, caller.user, force=force)
        _audit("assign_session", caller.user, session, assignee=assignee, forced=force)
        return self._once_stopped(session)

    def hand_back(self, caller: Caller, session_id: str, *, force: bool) -> Session:
        """Give any session back to the model, which answers its next message. Raises AlreadyAssigned."""
        session = self._for_staff(caller, session_id)
        self.stores.handovers.hand_back(session, caller.user, force=force)
        _audit("hand_back", caller.user, session)
        return self._once_handed_back(session)

    def write(self, caller: Caller, session_id: str, text: str, idempotency_key: str | None, *, force: bool) -> Turn:
        """Add a message from staff to any session. If nobody has it, the writer takes it. Raises AlreadyAssigned."""
        session = self._for_staff(caller, session_id)
        require_length("text", text, self.max_message_chars)
        if not text.strip():
            raise InvalidRequest("text: it is empty.")
        draft = Turn(session.id, 0, session.user, session.profile, "", self.stores.clock())
        draft = draft.with_content((TextPart(text, role="agent", author=caller.user),))
        # Keys are unique for the session's owner, so those of staff are kept apart from the owner's own.
        own_key = idempotency_key and f"staff:{digest(f'{caller.user} {idempotency_key}')}"
        key = IdempotencyKey(own_key, digest(f"{session.id} {text}")) if own_key else None
        try:
            turn = self.stores.handovers.add_turn(session, NewTurn(draft, key=key), force=force)
        except Conflict:
            found = key and self.stores.turns.find_by_idempotency_key(session.user, key.key)
            if not (key and found and found[1] == key.fingerprint):
                raise InvalidRequest("Idempotency-Key: this key was used for a different request.") from None
            return found[0]
        _audit("write_message", caller.user, session, turn=turn.number)
        self._once_stopped(session)
        return turn

    def decide(self, caller: Caller, session_id: str, number: int, answers: Answers) -> TurnHandle:
        """Approve or deny the calls of any session's turn that await staff, and go on with it."""
        session = self._for_staff(caller, session_id)
        handle = self.pipeline.resume_in(caller, session, number, replace(answers, staff_member=caller.user))
        _audit(
            "decide_calls", caller.user, session, turn=number, approved={it.id: it.approved for it in answers.approvals}
        )
        return handle

    def _for_staff(self, caller: Caller, session_id: str) -> Session:
        """Any user's session, unless they have deleted it. The caller must have the `agent` scope."""
        caller.require(Scope.AGENT, "Acting in a user's session")
        return self.stores.sessions.get_owned(self.stores.sessions.get(session_id).user, session_id)

    def _once_stopped(self, session: Session) -> Session:
        if (running := self.stores.turns.running(session)) and running.cancel_requested:
            TurnHandle(self.stores, self.worker, session, running).cancel()
        return self.stores.sessions.get(session.id)

    def _once_handed_back(self, session: Session) -> Session:
        """A turn that waited while later ones were added cannot go on with the model, so it is closed."""
        now = self.stores.sessions.get(session.id)
        if now.handler == "bot":
            self.stores.turn_writes.make_idle(now, before=now.turn_count)
        return now


def _audit(action: str, actor: str, session: Session, **details: object) -> None:
    audit.info("audit", action=action, actor=actor, session_id=session.id, **details)
