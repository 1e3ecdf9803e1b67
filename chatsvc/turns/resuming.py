"""Gives a stored turn to this worker: one whose calls a client answers, one that failed, or the next in a queue."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from chatsvc.domain.errors import InvalidRequest, NotFound, NotWaiting, QuotaExceeded, SessionBusy
from chatsvc.domain.parts import as_text, next_step
from chatsvc.domain.requests import TurnOptions
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import require_length
from chatsvc.domain.tools import Answers, Approval
from chatsvc.domain.turns import Turn
from chatsvc.models.backend import MAX_CALLS
from chatsvc.settings import Settings
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.stores import Stores
from chatsvc.tools.calls import AnsweredCall, after_failure, answered_calls, with_answers
from chatsvc.turns.admission import Admission
from chatsvc.turns.handle import TurnHandle
from chatsvc.turns.starting import StartedTurn
from chatsvc.turns.worker import TurnWorker

# Each of a step's other calls may be answered by a request of its own, and this one may have to wait for them all.
MAX_WAITS = MAX_CALLS + 1


class Renewal(NamedTuple):
    """What a request that resumes a turn has brought for its next steps."""

    options: TurnOptions
    echo: dict[str, Any] | None


class TurnResumer:
    """Each method that returns a running turn has leased it, so call it within one of the worker's slots."""

    def __init__(self, stores: Stores, settings: Settings, admission: Admission, worker: TurnWorker) -> None:
        self._stores = stores
        self._max_result_chars = settings.limits.tool_result_chars
        self._admission = admission
        self._worker = worker

    def resume(self, session: Session, number: int, answers: Answers, renewal: Renewal | None = None) -> StartedTurn:
        """Apply a client's answers to a waiting turn, or carry on with one that failed after calling a tool.

        Raises NotWaiting if another request has got there first, unless that had the same idempotency key.
        """
        for index, result in enumerate(answers.results):
            require_length(f"results.{index}.output", as_text(result.output), self._max_result_chars)
        for _ in range(MAX_WAITS):
            turn = self._stores.turns.get(session, number)
            answered = answered_calls(turn.content, answers) if turn.used_tools else []
            if _is_repeat(turn, answered, answers):
                return StartedTurn(session, turn)
            _require_waiting_for(turn, answered)
            if turn.status == "running":
                TurnHandle(self._stores, self._worker, session, turn).wait()  # it is busy with its other calls
                continue
            with suppress(Conflict):
                return self._take(session, turn, answers, renewal)
        raise SessionBusy.with_turn(session.id, None)

    def carry_on(self, session: Session, failed: Turn, renewal: Renewal | None = None) -> StartedTurn:
        """Take a failed turn on from its stored steps. If another request has done so, this one shares its turn."""
        with suppress(Conflict):
            return self._take(session, failed, Answers(), renewal)
        return StartedTurn(session, self._stores.turns.get(session, failed.number))

    def next_queued(self, session: Session) -> StartedTurn | None:
        """Begin the session's first queued turn, unless a turn is running. A waiting one gives way to it."""
        while queued := self._stores.turns.queued(session):
            self._stores.end_waiting_turn(session, before=queued[0].number)
            try:
                return self._take(session, queued[0], Answers())
            except (Conflict, NotFound):
                return None
            except (InvalidRequest, QuotaExceeded) as error:  # the settings or the quota have changed meanwhile
                self._stores.pending.end(session, [queued[0].failed(error)])
        return None

    def _take(self, session: Session, turn: Turn, answers: Answers, renewal: Renewal | None = None) -> StartedTurn:
        if turn.used_tools and (turn.superseded_by or self._stores.pending.is_overtaken(session, turn)):
            raise _not_waiting(turn, f"Turn {turn.number} called a tool, and the session has moved on since.")
        if turn.cancel_requested:
            raise _not_waiting(turn, f"Turn {turn.number} was cancelled.")
        admitted = self._admission.readmit(session, turn, renewal.options if renewal else None)
        content = after_failure(turn.content, admitted.tools) if turn.status == "failed" else turn.content
        changed = replace(
            turn.with_content(with_answers(content, answers)),
            steps=turn.steps[: next_step(content) - 1],
            attempt=turn.attempt + (turn.status == "failed"),
            opening=admitted.question.opening,
            model=turn.model if turn.steps else admitted.profile.model.name,
            echoes=turn.echoes | ({renewal.options.first_step: renewal.echo} if renewal and renewal.echo else {}),
        )
        # These are read first, since nothing may fail between taking the lease and running the turn.
        manifests = tuple(self._stores.history.manifests(session, turn.number)) if turn.used_tools else ()
        return StartedTurn(*self._stores.pending.take(session, turn, changed), admitted, manifests)


def _is_repeat(turn: Turn, answered: Sequence[AnsweredCall], answers: Answers) -> bool:
    """Whether the same request has taken effect before, and the turn has not failed since."""
    if turn.status == "failed":
        return False
    if not answered:
        return turn.attempt > 0  # all requests to carry on are the same, with or without a key
    return bool(answers.fingerprint) and all(call.answer_key == answers.fingerprint for _, call in answered)


def _require_waiting_for(turn: Turn, answered: Sequence[AnsweredCall]) -> None:
    """Raise unless the turn can take these answers, now or once its running calls have ended."""
    if turn.can_carry_on:
        # A client repeats its answers after a failure, but may not change one that has been acted on.
        for answer, call in answered:
            if isinstance(answer, Approval) and not call.is_awaiting and answer.approved == (call.state == "denied"):
                raise _not_waiting(
                    turn, f"The call '{call.id}' was {'denied' if answer.approved else 'approved'} already."
                )
    elif turn.status == "waiting" and not answered:
        raise InvalidRequest("Give results or approvals for the calls that this turn is waiting on.")
    elif not (turn.status in ("waiting", "running") and answered and all(call.is_awaiting for _, call in answered)):
        raise _not_waiting(turn, f"Turn {turn.number} is {turn.status}, and is not waiting for these answers.")


def _not_waiting(turn: Turn, message: str) -> NotWaiting:
    return NotWaiting(message, session_id=turn.session_id, turn=turn.number)
