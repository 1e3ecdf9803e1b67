"""Takes a turn that leaves no text behind. Only the ledger and the user's limits record that it took place."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from chatsvc.concurrency import spawn
from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import HandedOver, InvalidRequest, MessageTooLong, StorageUnavailable
from chatsvc.domain.events import Event, Position
from chatsvc.domain.parts import ToolCall, files_of, for_prompts, reply_of
from chatsvc.domain.requests import AfterTurn, TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import PastTurn, Turn, Usage
from chatsvc.profiles import Profile
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.inputs import History, HistoryTurn, PromptInputs
from chatsvc.reporting import report_turn
from chatsvc.sessions.attachments import FileSource
from chatsvc.sessions.matching import HistoryMatcher
from chatsvc.sessions.supplied_turns import SuppliedTurns, require_may_supply
from chatsvc.storage.stores import Stores
from chatsvc.storage.turns.writes import Committed, TurnWrite
from chatsvc.turns.admission import Admission, AdmittedTurn
from chatsvc.turns.prompting import PromptBuilder
from chatsvc.turns.recorder import Ending
from chatsvc.turns.run import RunContext, TurnRun
from chatsvc.turns.stream import TurnHandle
from chatsvc.turns.view import TurnView
from chatsvc.turns.worker import TurnWorker


@dataclass(frozen=True)
class UnstoredTurns:
    """The pipeline without its writes. It reads a session that the request names, and leaves that as it is."""

    admission: Admission
    supplied: SuppliedTurns
    matcher: HistoryMatcher
    worker: TurnWorker
    prompts: PromptBuilder
    stores: Stores
    context: RunContext

    def start(self, caller: Caller, request: TurnRequest, files: FileSource) -> TurnHandle:
        """Start on the reply. `files` also has those of the request's files that are only in memory."""
        self.stores.database.wait_for_spare_capacity()
        session = self.admission.find_session(caller, request.target)
        if session and session.handler == "human":
            raise HandedOver("A person has this session, so no model answers in it.", session_id=session.id)
        request = self.admission.screen(caller, session, request)
        admitted = self.admission.admit(caller, session, request, files)
        self._require_possible(caller, admitted.profile, request)
        last = self._last_turn(session, request) if session else 0
        sent = self._sent_turns(caller, admitted.profile, request, files, last)
        contents = [admitted.question.content, *(turn.content for turn in sent)]
        if any(file.in_excerpts for content in contents for file in files_of(content)):
            raise MessageTooLong("input: with store: false, a document must fit into the prompt whole.")
        draft = admitted.draft(f"unstored-{secrets.token_hex(8)}", caller.user, request, self.stores.clock())
        turn, prompts = replace(draft, number=1), replace(self.prompts, files=files)
        recorder = LedgerRecorder(self.stores, partial(prompts.build_unstored, caller.user, session, last, sent))
        run = TurnRun(_no_session(turn), turn, admitted, recorder, self.context)
        with self.worker.reserve_slot():
            self.stores.quotas.count_turn(caller.user)
            # If this empty entry is gone when the turn ends, its user was erased meanwhile.
            self.stores.ledger.add_outside_budgets(
                caller.user, admitted.profile.model.spending(turn.profile, "turn", Usage())
            )
            self.worker.add(run)
        handle = _UnstoredHandle(self.stores, self.worker, run.session, turn)
        spawn(partial(self.worker.execute, run))
        return handle

    def _require_possible(self, caller: Caller, profile: Profile, request: TurnRequest) -> None:
        profile.require_allowed(caller, "unstored")
        if profile.settings.tools:
            raise InvalidRequest(
                f"store: false cannot be used with the profile '{profile.name}', whose own tool calls are always "
                "recorded so that none runs twice."
            )
        if request.results:
            raise InvalidRequest("input: with store: false, send each function_call again before its output.")
        history = list(request.history)
        if request.steps:
            history.append(PastTurn(request.message, reply_of(request.steps), content=request.steps))
        if history and not profile.allows(caller, "history"):
            matches = self.matcher.find(caller.user, history, lambda it: it.profile == profile.name)
            recorded = max((len(match.turns) for match in matches if match.is_exact), default=0)
            require_may_supply(caller, profile, history[recorded:])

    def _last_turn(self, session: Session, request: TurnRequest) -> int:
        if not isinstance(request.target, AfterTurn):
            return session.turn_count
        if self.stores.turns.get(session, request.target.number).superseded_by:
            raise InvalidRequest("previous_response_id: with store: false, it cannot be one that was replaced.")
        return request.target.number

    def _sent_turns(
        self, caller: Caller, profile: Profile, request: TurnRequest, files: FileSource, last: int
    ) -> list[HistoryTurn]:
        counted = replace(self.supplied, files=files).count(caller.user, profile, request.history)
        return [
            HistoryTurn(number, it.turn.message, it.turn.reply, False, it.tokens or 0, for_prompts(it.turn.content))
            for number, it in enumerate(counted, last + 1)
        ]


@dataclass
class LedgerRecorder:
    """The `Recorder` of a turn that is not stored. It records nothing but its tokens."""

    stores: Stores
    build_prompt: Callable[[AdmittedTurn, PromptInputs], tuple[History, Prompt]]
    is_leased: bool = False

    def first_prompt(
        self, session: Session, turn: Turn, admitted: AdmittedTurn, question: PromptInputs
    ) -> tuple[History, Prompt]:
        """See `Recorder`, as for the other methods."""
        return self.build_prompt(admitted, question)

    def up_to_date(self, user: str, inputs: PromptInputs) -> PromptInputs:
        """Its prompts may quote the user's memories and sessions, as any other's may."""
        return self.stores.quotes.up_to_date(user, inputs)

    def holds_lease(self, session: Session, turn: Turn) -> bool:
        """Nobody else can take it away."""
        return True

    def owner(self, session: Session) -> str:
        """It has no session that could change hands."""
        return session.user

    def open_requests(self, session: Session, turn: Turn) -> list[ToolCall]:
        """None of its tools needs approval."""
        return []

    def checkpoint(self, session: Session, before: Turn, write: TurnWrite) -> Committed:
        """Only the caller runs its tools, so there is nothing to commit first."""
        with suppress(StorageUnavailable):
            self.stores.charge(write.turn.user, None, write.spent)
        return Committed()

    def finish(self, session: Session, before: Turn, ending: Ending) -> tuple[Turn, bool]:
        """Charge the tokens."""
        self.checkpoint(session, before, ending.write)
        report_turn(final := replace(ending.write.turn, finished_at=self.stores.clock()))
        return final, False


class _UnstoredHandle(TurnHandle):
    def part_events(self, after: Position | None = None, *, view: TurnView | None) -> Iterator[Event]:
        """Nobody can fetch the reply later, so it stops when its stream does."""
        try:
            yield from super().part_events(after, view=view)
        finally:
            assert self._run
            self._run.stop()


def _no_session(turn: Turn) -> Session:
    """Stands where a running turn has its session. No store is ever given it."""
    return Session(
        key=0,
        id=turn.session_id,
        user=turn.user,
        profile=turn.profile,
        title=None,
        metadata={},
        status="active",
        turn_count=1,
        running_turn=1,
        queued_turns=0,
        has_documents=False,
        created_at=turn.created_at,
        last_active_at=turn.created_at,
        deleted_at=None,
        cache_token="",
        window_start=1,
        format_digest=None,
        is_hidden=True,
    )
