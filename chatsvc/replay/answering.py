"""Has the candidate answer one turn. The model's calls get their results from the record, so no tool is ever run."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from chatsvc.domain.parts import Content, ToolCall, ToolResult, calls_of, next_step, open_calls, with_call
from chatsvc.domain.sessions import Session
from chatsvc.domain.spending import Spending
from chatsvc.domain.turns import Turn
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.inputs import History, PromptInputs
from chatsvc.prompts.manifest import PromptLog
from chatsvc.replay.past import Rerun
from chatsvc.storage.quotes import QuoteStore
from chatsvc.storage.turns.writes import Committed, TurnWrite
from chatsvc.turns.admission import AdmittedTurn
from chatsvc.turns.recorder import Ending
from chatsvc.turns.run import RunContext, TurnRun


@dataclass(frozen=True)
class Answered:
    """The candidate's turn. If it `ended_early`, that was at a call which the original did not make."""

    turn: Turn
    ended_early: bool
    prompts: PromptLog
    spent: Sequence[Spending]
    duration_ms: int


@dataclass
class _Recorder:
    """The `Recorder` of a replay. It only keeps count."""

    rerun: Rerun
    quotes: QuoteStore
    spent: list[Spending] = field(default_factory=list)
    is_leased: bool = False

    def first_prompt(
        self, session: Session, turn: Turn, admitted: AdmittedTurn, question: PromptInputs
    ) -> tuple[History, Prompt]:
        if question is admitted.question:
            return self.rerun.history, self.rerun.first_prompt
        return self.rerun.history, self.rerun.prompt_with(question.content, must_answer=question.must_answer)

    def up_to_date(self, user: str, inputs: PromptInputs) -> PromptInputs:
        return self.quotes.up_to_date(user, inputs)

    def holds_lease(self, session: Session, turn: Turn) -> bool:
        return True

    def owner(self, session: Session) -> str:
        return session.user

    def open_requests(self, session: Session, turn: Turn) -> list[ToolCall]:
        return []

    def checkpoint(self, session: Session, before: Turn, write: TurnWrite) -> Committed:
        self.spent += write.spent
        return Committed()

    def finish(self, session: Session, before: Turn, ending: Ending) -> tuple[Turn, bool]:
        self.spent += ending.write.spent
        return ending.write.turn, False


def answer(rerun: Rerun, quotes: QuoteStore, context: RunContext) -> Answered:
    """It runs as a real turn whose tools are all the client's, and plays that client."""
    original, admitted, recorder = rerun.original, rerun.admitted, _Recorder(rerun, quotes)
    session, began = replace(rerun.session, handler="bot"), time.monotonic()
    turn = Turn(session.id, original.number, session.user, original.profile, original.message, original.created_at)
    turn = replace(turn, opening=admitted.question.opening, content=admitted.question.content, revision=1)
    unused, prompts = calls_of(original.content), tuple[Prompt, ...]()
    while True:
        run = TurnRun(session, replace(turn, status="running"), admitted, recorder, context)
        turn, prompts = run.execute()[0], prompts + run.prompts.new
        calls = open_calls(turn.content) if turn.status == "waiting" else []
        recorded = [_take_equal(unused, call) for call in calls]
        pairs = [(call, its) for call, its in zip(calls, recorded, strict=True) if its]
        is_known = len(pairs) == len(calls)
        if not (calls and is_known and _goes_on(original, [its for _, its in pairs], unused)):
            return Answered(
                turn, not is_known, PromptLog((), prompts), recorder.spent, round(1000 * (time.monotonic() - began))
            )
        for call, its in pairs:
            turn = turn.with_content(_with_recorded_result(turn.content, call, its, original.content))
        if len(original.steps) > admitted.profile.settings.max_steps and any(its.by_caller for _, its in pairs):
            # On OpenAI's protocols, each request that brought results had its own `max_steps`.
            admitted = replace(admitted, options=replace(admitted.options, first_step=next_step(turn.content)))


def _take_equal(unused: list[ToolCall], call: ToolCall) -> ToolCall | None:
    found = next((it for it in unused if (it.name, it.arguments) == (call.name, call.arguments)), None)
    if found:
        unused.remove(found)
    return found


def _goes_on(original: Turn, calls: Sequence[ToolCall], unused: Sequence[ToolCall]) -> bool:
    """The original may have ended with these calls too: it was handed over, or was left waiting for an approval."""
    has_results = all(any(it.type == "tool_result" and it.id == call.id for it in original.content) for call in calls)
    last_step = max(call.step for call in calls)
    was_asked_again = len(original.steps) > last_step or any(it.step > last_step for it in original.content)
    return has_results and bool(unused or was_asked_again or original.error)


def _with_recorded_result(content: Content, call: ToolCall, recorded: ToolCall, record: Content) -> Content:
    [result] = (it for it in record if isinstance(it, ToolResult) and it.id == recorded.id)
    sources = (it for it in record if it.type == "source" and it.call_id == recorded.id)
    return (
        *with_call(content, replace(call, state=recorded.state, by_caller=recorded.by_caller)),
        replace(result, id=call.id, step=call.step),
        *(replace(it, call_id=call.id, step=call.step) for it in sources),
    )
