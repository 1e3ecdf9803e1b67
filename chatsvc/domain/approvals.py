"""Requests for approval that outlive their turn.

A waiting turn has to end when the conversation goes on, and a running one may fail. Its request is then *deferred*: it
stays open, and every later prompt shows it as pending, whatever becomes of it. A later turn *settles* it, and holds the
outcome. The two stay in the conversation together, or a model would take a refund that was paid for one that is still
to come.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Literal

from chatsvc.domain.lifecycle import TurnStatus
from chatsvc.domain.parts import (
    Approver,
    CallState,
    Content,
    ServiceNote,
    ToolCall,
    as_text,
    calls_of,
    with_call,
    with_calls_closed,
    with_result,
)
from chatsvc.domain.tools import Answers

Lapse = Literal["request_expired", "request_withdrawn"]
STAFF: tuple[Approver, ...] = ("agent",)
EVERYONE: tuple[Approver, ...] = ("agent", "user")
MAX_QUOTED_CHARS = 500
_DECIDED = "A call that was pending has now been decided. Its outcome follows. Tell the user, in their language."
_LAPSES: dict[Lapse, str] = {
    "request_expired": "Nobody decided it in time",
    "request_withdrawn": "The user withdrew it",
}
_COPIED_OUTCOMES: dict[CallState, tuple[CallState, str]] = {
    "approved": ("done", "This call was approved later, and has been run. Do not make it again."),
    "denied": ("denied", "This call was denied later, and was not run."),
}


def open_requests(status: TurnStatus, content: Content) -> list[ToolCall]:
    """The calls of a turn that can still be approved."""
    asking = (call for call in calls_of(content) if call.state == "awaiting_approval")
    return [call for call in asking if call.is_deferred or status == "waiting"]


def with_requests_deferred(content: Content, approvers: Collection[Approver]) -> Content:
    """The parts of a turn that is to end, with the requests to these approvers left open."""
    for call in open_requests("waiting", content):
        if call.approver in approvers:
            content = with_call(content, replace(call, is_deferred=True))
    return content


def with_requests_taken_up(content: Content) -> Content:
    """The parts of a failed turn that goes on after all, and so waits for its requests itself."""
    for call in open_requests("failed", content):
        content = with_call(content, replace(call, is_deferred=False))
    return content


def with_deadlines(status: TurnStatus, content: Content, deadline: datetime) -> Content:
    """Have each open request expire, unless its turn is waiting for the user, whom that holds up alone."""
    for call in open_requests(status, content):
        if not call.expires_at and (call.is_deferred or call.approver == "agent"):
            content = with_call(content, replace(call, expires_at=deadline))
    return content


def for_copy(content: Content) -> Content:
    """The parts for a copy of a turn, which can neither decide a request nor count on the turn that settled it."""
    for call in (it for it in calls_of(content) if it.is_deferred):
        others = tuple(it for it in content if not (it.type == "tool_result" and it.id == call.id))
        closed = replace(call, is_deferred=False, expires_at=None, settled_in=None)
        if call.state in _COPIED_OUTCOMES:
            content = with_result(others, closed, *_COPIED_OUTCOMES[call.state])
        else:
            content = with_calls_closed(others, [replace(closed, state="awaiting_approval")])
    return content


def with_settled(content: Content, calls: Sequence[ToolCall], outcome: Answers | Lapse, number: int) -> Content:
    """The parts of the turn that made these deferred calls, once turn `number` has their outcome."""
    for call in calls:
        ended = replace(call, state="unanswered", settled_in=number, expires_at=None)
        if isinstance(outcome, Answers):
            state: CallState = (
                "approved" if any(it.id == call.id and it.approved for it in outcome.approvals) else "denied"
            )
            ended = replace(ended, state=state, answer_key=outcome.fingerprint, decided_by=outcome.staff_member)
        content = with_call(content, ended)
    return content


def carried_over(calls: Sequence[ToolCall], number: int) -> Content:
    """The first parts of the turn that carries out the decisions on these calls of turn `number`."""
    copies = (replace(it, step=1, is_deferred=False, expires_at=None, asked_in=number) for it in calls)
    return (ServiceNote(_DECIDED), *copies)


def lapse_note(calls: Sequence[ToolCall], lapse: Lapse) -> str:
    """Tells the model that these pending calls will never run."""
    return " ".join(
        f"The pending call {it.name} {as_text(it.arguments)[:MAX_QUOTED_CHARS]} will not be run. {_LAPSES[lapse]}."
        for it in calls
    )
