"""Erases single items and responses from a session, as OpenAI's protocols do.

Those protocols do not list failed and superseded turns, so their clients cannot delete them. Such turns go with the
item that they were attempts at, or else with the conversation's last item.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace

from chatsvc.concurrency import cooperatively
from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import ChatError, SessionBusy, StorageUnavailable
from chatsvc.domain.parts import with_calls_closed
from chatsvc.domain.sessions import DELETED_FROM, Session, SessionDraft
from chatsvc.domain.turns import ALL_STEPS, Turn
from chatsvc.limiter import CostlyRequestLimiter
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.stores import Stores
from chatsvc.storage.transcripts import CountedTurn

MAX_ATTEMPTS = 8

# Gives what is left of a turn once something is erased from it. Raises NotFound if that is not there.
Without = Callable[[Turn], Turn]


@dataclass(frozen=True)
class ItemEraser:
    """Every method acts for a caller. It raises NotFound for a session that is not theirs, or else SessionBusy."""

    stores: Stores
    limiter: CostlyRequestLimiter
    keep_deleted: bool

    def erase_item(self, caller: Caller, session_id: str, number: int, without: Without) -> Session:
        """Erase an item for good, with the other versions of it and the failed attempts at it."""
        session = self.stores.sessions.get_owned(caller.user, session_id)
        rest = without(turn := self.stores.turns.get(session, number))
        with self.limiter.slot(caller.user):
            if self._is_last_item(session, turn, rest):
                others = self.stores.turns.left_out(session)
            else:
                others = [
                    *self._other_versions(session, turn),
                    *self.stores.turns.failed_attempts(session, turn.message),
                ]
            # While the message stays, so do its other versions. Their steps may hold copies of the item.
            steps = ALL_STEPS[1:] if rest.subject else ALL_STEPS
            self._erase(session, dict.fromkeys(sorted({*others} - {number}), _without(steps)) | {number: without})
        return session

    def erase_response(self, caller: Caller, session_id: str, number: int, without: Without) -> None:
        """Erase a response for good. Its other versions are responses of their own, and stay."""
        session = self.stores.sessions.get_owned(caller.user, session_id)
        rest = without(turn := self.stores.turns.get(session, number))
        with self.limiter.slot(caller.user):
            others = []
            if not rest.subject:
                versions = (self.stores.turns.get(session, it) for it in self._other_versions(session, turn))
                supplied = (it.number for it in versions if it.imported)
                message = None if self._is_last_item(session, turn, rest) else turn.message
                others = [*supplied, *self.stores.turns.failed_attempts(session, message)]
            self._erase(session, dict.fromkeys(sorted({*others} - {number}), _without(ALL_STEPS)) | {number: without})

    def has_only(self, session: Session, number: int) -> bool:
        """Whether a session was made for requests that name none, and has no answer left but this turn's."""
        return session.origin == "messages" and not self.stores.turns.has_other_answers(session, number)

    def _is_last_item(self, session: Session, turn: Turn, rest: Turn) -> bool:
        return not rest.parts and [it.number for it in self.stores.turns.latest(session, 2)] == [turn.number]

    def _other_versions(self, session: Session, turn: Turn) -> list[int]:
        """A version that is not the current one takes no other with it."""
        versions = (
            self.stores.branches.tree(session).versions_of(turn.number)
            if turn.usable or turn.status == "waiting"
            else []
        )
        return [number for number in versions if number != turn.number]

    def _erase(self, session: Session, by_number: Mapping[int, Without]) -> None:
        """The turn that the client named comes last, so that it can ask again if this is cut short."""
        self.stores.turn_writes.make_idle(session)
        for number, without in cooperatively(by_number.items()):
            self._erase_from(session, number, without)
        self.stores.hot_copies.delete(session.id)

    def _erase_from(self, session: Session, number: int, without: Without) -> None:
        for _ in range(MAX_ATTEMPTS):
            rest = _tidied(without(turn := self.stores.turns.get(session, number)))
            if turn.usable and not rest.usable:  # no item would be listed, so none could be deleted later
                rest = _tidied(rest.without_steps(ALL_STEPS))
            copy = self._copy_for_admins(session, turn) if self.keep_deleted and turn.parts != rest.parts else None
            try:
                self.stores.erasure.erase_from_turn(session, turn, rest)
                return
            except StorageUnavailable:
                raise  # the item may have been erased
            except (Conflict, ChatError) as refusal:
                if copy:
                    self.stores.transcripts.erase(copy)
                if not isinstance(refusal, Conflict):
                    raise
        raise SessionBusy.with_turn(session.id, None)

    def _copy_for_admins(self, session: Session, turn: Turn) -> Session:
        metadata = {DELETED_FROM: session.id, "turn": turn.number}
        draft = SessionDraft(session.user, session.profile, metadata=metadata, deleted_at=self.stores.clock())
        return self.stores.transcripts.create(draft, [CountedTurn(turn.as_past)])


def _without(steps: Container[int]) -> Without:
    return lambda turn: turn.without_steps(steps)


def _tidied(rest: Turn) -> Turn:
    """A call whose result has been erased is closed as unanswered, within its own step."""
    content = tuple(sorted(with_calls_closed(rest.content), key=lambda part: part.step))
    return replace(rest.with_content(content), withdraw_if_unanswered=not rest.subject)
