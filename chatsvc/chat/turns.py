"""What users do with turns that exist, and the views of a prompt."""

from dataclasses import dataclass

from chatsvc.chat.admission import Admission
from chatsvc.chat.claims import Claims
from chatsvc.chat.events import Ask
from chatsvc.chat.following import Following
from chatsvc.chat.memory import Memory
from chatsvc.chat.worker import Worker
from chatsvc.domain import Caller, Feedback, Page, Scope, Session, Turn
from chatsvc.prompts.assembly import Prompt
from chatsvc.storage.paging import PageRequest
from chatsvc.storage.stores import Stores


@dataclass(frozen=True)
class Turns:
    stores: Stores
    worker: Worker
    admission: Admission
    claims: Claims
    memory: Memory

    def get(self, caller: Caller, session_id: str, number: int) -> Turn:
        return self._find(caller, session_id, number)[1]

    def page(self, caller: Caller, session_id: str, request: PageRequest) -> Page[Turn]:
        return self.stores.turns.of_session(self.stores.sessions.owned(caller.user, session_id), request)

    def with_message_id(self, caller: Caller, session_id: str, message_id: str) -> Turn | None:
        return self.stores.turns.first_with_message_id(self.stores.sessions.owned(caller.user, session_id), message_id)

    def follow(self, caller: Caller, session_id: str, number: int) -> Following:
        return Following(self.stores, self.worker, *self._find(caller, session_id, number))

    def cancel(self, caller: Caller, session_id: str, number: int) -> Turn:
        return self.claims.cancel(*self._find(caller, session_id, number))

    def give_feedback(self, caller: Caller, session_id: str, number: int, feedback: Feedback) -> Turn:
        session, _ = self._find(caller, session_id, number)
        self.stores.turns.set_feedback(session, number, feedback)
        return self.stores.turns.get(session, number)

    def preview(self, caller: Caller, session_id: str, message: str) -> Prompt:
        """The prompt that `message` would get now. Nothing is stored, and no model is called."""
        caller.require(Scope.DEVELOPER, "Seeing a prompt")
        session = self.stores.sessions.owned(caller.user, session_id)
        admitted = self.admission.to_session(caller, session, Ask(message))
        return self.memory.prompt(session, admitted.profile, admitted.assembler, admitted.question)[1]

    def prompts(self, caller: Caller, session_id: str, number: int) -> list[Prompt]:
        """What the model was sent for a turn: its first request, then any continuations and corrections."""
        caller.require(Scope.DEVELOPER, "Seeing a prompt")
        session, turn = self._find(caller, session_id, number)
        if (live := self.worker.find(turn)) and live.writer.prompts:
            return list(live.writer.prompts)
        return self.stores.history.prompts(session, turn)

    def _find(self, caller: Caller, session_id: str, number: int) -> tuple[Session, Turn]:
        session = self.stores.sessions.owned(caller.user, session_id)
        return session, self.stores.turns.get(session, number)
