"""Finds what the first attempt at a request has stored, when a client retries.

With no idempotency key, a retry and a deliberate repeat are the same bytes. A repeat that could run a tool twice is
always taken for a retry, and any other only if it looks like one.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import cast

from chatsvc.domain.errors import InvalidRequest, NotFound
from chatsvc.domain.parts import calls_of
from chatsvc.domain.requests import NewSession, TurnRequest
from chatsvc.domain.retries import Attempt
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.logs import log
from chatsvc.storage.recent_requests import RecentRequest
from chatsvc.storage.stores import Stores


@dataclass(frozen=True)
class RetryDetector:
    """`idempotence` takes a profile's name, and says for each of its tools whether that is idempotent."""

    stores: Stores
    idempotence: Callable[[str], Mapping[str, bool]]
    has_fingerprint: Callable[[TurnRequest, str], bool]

    def find_turn(self, user: str, request: TurnRequest) -> tuple[Session, Turn] | None:
        """The turn that an earlier attempt at this request started, by its key or else by its body."""
        if not (key := request.idempotency_key):
            return self.find_first_attempt(user, request.attempt)
        if not (found := self.stores.turns.find_by_idempotency_key(user, key)):
            return None
        turn, fingerprint = found
        if not self.has_fingerprint(request, fingerprint):
            raise InvalidRequest("Idempotency-Key: this key was used for a different request.")
        return self.stores.sessions.get_owned(user, turn.session_id), turn

    def with_attempt_if_useful(self, session: Session | None, request: TurnRequest) -> TurnRequest:
        """The request, less its `attempt` if it has a key, or if nothing could make it count as a retry."""
        profile = request.profile or session.profile if session else cast(NewSession, request.target).profile
        if request.attempt and (request.idempotency_key or not self.applies_to(request.attempt, profile)):
            return replace(request, attempt=None)
        return request

    def applies_to(self, attempt: Attempt, profile: str) -> bool:
        """Whether a request could be taken for a retry at all. If not, it is neither looked up nor recorded."""
        return attempt.is_marked is not None or not all(self.idempotence(profile).values())

    def find_first_attempt(self, user: str, attempt: Attempt | None) -> tuple[Session, Turn] | None:
        """The session and the last turn that an identical request stored, if this one is its retry.

        If it is not, the earlier request is forgotten, so that this one can be recorded in its place.
        """
        if not (attempt and (earlier := self.stores.recent_requests.find(user, attempt.digest))):
            return None
        with suppress(NotFound):
            session = self.stores.sessions.get_owned(user, earlier.session_id)
            turn = self.stores.turns.get(session, earlier.number)
            if self._is_retry(attempt, earlier, session, turn):
                log.info("retry_recognised", session_id=session.id, turn=turn.number)
                if attempt.client == "silent_sdk":
                    self.stores.recent_requests.note_retry(user, attempt)
                return session, turn
        self.stores.recent_requests.forget(user, attempt.digest, earlier)
        return None

    def _is_retry(self, attempt: Attempt, earlier: RecentRequest, session: Session, turn: Turn) -> bool:
        if earlier.is_marked and not attempt.is_marked and attempt.received_at < earlier.received_at:
            return True  # this is the first attempt, and its own retry has overtaken it
        ended = None if turn.is_under_way else session.last_active_at if turn.imported else turn.finished_at
        if turn.status == "waiting":
            ended = session.last_active_at
        if not attempt.may_follow(ended):
            return False
        has_side_effects = self.may_have_side_effects(turn)
        if attempt.is_marked and has_side_effects:
            return True
        if self._was_received(session, turn, ended):
            return False
        if turn.status == "failed" and not has_side_effects:
            # There is no answer to replace, so the turn is tried again and its message is not stored a second time.
            return turn.number == session.turn_count and (bool(attempt.is_marked) or attempt.client != "other")
        return has_side_effects or attempt.looks_like_retry(earlier.received_at, ended, earlier.retried_at)

    def may_have_side_effects(self, turn: Turn) -> bool:
        """Whether the turn has called a tool that is not idempotent, or still may."""
        idempotence = self.idempotence(turn.profile)
        called = (
            call.name
            for call in calls_of(turn.content)
            if not call.by_caller and call.state not in ("denied", "unanswered")
        )
        return not all(idempotence.get(name) for name in (*called, *(idempotence if turn.is_under_way else ())))

    def _was_received(self, session: Session, turn: Turn, ended: datetime | None) -> bool:
        """Whether the client has acted on the turn, and so is not still waiting for it."""
        if turn.superseded_by or turn.cancel_requested or turn.status == "cancelled":
            return True
        if not turn.imported and any(call.by_caller and call.answer_key for call in calls_of(turn.content)):
            return True
        # A message that was queued while the turn ran shows nothing about its answer.
        since = None if turn.imported else ended
        return (
            bool(ended)
            and turn.number < session.turn_count
            and self.stores.turns.has_moved_on(session, turn.number, since)
        )
