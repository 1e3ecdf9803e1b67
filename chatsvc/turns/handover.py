"""Gives sessions to humans and back: for the user, for the built-in tool `hand_over`, and for staff."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from chatsvc.concurrency import Cancellation
from chatsvc.domain.approvals import EVERYONE
from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import (
    AlreadyAssigned,
    BudgetExceeded,
    InvalidRequest,
    MessageTooLong,
    NotFound,
    QueueFull,
    SessionBusy,
)
from chatsvc.domain.files import new_file_id
from chatsvc.domain.notices import NoticeCode
from chatsvc.domain.parts import FilePart, ServiceNote, TextPart, calls_of, is_notice
from chatsvc.domain.requests import ExistingSession, TurnRequest
from chatsvc.domain.sessions import HANDED_OVER, Note, Session, user_label
from chatsvc.domain.text import digest, require_length
from chatsvc.domain.tools import Answers, Invocation, Output
from chatsvc.domain.turns import PastTurn, Turn
from chatsvc.logs import audit
from chatsvc.profiles import Profiles
from chatsvc.sessions.attachments import owned_files
from chatsvc.sessions.screening import MessageScreen
from chatsvc.settings import Settings
from chatsvc.storage.handover import require_not_taken
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.stores import Stores
from chatsvc.storage.turns.writes import IdempotencyKey, NewTurn
from chatsvc.turns.pipeline import SESSIONS_PER_POLL, TurnPipeline
from chatsvc.turns.stream import TurnHandle
from chatsvc.turns.worker import TurnWorker
from chatsvc.wording import Wording

MAX_ATTEMPTS = 8
# The last message is looked for behind this many notices and decisions.
TURNS_BACK = 8
_NOBODY_CAME = (
    "No member of staff was available. The user has been told so, and asked for a way to reach them. Staff will follow "
    "up later. The conversation is back with you."
)
_ANSWER_NOW = ServiceNote("Nobody has answered the user's last message. Answer it yourself now.")
_OUTSIDE_HOURS = (
    "Nobody is there outside office hours, so the conversation stays with you. The case is open, and staff will follow "
    "up. Tell the user so, ask for a way to reach them, and help as far as you can. The office hours ({zone}): {hours}."
)


@dataclass(frozen=True)
class HandoverService:
    """When a method has given a session to a human, the model has stopped writing in it. Each is audited."""

    stores: Stores
    settings: Settings
    profiles: Profiles
    screen: MessageScreen
    worker: TurnWorker
    pipeline: TurnPipeline
    wording: Wording

    def request(self, caller: Caller, session_id: str, reason: str | None) -> Session:
        """Have one of the caller's sessions wait for staff. If a human has it already, nothing changes.

        Outside office hours, the wait ends at once.
        """
        session = self.stores.sessions.get_owned(caller.user, session_id)
        if reason and (profile := self.profiles.get(session.profile)):
            reason = self.screen.turns(caller, profile, session, [PastTurn(reason, "")])[0].message
        if not (is_staffed := self._is_staffed()):
            self.stores.quotas.enforce_rate(caller.user, 1)  # each such request adds a turn
        self.stores.handovers.request(session, reason, is_staffed=is_staffed)
        _audit("request_handover", user_label(caller.user), session)
        stopped = self._once_stopped(session)
        return stopped if is_staffed or session.handler == "human" else self._with_retries(stopped, self._end_wait)

    def withdraw(self, caller: Caller, session_id: str) -> Session:
        """Give one of the caller's sessions back to the model. Raises AlreadyAssigned if staff have taken it."""
        session = self._hand_back(self.stores.sessions.get_owned(caller.user, session_id), None, force=False)
        _audit("withdraw_handover", user_label(caller.user), session)
        return session

    def leave_contact(self, caller: Caller, session_id: str, contact: str | None) -> Session:
        """Record how staff can reach the caller. No model is given it."""
        self.stores.handovers.set_contact(self.stores.sessions.get_owned(caller.user, session_id), contact)
        return self.stores.sessions.get(session_id)

    def run_tool(self, invocation: Invocation, cancellation: Cancellation) -> Output:
        """Run a call of `hand_over`. Within office hours its turn then ends, since the model is not asked again."""
        reason = invocation.call.arguments.get("reason")
        try:
            session = self.stores.sessions.get_owned(invocation.user, invocation.session_id)
            if session.follow_up in ("promised", "kept") and self.stores.turns.get(session, invocation.turn).by_service:
                return Output("Nobody is available, and staff have the case already. Answer the user.", is_error=True)
            if is_staffed := self._is_staffed() or session.handler == "human":
                self.stores.handovers.request(session, reason, invocation.turn)
            else:
                self.stores.handovers.promise_follow_up(session, reason)
        except NotFound as error:
            return Output(error.message, is_error=True)
        _audit("request_handover", "model", session, turn=invocation.turn)
        hours = ", ".join(map(" ".join, (self.settings.handover.hours or {}).items())) or "none"
        return Output(HANDED_OVER if is_staffed else _OUTSIDE_HOURS.format(zone=self.settings.timezone, hours=hours))

    def end_overdue_waits(self) -> None:
        """Give the sessions in which nobody has answered in time back to the model."""
        for session in self.stores.handovers.overdue(SESSIONS_PER_POLL):
            with suppress(NotFound, SessionBusy):
                self._with_retries(session, self._end_wait)

    def assign(self, caller: Caller, session_id: str, assignee: str | None, *, force: bool) -> Session:
        """Give any session to a member of staff, or have it wait for one. Raises AlreadyAssigned."""
        session = self._for_staff(caller, session_id)
        self.stores.handovers.assign(session, assignee, caller.user, force=force)
        _audit("assign_session", caller.user, session, assignee=assignee, forced=force)
        return self._once_stopped(session)

    def hand_back(self, caller: Caller, session_id: str, *, force: bool) -> Session:
        """Give any session back to the model, which answers any message that is left. Raises AlreadyAssigned."""
        session = self._hand_back(self._for_staff(caller, session_id), caller.user, force=force)
        _audit("hand_back", caller.user, session)
        return session

    def set_case(self, caller: Caller, session_id: str, *, is_open: bool, force: bool) -> Session:
        """Close any session's case, or keep it in the inbox for a follow-up. Raises AlreadyAssigned."""
        session = self._for_staff(caller, session_id)
        self.stores.handovers.set_case(session, caller.user, is_open=is_open, force=force)
        _audit("open_case" if is_open else "close_case", caller.user, session)
        return self.stores.sessions.get(session.id)

    def add_note(self, caller: Caller, session_id: str, text: str) -> Note:
        """Add a note to any session. Neither its user nor the model sees it."""
        session = self._for_staff(caller, session_id)
        if not text.strip():
            raise InvalidRequest("text: it is empty.")
        _audit("write_note", caller.user, session)
        return self.stores.notes.add(session, caller.user, text)

    def write(
        self, caller: Caller, session_id: str, text: str, attachments: Sequence[str], key: str | None, *, force: bool
    ) -> Turn:
        """Add a message from staff to any session. If nobody has it, the writer takes it. Raises AlreadyAssigned."""
        session = self._for_staff(caller, session_id)
        require_length("text", text, self.settings.limits.message_chars)
        if not (text.strip() or attachments):
            raise InvalidRequest("text: it is empty.")
        # Keys are unique for the session's owner, so those of staff are kept apart from the owner's own.
        own_key, fingerprint = (
            key and f"staff:{digest(f'{caller.user} {key}')}",
            digest(" ".join([session.id, text, *attachments])),
        )
        if own_key and (earlier := self._written_before(session, own_key, fingerprint)):
            return earlier
        files = self._given_to_user(caller, session, attachments)
        try:
            draft = Turn(session.id, 0, session.user, session.profile, "", self.stores.clock())
            draft = draft.with_content((*files, TextPart(text, role="agent", author=caller.user)))
            new = NewTurn(draft, key=IdempotencyKey(own_key, fingerprint) if own_key else None)
            turn = self.stores.handovers.add_turn(session, new, force=force)
        except (Conflict, AlreadyAssigned, QueueFull) as refusal:
            for file in files:
                self.stores.files.delete(self.stores.files.get_owned(session.user, file.file_id))
            if (
                isinstance(refusal, Conflict)
                and own_key
                and (earlier := self._written_before(session, own_key, fingerprint))
            ):
                return earlier
            raise
        _audit("write_message", caller.user, session, turn=turn.number)
        self._once_stopped(session)
        return turn

    def decide(
        self, caller: Caller, session_id: str, number: int, answers: Answers, *, force: bool = False
    ) -> TurnHandle:
        """Approve or deny the calls of any session's turn that await staff. Returns the turn that has the outcome."""
        session = self._for_staff(caller, session_id)
        require_not_taken(session, caller.user, force)
        handle = self.pipeline.resume_in(caller, session, number, replace(answers, staff_member=caller.user))
        _audit(
            "decide_calls", caller.user, session, turn=number, approved={it.id: it.approved for it in answers.approvals}
        )
        return handle

    def _for_staff(self, caller: Caller, session_id: str) -> Session:
        """Any user's session, unless they have deleted it. The caller must have the `agent` scope."""
        caller.require(Scope.AGENT, "Acting in a user's session")
        return self.stores.sessions.get_undeleted(session_id)

    def _is_staffed(self) -> bool:
        return self.settings.handover.is_open_at(self.stores.clock().astimezone(self.settings.timezone))

    def _written_before(self, session: Session, key: str, fingerprint: str) -> Turn | None:
        if (found := self.stores.turns.find_by_idempotency_key(session.user, key)) and found[1] != fingerprint:
            raise InvalidRequest("Idempotency-Key: this key was used for a different request.")
        return found[0] if found else None

    def _given_to_user(self, caller: Caller, session: Session, file_ids: Sequence[str]) -> list[FilePart]:
        """The user gets copies of the writer's uploads, so that they can download them, and erasure covers them."""
        store, parts = self.stores.files, []
        for file in owned_files(store, caller.user, file_ids):
            store.restore(copy := replace(file, id=new_file_id(), user=session.user), store.content(file))
            parts.append(FilePart(copy.id, copy.name, copy.media_type, role="agent"))
        return parts

    def _once_stopped(self, session: Session) -> Session:
        """It does not wait for a tool, whose call goes on to its end."""
        if (running := self.stores.turns.running(session)) and running.cancel_requested:
            if any(call.state == "running" for call in calls_of(running.content)):
                self.worker.stop(running)
            else:
                TurnHandle(self.stores, self.worker, session, running).cancel(even_if_waiting=False)
        return self.stores.sessions.get(session.id)

    def _hand_back(self, session: Session, staff_member: str | None, *, force: bool) -> Session:
        def write(now: Session) -> None:
            require_not_taken(now, staff_member, force)
            then = self._late_answer(now) if now.handler == "human" else []
            self.stores.handovers.hand_back(now, staff_member, then, force=force)

        return self._with_retries(session, write)

    def _end_wait(self, session: Session) -> None:
        code: NoticeCode = "nobody_came" if self._is_staffed() else "outside_hours"
        notice = NewTurn.notice(session, self.wording.say(code, session.id), _NOBODY_CAME, self.stores.clock())
        if self.stores.handovers.end_wait(session, [notice, *self._late_answer(session)]):
            _audit("end_wait", "service", session)

    def _with_retries(self, session: Session, give_back: Callable[[Session], None]) -> Session:
        """Give a session back to the model, which starts again if a message arrives meanwhile."""
        for _ in range(MAX_ATTEMPTS):
            with suppress(Conflict):
                give_back(self.stores.sessions.get(session.id))
                if (now := self.stores.sessions.get(session.id)).handler == "bot":
                    self.stores.turn_writes.make_idle(now, before=now.turn_count, keep=EVERYONE)
                    self.pipeline.advance_queue(now)
                return self.stores.sessions.get(session.id)
        raise SessionBusy("The session keeps changing. Try again.")

    def _late_answer(self, session: Session) -> list[NewTurn]:
        """A turn that answers the user's last message, if that needs one. It is queued, so any worker can run it."""
        last = next(filter(_is_between_user_and_answerer, self.stores.turns.latest(session, TURNS_BACK)), None)
        if not (last and last.is_unanswered and last.finished_at):
            return []
        now = self.stores.clock()
        try:
            admitted = self.pipeline.admission.admit_late_answer(session, last, _ANSWER_NOW)
        except BudgetExceeded as error:
            return [NewTurn.notice(session, error.message, "You were not available for the user's last message.", now)]
        except (InvalidRequest, MessageTooLong):  # the settings have changed
            return []
        draft = admitted.draft(session.id, session.user, TurnRequest(ExistingSession(session.id), ""), now)
        return [NewTurn(replace(draft, status="queued", message_stays=False), admitted.options)]


def _is_between_user_and_answerer(turn: Turn) -> bool:
    """Of the service's own turns, only one in which the model has answered is."""
    has_answer = bool(turn.reply or turn.used_tools) and not (turn.handed_over or is_notice(turn.content))
    return has_answer or not turn.by_service


def _audit(action: str, actor: str, session: Session, **details: object) -> None:
    audit.info("audit", action=action, actor=actor, session_id=session.id, **details)
