"""Accounts for a resent reply that is not in any conversation, because its turn is still running or has failed.

A chat UI's stop button only closes the connection, and the UI keeps the text that it had by then.
"""

from dataclasses import dataclass, replace

from chatsvc.domain.events import Delta, Start
from chatsvc.domain.parts import calls_of
from chatsvc.domain.requests import NewSession
from chatsvc.domain.text import without_spaces
from chatsvc.sessions.recognition import is_same_message
from chatsvc.storage.stores import Stores
from chatsvc.turns.handle import TurnHandle
from chatsvc.turns.placing import Placement
from chatsvc.turns.worker import TurnWorker


@dataclass(frozen=True)
class CutReplies:
    """Compares the first turn that a request would add to the record with its user's latest turns."""

    stores: Stores
    worker: TurnWorker

    def stop_running(self, user: str, placement: Placement) -> bool:
        """If that turn is a running one, the user has stopped it and moved on. Cancel it, and return True."""
        handle = self._find(user, placement, "running")
        return bool(handle and handle.cancel())

    def with_failed_on_record(self, user: str, placement: Placement) -> Placement:
        """If that turn is a failed one, the model did write its text, so anyone may send it."""
        if not self._find(user, placement, "failed"):
            return placement
        first, *rest = placement.request.history
        request = replace(placement.request, history=[replace(first, on_record=True), *rest])
        return replace(placement, request=request)

    def _find(self, user: str, placement: Placement, status: str) -> TurnHandle | None:
        target, sent = placement.request.target, next(iter(placement.request.history), None)
        if not (isinstance(target, NewSession) and sent and sent.reply.strip()) or calls_of(sent.content):
            return None
        for session, turn in self.stores.lookalikes.latest(user):
            is_in_place = session.key == placement.session.key if placement.session else turn.number == 1
            if is_in_place and (turn.status, turn.profile) == (status, target.profile) and is_same_message(sent, turn):
                handle = TurnHandle(self.stores, self.worker, session, turn)
                if _begins_with(handle, without_spaces(sent.reply)):
                    return handle
        return None


def _begins_with(handle: TurnHandle, start: str) -> bool:
    text = ""
    for event in handle.events():
        if isinstance(event, Delta):
            text += without_spaces(event.text)
        if len(text) >= len(start) or not (start.startswith(text) and isinstance(event, Start | Delta)):
            break
    return text.startswith(start)
