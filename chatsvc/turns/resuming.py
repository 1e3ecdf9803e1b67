"""Gives a stored turn to this worker: one whose calls a client answers, one that failed, or the next in a queue."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from chatsvc.domain.errors import InvalidRequest, NotFound, NotWaiting
from chatsvc.domain.parts import ToolCall, as_text, next_step
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import digest, require_length
from chatsvc.domain.tools import Answers, Approval, CallerResult
from chatsvc.domain.turns import Turn
from chatsvc.models.backend import MAX_CALLS
from chatsvc.settings import Settings
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.stores import Stores
from chatsvc.tools.calls import after_failure, answered_calls, with_answers
from chatsvc.turns.admission import Admission
from chatsvc.turns.handle import TurnHandle
from chatsvc.turns.starting import MAX_ATTEMPTS, StartedTurn
from chatsvc.turns.worker import TurnWorker


class TurnResumer:
    """Each method that returns a running turn has leased it, so call it within one of the worker's slots."""

    def __init__(self, stores: Stores, settings: Settings, admission: Admission, worker: TurnWorker) -> None:
        self._stores = stores
        self._max_result_chars = settings.limits.tool_result_chars
        self._admission = admission
        self._worker = worker

    def resume(self, session: Session, number: int, answers: Answers) -> StartedTurn:
        """Apply a client's answers to a waiting turn, or carry on with one that failed after calling a tool.

        Raises NotWaiting if another request has got there first, unless that had the same idempotency key.
        """
        for index, result in enumerate(answers.results):
            require_length(f"results.{index}.output", as_text(result.output), self._max_result_chars)
        for _ in range(MAX_CALLS + MAX_ATTEMPTS):
            turn = self._stores.turns.get(session, number)
            can_carry_on = turn.status == "failed" and turn.used_tools
            if not turn.used_tools:
                break
            answered = answered_calls(turn.content, answers)
            key = digest(answers.idempotency_key) if answers.idempotency_key else None
            if key and answered and all(call.answer_key == key for _, call in answered) and not can_carry_on:
                return StartedTurn(session, turn)
            if can_carry_on:
                _require_same_decisions(turn, answered)
            elif not all(call.is_awaiting for _, call in answered):
                break
            elif turn.status == "running" and answered:
                TurnHandle(self._stores, self._worker, session, turn).wait()  # it is busy with its other calls
                continue
            elif turn.status != "waiting":
                break
            elif not answered:
                raise InvalidRequest("Give results or approvals for the calls that this turn is waiting on.")
            with suppress(Conflict):
                return self._take(session, turn, answers)
        raise NotWaiting(
            f"Turn {number} is {turn.status}, and is not waiting for these answers.", session_id=session.id, turn=number
        )

    def carry_on(self, session: Session, failed: Turn) -> StartedTurn:
        """Take a failed turn on from its stored steps. If another request has done so, this one shares its turn."""
        with suppress(Conflict):
            return self._take(session, failed, Answers())
        return StartedTurn(session, self._stores.turns.get(session, failed.number))

    def next_queued(self, session: Session) -> StartedTurn | None:
        """Begin the session's first queued turn, unless a turn is running. A waiting one gives way to it."""
        while queued := self._stores.turns.queued(session):
            self._stores.end_waiting_turn(session)
            try:
                return self._take(session, queued[0], Answers())
            except (Conflict, NotFound):
                return None
            except InvalidRequest as error:  # the settings have changed since it was stored
                self._stores.pending.end(session, [queued[0].failed(error)])
        return None

    def _take(self, session: Session, turn: Turn, answers: Answers) -> StartedTurn:
        if turn.used_tools and (turn.superseded_by or self._stores.pending.is_overtaken(session, turn)):
            raise NotWaiting(
                f"Turn {turn.number} called a tool and failed. The session has moved on, so it is not run again.",
                session_id=session.id,
                turn=turn.number,
            )
        admitted = self._admission.readmit(session, turn)
        content = after_failure(turn.content, admitted.tools) if turn.status == "failed" else turn.content
        changed = replace(
            turn.with_content(with_answers(content, answers)),
            steps=turn.steps[: next_step(content) - 1],
            opening=admitted.question.opening,
            model=admitted.profile.model.name,
        )
        # These are read first, since nothing may fail between taking the lease and running the turn.
        manifests = tuple(self._stores.history.manifests(session, turn.number)) if turn.used_tools else ()
        return StartedTurn(*self._stores.pending.take(session, turn, changed), admitted, manifests)


def _require_same_decisions(turn: Turn, answered: Sequence[tuple[CallerResult | Approval, ToolCall]]) -> None:
    """A client that repeats its answers after a failure may not change one that has been acted on."""
    for answer, call in answered:
        if isinstance(answer, Approval) and not call.is_awaiting and answer.approved == (call.state == "denied"):
            message = f"The call '{call.id}' was {'denied' if answer.approved else 'approved'} already."
            raise NotWaiting(message, session_id=turn.session_id, turn=turn.number)
