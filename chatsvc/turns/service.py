"""Operations on the turns that a user's sessions already have, and views of their prompts."""

from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import HandedOver, InvalidRequest
from chatsvc.domain.lifecycle import took_effect
from chatsvc.domain.paging import Page, PageRequest
from chatsvc.domain.requests import TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Feedback, Turn
from chatsvc.limiter import CostlyRequestLimiter
from chatsvc.memory.explanation import Explainer, Explanation
from chatsvc.prompts.assembly import Prompt
from chatsvc.storage.stores import Stores
from chatsvc.turns.admission import Admission
from chatsvc.turns.prompting import PromptBuilder
from chatsvc.turns.stream import TurnHandle
from chatsvc.turns.worker import TurnWorker


class TurnService:
    """Every method acts for a caller, and raises NotFound for a session that is not theirs."""

    def __init__(
        self,
        stores: Stores,
        explainer: Explainer,
        worker: TurnWorker,
        admission: Admission,
        prompts: PromptBuilder,
        limiter: CostlyRequestLimiter,
    ) -> None:
        self._limiter = limiter
        self._stores = stores
        self._explainer = explainer
        self._worker = worker
        self._admission = admission
        self._prompts = prompts

    def get(self, caller: Caller, session_id: str, number: int) -> Turn:
        """Read a turn."""
        return self._find(caller, session_id, number)[1]

    def page(self, caller: Caller, session_id: str, request: PageRequest) -> Page[Turn]:
        """A page of the session's turns that have not been superseded."""
        return self._stores.turns.list_for_session(self._session(caller, session_id), request)

    def find_by_message_id(self, caller: Caller, session_id: str, message_id: str) -> Turn | None:
        """The turn whose message has this ID in the frontend, if there is one."""
        return self._stores.turns.find_by_message_id(self._session(caller, session_id), message_id)

    def follow(self, caller: Caller, session_id: str, number: int) -> TurnHandle:
        """A handle for streaming a turn, whether it is running or has ended."""
        return TurnHandle(self._stores, self._worker, *self._find(caller, session_id, number))

    def versions(self, caller: Caller, session_id: str, number: int, request: PageRequest) -> Page[Turn]:
        """A page of a turn's edits and regenerations, with the turn itself."""
        session, _ = self._find(caller, session_id, number)
        with self._limiter.slot(caller.user):
            numbers = self._stores.branches.tree(session).versions_of(number)
        return self._stores.turns.page_of(session, numbers, request)

    def version_groups(self, caller: Caller, session_id: str) -> list[list[int]]:
        """The numbers of each turn's versions, for the turns that have several."""
        session = self._session(caller, session_id)
        with self._limiter.slot(caller.user):
            return self._stores.branches.version_groups(session)

    def select(self, caller: Caller, session_id: str, number: int) -> Turn:
        """Make this version of a turn current again, with the turns that followed it. Raises SessionBusy."""
        session, turn = self._find(caller, session_id, number)
        if turn.replaces and turn.finished_at and not took_effect(turn):
            raise InvalidRequest(f"Turn {number} failed or got no reply, so it never took the place of another.")
        if not turn.superseded_by:
            return turn
        if session.handler == "human":
            raise HandedOver.no_edits(session.id)
        with self._limiter.slot(caller.user):
            self._stores.turn_writes.make_idle(session)
            self._stores.branches.select(session, number)
        return self._stores.turns.get(session, number)

    def give_feedback(self, caller: Caller, session_id: str, number: int, feedback: Feedback) -> Turn:
        """Replace a turn's rating and comment."""
        session, _ = self._find(caller, session_id, number)
        self._stores.turns.set_feedback(session, number, feedback)
        return self._stores.turns.get(session, number)

    def preview(self, caller: Caller, session_id: str, request: TurnRequest) -> Prompt:
        """The prompt that `request` would get now. Nothing is stored, and no model is called."""
        caller.require(Scope.DEVELOPER, "Seeing a prompt")
        session = self._session(caller, session_id)
        admitted = self._admission.admit(caller, session, self._admission.screen(caller, session, request))
        turn = self._stores.turns.open(session)
        return self._prompts.preview(session, admitted, turn if turn and turn.status == "waiting" else None)

    def prompts(self, caller: Caller, session_id: str, number: int) -> list[Prompt]:
        """What the model was sent for a turn: its first request, then any continuations, corrections and steps."""
        caller.require(Scope.DEVELOPER, "Seeing a prompt")
        session, turn = self._find(caller, session_id, number)
        if (run := self._worker.find(turn)) and (sent := run.prompts).new:
            return [*self._stores.history.rebuild(session, turn, sent.stored), *sent.new]
        return self._stores.history.prompts(session, turn)

    def explain(self, caller: Caller, session_id: str, number: int, phrase: str) -> Explanation:
        """Where the earlier passages with `phrase` went when a turn's prompt was built."""
        prompts, (session, turn) = self.prompts(caller, session_id, number), self._find(caller, session_id, number)
        with self._limiter.slot(caller.user):
            return self._explainer.explain(session, turn, prompts, phrase)

    def _session(self, caller: Caller, session_id: str) -> Session:
        return self._stores.sessions.get_owned(caller.user, session_id)

    def _find(self, caller: Caller, session_id: str, number: int) -> tuple[Session, Turn]:
        session = self._session(caller, session_id)
        return session, self._stores.turns.get(session, number)
