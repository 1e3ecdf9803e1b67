"""Plans what follows from results, approvals and retries, and from requests for approval that nobody decides."""

from collections.abc import Sequence
from dataclasses import dataclass

from chatsvc.domain.approvals import Lapse
from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import InvalidRequest, NotWaiting
from chatsvc.domain.parts import ToolCall, open_calls
from chatsvc.domain.requests import TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.tools import Answers, Approval
from chatsvc.domain.turns import Turn
from chatsvc.storage.turns.reads import TurnStore
from chatsvc.tools.calls import AnsweredCall, answered_calls
from chatsvc.turns.plan import Plan, Repeat, Resume, SetAside, Settle, Wait


@dataclass(frozen=True)
class AnswerPlanner:
    """Makes the plans for a turn that is on record, or raises the error that refuses the request."""

    turns: TurnStore
    clock: Clock

    def for_answers(self, session: Session, number: int, answers: Answers, request: TurnRequest | None = None) -> Plan:
        """The plan for answers to a turn's calls. With none, it is for retrying a turn that failed after a call."""
        turn = self.turns.get(session, number)
        answered = answered_calls(turn.content, answers) if turn.used_tools else []
        if _has_these_answers(turn, answered, answers):
            settled_in = max((call.settled_in or 0 for _, call in answered), default=0)
            return Repeat(session, self.turns.get(session, settled_in) if settled_in else turn)
        if expired := [call for _, call in answered if call.is_awaiting and self._has_expired(call)]:
            raise _not_waiting(turn, f"The request for the call '{expired[0].id}' has expired.")
        if answered and all(call.is_deferred and call.is_awaiting for _, call in answered):
            if self._still_awaits_user(session, turn):
                return Resume(session, turn, answers)
            return self._settling(Settle(session, turn, [call for _, call in answered], answers))
        _require_waiting_for(turn, answered)
        if turn.status == "running":
            return Wait(session, turn)
        if turn.status == "waiting" and not answers.results:
            # A request for approval outlives its turn, so a later message is no reason to refuse the decision.
            return Resume(session, turn, answers, request) if self.turns.may_claim(session, turn) else SetAside(session)
        return self.resuming(session, turn, answers, request)

    def for_lapse(self, session: Session, number: int, lapse: Lapse) -> Plan:
        """The plan to end a turn's open requests with no decision: all of them, or those that have expired."""
        turn = self.turns.get(session, number)
        calls = [it for it in turn.open_requests if lapse == "request_withdrawn" or self._has_expired(it)]
        if not calls or turn.superseded_by:
            return Repeat(session, turn)
        return self._settling(Settle(session, turn, calls, lapse))

    def resuming(self, session: Session, turn: Turn, answers: Answers, request: TurnRequest | None = None) -> Resume:
        """The plan to run a waiting or failed turn further. Raises NotWaiting if it is too late for that."""
        if turn.cancel_requested:
            raise _not_waiting(turn, f"Turn {turn.number} was cancelled.")
        if turn.used_tools and not self.turns.may_claim(session, turn):
            raise _not_waiting(turn, f"Turn {turn.number} called a tool, and the session has moved on since.")
        return Resume(session, turn, answers, request)

    def _still_awaits_user(self, session: Session, turn: Turn) -> bool:
        """Whether a failed turn has calls that the user can yet answer, which a later turn would end."""
        is_asking = turn.is_retryable and any(call.is_awaiting for call in open_calls(turn.content))
        return is_asking and self.turns.may_claim(session, turn)

    def _has_expired(self, call: ToolCall) -> bool:
        return bool(call.expires_at and call.expires_at <= self.clock())

    def _settling(self, plan: Settle) -> Plan:
        """The outcome follows all that the user has sent so far."""
        session, current = plan.session, self.turns.open(plan.session)
        if plan.turn.superseded_by:
            raise _not_waiting(plan.turn, f"Turn {plan.turn.number} was replaced by an edit, and its request with it.")
        if current and (current.status == "waiting" or current.has_expired):
            return SetAside(session)
        ahead = [it for it in (current, *self.turns.queued(session)) if it and it.is_under_way]
        return Wait(session, ahead[-1]) if ahead else plan


def _has_these_answers(turn: Turn, answered: Sequence[AnsweredCall], answers: Answers) -> bool:
    """Whether the same request has taken effect before, and the turn has not failed since."""
    if turn.status == "failed" and not any(call.settled_in for _, call in answered):
        return False
    if not answered:
        return turn.attempt > 0  # all requests to retry a turn are the same, with or without a key
    return bool(answers.fingerprint) and all(call.answer_key == answers.fingerprint for _, call in answered)


def _require_waiting_for(turn: Turn, answered: Sequence[AnsweredCall]) -> None:
    """Raise unless the turn can take these answers, now or once its running calls have ended."""
    if turn.is_retryable and not any(call.settled_in for _, call in answered):
        # A client repeats its answers after a failure, but may not change one that has been acted on.
        for answer, call in answered:
            if isinstance(answer, Approval) and not call.is_awaiting and answer.approved == (call.state == "denied"):
                decision = "denied" if answer.approved else "approved"
                raise _not_waiting(turn, f"The call '{call.id}' was {decision} already.")
    elif turn.status == "waiting" and not answered:
        raise InvalidRequest("Give results or approvals for the calls that this turn is waiting on.")
    elif not (turn.status in ("waiting", "running") and answered and all(call.is_awaiting for _, call in answered)):
        raise _not_waiting(turn, f"Turn {turn.number} is {turn.status}, and is not waiting for these answers.")


def _not_waiting(turn: Turn, message: str) -> NotWaiting:
    return NotWaiting(message, session_id=turn.session_id, turn=turn.number)
