"""Gathers the inputs of a turn's first prompt from memory, and assembles it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from zoneinfo import ZoneInfo

from chatsvc import tracing
from chatsvc.domain.approvals import STAFF
from chatsvc.domain.errors import MessageTooLong
from chatsvc.domain.parts import files_of, is_by_service
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.memory.digest import Digests
from chatsvc.memory.documents import DocumentRetriever
from chatsvc.memory.notes import with_memories
from chatsvc.memory.query import Query, read_query
from chatsvc.memory.recall import Recall
from chatsvc.memory.window import WindowLoader
from chatsvc.profiles import Profile
from chatsvc.prompts.assembly import Assembler, Prompt, PromptPlan
from chatsvc.prompts.inputs import Digest, History, HistoryTurn, Passage, PromptInputs
from chatsvc.prompts.manifest import PromptManifest
from chatsvc.sessions.attachments import FileSource
from chatsvc.storage.memories import MemoryStore
from chatsvc.turns.admission import AdmittedTurn

# Passages of documents may take this share of the free budget, and at most this many times `Sizes.excerpts`.
EXCERPTS_OF_NEW_DOCUMENTS = (0.5, 4)
EXCERPTS_OF_EARLIER_DOCUMENTS = (0.25, 1)
# No cache can reuse recalled text, so a message that is no direct question gets at most this share of the budget.
RECALL_IN_PASSING = 0.22
# A question whose best match is in this many last turns is not worth the price of a larger recall.
CURRENT_TOPIC_TURNS = 2
# The system text keeps its date for no longer than this, so that it cannot mislead for long.
MAX_DAYS_KEPT = 7


@dataclass(frozen=True)
class PromptBuilder:
    """Builds the prompt for a session's next turn. It writes nothing, so previews use it too."""

    windows: WindowLoader
    digests: Digests
    recall: Recall
    memories: MemoryStore
    documents: DocumentRetriever
    files: FileSource
    timezone: ZoneInfo

    def build(
        self, session: Session, admitted: AdmittedTurn, question: PromptInputs, last: int, replaces: int | None = None
    ) -> tuple[History, Prompt]:
        """Return the session's history up to turn number `last`, and the prompt that was built from it."""
        history = self.windows.load(session, admitted.profile, last, replaces)
        end, sent = replaces or last + 1, admitted.options.sent_turns
        if history.start > 1 and len(history.turns) < sent:
            # The window was trimmed under another budget or policy, and what the client sent may fit nonetheless.
            longer = self.windows.load_last(session, admitted.profile, sent, end)
            if len(admitted.assembler.plan(self._with_files(question), longer).inputs.window) >= sent:
                history = longer
        shown = history if replaces else history.without_attempts_at(question)
        return history, self._assemble(session, admitted, question, shown, end)

    def build_unstored(
        self,
        user: str,
        session: Session | None,
        last: int,
        sent: Sequence[HistoryTurn],
        admitted: AdmittedTurn,
        question: PromptInputs,
    ) -> tuple[History, Prompt]:
        """As `build`, from the turns that were `sent`, after those of any session up to turn number `last`."""
        if not session:
            plan = admitted.assembler.plan(
                self._with_files(self._with_memories(user, admitted, question)), History(1, sent)
            )
            return History(1, sent), admitted.assembler.assemble(replace(plan, inputs=self._with_files(plan.inputs)))
        history = self.windows.load(session, admitted.profile, last, last + 1 if last < session.turn_count else None)
        history = replace(history, turns=[*history.turns, *sent])
        return history, self._assemble(session, admitted, question, history, last + 1)

    def build_from(
        self, session: Session, admitted: AdmittedTurn, question: PromptInputs, history: History, end: int
    ) -> Prompt:
        """The prompt for a message that follows this history, in place of turn number `end`."""
        return self._assemble(session, admitted, question, history.without_attempts_at(question), end)

    def preview(self, session: Session, admitted: AdmittedTurn, waiting: Turn | None) -> Prompt:
        """The prompt that a new message would get. That would end a `waiting` turn, which is therefore in it."""
        history = self.windows.load(session, admitted.profile, session.turn_count)
        if waiting:
            history = replace(
                history, turns=[*history.turns, admitted.profile.prepare(HistoryTurn.of(waiting.set_aside(STAFF)))]
            )
        return self.build_from(session, admitted, admitted.question, history, session.turn_count + 1)

    def _assemble(
        self, session: Session, admitted: AdmittedTurn, question: PromptInputs, history: History, end: int
    ) -> Prompt:
        question = self._with_files(
            self._with_memories(session.user, admitted, question, (session.id, end), session.as_of)
        )
        history = self._with_previous_digest(session, admitted, history)
        history, plan = self._plan(session, admitted, question, history, end)
        if kept := _with_start_kept(question, admitted.assembler, plan, history):
            with suppress(MessageTooLong):
                as_before = replace(admitted, assembler=admitted.assembler.as_of(kept.system_day))
                (history, plan), admitted = self._plan(session, as_before, kept, history, end), as_before
        profile, assembler = admitted.profile, admitted.assembler
        if session.has_documents or any(file.in_excerpts for file in files_of(question.content)):
            plan = self._with_excerpts(session, admitted, plan, history, end)
        can_recall = assembler.policy.recall_tokens and _has_more_to_quote(profile, history, plan)
        if not (can_recall and (query := _query(question, history))):
            return assembler.assemble(replace(plan, inputs=self._with_files(plan.inputs)))
        attributes = {"gen_ai.operation.name": "retrieval", "gen_ai.data_source.id": "recall"}
        with tracing.span("retrieval recall", attributes) as span:
            plan, passages, room = self._recall(session, admitted, plan, query, history, end)
            span.set_attribute("chatsvc.recall.passages", len(passages))
        return assembler.assemble(replace(plan, inputs=self._with_files(plan.inputs)), passages, room)

    def _with_previous_digest(self, session: Session, admitted: AdmittedTurn, history: History) -> History:
        """Where the profile has a digest, even a history that lacks one gets an empty one, to keep its room free."""
        if not admitted.assembler.policy.digest_tokens:
            return replace(history, digest=None) if history.digest else history
        digest = history.digest or Digest()
        return replace(history, digest=self.digests.with_other_sessions(session, admitted.assembler.digests, digest))

    def _plan(
        self,
        session: Session,
        admitted: AdmittedTurn,
        question: PromptInputs,
        history: History,
        end: int,
        for_recall: int = 0,
    ) -> tuple[History, PromptPlan]:
        """Choose the window, and a new digest if its start has moved. The history that is returned has that digest.

        Only a window that was filled with no digest beside it has to be trimmed for one, and so takes a second round.
        """
        profile, assembler = admitted.profile, admitted.assembler
        plan = assembler.plan(question, history, for_recall)
        for _ in range(2):
            held, start = plan.inputs.digest, _start(plan, end)
            if not (held and (held.passages or _has_more_to_quote(profile, history, plan))):
                break
            if held.before == start and held.room >= plan.digest_room:
                break
            writer = replace(assembler.digests, room=plan.digest_room)
            digest = self.digests.choose(session, profile, writer, start, plan.inputs.window)
            history = replace(history, digest=digest)
            plan = assembler.plan(question, history, for_recall)
        return history, plan

    def _recall(
        self, session: Session, admitted: AdmittedTurn, plan: PromptPlan, query: Query, history: History, end: int
    ) -> tuple[PromptPlan, list[Passage], int]:
        """The passages to quote, the plan that they go with, and the room that it leaves for them."""
        assembler, sizes = admitted.assembler, admitted.profile.sizes
        matches, room = self.recall.search(session, admitted.profile, query, end), assembler.recall_room(plan)
        if not query.is_direct_question:
            room = min(room, sizes.recall, int(RECALL_IN_PASSING * assembler.budget))
        elif room < sizes.recall and (wanted := matches.tokens_wanted(_start(plan, end))) > room:
            # The answer is not in the window, so the window is trimmed now and not a few turns later.
            _, plan = self._plan(session, admitted, plan.inputs.without_history, history, end, wanted)
            room = assembler.recall_room(plan)
        # A follow-up always matches the last turn, whose words it has borrowed.
        recent = () if query.is_follow_up else plan.inputs.window[-CURRENT_TOPIC_TURNS:]
        is_on_current_topic = recent and not matches.ranking.is_best_before(recent[0].number)
        room = min(room, sizes.recall if is_on_current_topic else sizes.recall_for_question)
        passages = matches.read(_start(plan, end), room, plan.inputs.digest) if room > 0 else []
        return plan, [it for it in passages if not (it.session_id and _is_in_window(it, plan))], room

    def _with_memories(
        self,
        user: str,
        admitted: AdmittedTurn,
        question: PromptInputs,
        end: tuple[str, int] = ("", 0),
        as_of: datetime | None = None,
    ) -> PromptInputs:
        """`end` is a session and a turn. What was saved from there on is left out, as an edit is replacing it."""
        if not admitted.profile.settings.uses_saved_memories:
            return question
        saved = [it for it in self.memories.of_user(user, end) if not as_of or it.updated_at <= as_of]
        return with_memories(question, saved, admitted.assembler, admitted.profile.sizes.memories, self.timezone)

    def _with_files(self, inputs: PromptInputs) -> PromptInputs:
        scans = (it for file in inputs.scanned_files for it in file.image_ids)
        missing = {*(file.file_id for file in inputs.whole_files), *scans} - inputs.files.keys()
        return replace(inputs, files={**inputs.files, **self.files.for_model(missing)}) if missing else inputs

    def _with_excerpts(
        self, session: Session, admitted: AdmittedTurn, plan: PromptPlan, history: History, end: int
    ) -> PromptPlan:
        """Excerpts count as part of the message, so old turns make room for them."""
        is_new = any(file.in_excerpts for file in files_of(plan.inputs.content))
        assembler, (share, times) = (
            admitted.assembler,
            EXCERPTS_OF_NEW_DOCUMENTS if is_new else EXCERPTS_OF_EARLIER_DOCUMENTS,
        )
        room = min(times * admitted.profile.sizes.excerpts, int(share * (assembler.budget - plan.required_tokens)))
        while excerpts := assembler.choose_excerpts(self.documents.search(session, plan.inputs, end), room):
            before = plan.inputs
            _, plan = self._plan(session, admitted, replace(before.without_history, excerpts=excerpts), history, end)
            # A document whose turn has just had to make room is now searched too.
            if len(plan.inputs.whole_files) >= len(before.whole_files):
                break
        return plan


