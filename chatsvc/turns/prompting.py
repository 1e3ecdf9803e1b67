"""The third step of a turn: gathering its prompt's inputs from memory, and assembling them."""

from collections.abc import Sequence
from dataclasses import dataclass

from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.memory.recall import KeywordRetriever
from chatsvc.memory.window import WindowLoader
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.inputs import History, HistoryTurn, Passage
from chatsvc.turns.admission import AdmittedTurn


@dataclass(frozen=True)
class PromptBuilder:
    """Builds the prompt for a session's next turn. It writes nothing, so previews use it too."""

    windows: WindowLoader
    retriever: KeywordRetriever

    def build(self, session: Session, admitted: AdmittedTurn, replaces: int | None = None) -> tuple[History, Prompt]:
        """Return the session's history, and the prompt that was built from it."""
        profile, assembler = admitted.profile, admitted.assembler
        history = self.windows.load(session, profile, replaces)
        plan = assembler.plan(admitted.question, history)
        window, passages = plan.inputs.window, list[Passage]()
        has_older_turns = history.start > 1 or len(window) < len(history.turns)
        if assembler.policy.recall_tokens and has_older_turns:
            end = replaces or session.turn_count + 1
            before = window[0].number if window else end
            passages = self.retriever.search(session, profile, admitted.question.message, before, end)
        return history, assembler.assemble(plan, passages)


@dataclass(frozen=True)
class NextHistory:
    """The history that a usable turn leaves for the next one."""

    history: History
    turn_tokens: int  # the size of that turn in later prompts
    was_trimmed: bool


def history_after(turn: Turn, before: History, prompts: Sequence[Prompt], admitted: AdmittedTurn) -> NextHistory | None:
    """Add an ended turn to the window that its prompt had. Returns None if the turn leaves the history unchanged."""
    if not turn.usable:
        return None
    window = list(prompts[0].inputs.window)
    start = before.start if len(window) == len(before.turns) else window[0].number if window else turn.number
    tokens = admitted.profile.count_tokens(turn.message, turn.reply, turn.opening)
    window.append(HistoryTurn(turn.number, turn.message, turn.reply, turn.opening, tokens))
    history = admitted.assembler.trim_ahead(History(start, window, before.summary))
    return NextHistory(history, tokens, was_trimmed=history.start != before.start)