def history_after(turn: Turn, before: History, first: Prompt, admitted: AdmittedTurn) -> tuple[History, int]:
    """Add an ended turn to the window that its first prompt had. Also returns the turn's size in later prompts."""
    window = list(first.inputs.window)
    start = before.start if len(window) == len(before.turns) else window[0].number if window else turn.number
    # A turn that failed and was retried may have left the window in between.
    start = min(max(start, before.start), turn.number)
    kept, previous = before.with_last(window), PromptManifest.from_prompt(first).start
    window = [*window, admitted.profile.prepare(HistoryTurn.of(turn))]
    if digest := first.inputs.digest:
        recorded_in = (digest.recorded_in or turn.number) if digest.id else None
        digest = replace(digest, before=digest.before if first.inputs.window else turn.number, recorded_in=recorded_in)
    history = admitted.assembler.trim_ahead(replace(kept, start=start, turns=window, previous=previous, digest=digest))
    return history, window[-1].tokens


def _with_start_kept(
    question: PromptInputs, assembler: Assembler, plan: PromptPlan, history: History
) -> PromptInputs | None:
    """The question under the previous prompt's system message, if that would change for nothing but a new date or a
    new memory. Once the start of the prompt changes for another reason, it is brought up to date."""
    previous, inputs = history.previous, plan.inputs
    if not (previous and previous.day and 0 <= (assembler.format.day - previous.day).days <= MAX_DAYS_KEPT):
        return None
    saved = [memory.id for memory in question.early_memories]
    late = tuple(it for it in saved if it not in previous.memories)
    is_same_start = (
        previous.first_turn in (None, inputs.window[0].number if inputs.window else None)
        and previous.summary == (inputs.summary.through if inputs.summary else None)
        and len(saved) - len(late) == len(previous.memories)
    )
    if is_same_start and (late or previous.day != assembler.format.day):
        return replace(question, system_day=previous.day, late_memories=(*question.late_memories, *late))
    return None


def _query(question: PromptInputs, history: History) -> Query | None:
    """A turn that the service began has no message, and goes on from the last one."""
    if is_by_service(question.content):
        asked = [turn for turn in history.turns if turn.message]
        return read_query(asked[-1].message, asked[:-1]) if asked else None
    return read_query(question.message, history.turns)


def _has_more_to_quote(profile: Profile, history: History, plan: PromptPlan) -> bool:
    has_older_turns = history.start > 1 or len(plan.inputs.window) < len(history.turns)
    return has_older_turns or profile.settings.recall_scope == "user"


def _start(plan: PromptPlan, end: int) -> int:
    return plan.inputs.window[0].number if plan.inputs.window else end


def _is_in_window(passage: Passage, plan: PromptPlan) -> bool:
    """A fork has copies of its source's turns."""
    return any(passage.text in getattr(turn, passage.side) for turn in plan.inputs.window)
