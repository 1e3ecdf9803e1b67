"""Fits the system text, digest, summary, window, recalled passages and new message into a token budget.

Recall searches the turns before the window, so assembly has two steps: `plan` chooses the summary and the window, and
`assemble` adds the passages that the caller has found in between.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from itertools import islice

from chatsvc.domain.errors import MessageTooLong
from chatsvc.domain.messages import Message
from chatsvc.domain.parts import SourcePart, ToolResult, calls_of, files_of, sources_of
from chatsvc.prompts.counting import TokenCounter
from chatsvc.prompts.digest import DigestWriter
from chatsvc.prompts.format import PromptFormat
from chatsvc.prompts.inputs import (
    Excerpt,
    History,
    HistoryTurn,
    Passage,
    PromptInputs,
    SavedMemory,
    image_bytes,
)
from chatsvc.prompts.steps import MIN_RESULT_BYTES, reasoning_tokens, shortened
from chatsvc.prompts.summary import truncate_to_tokens
from chatsvc.prompts.window import WindowChooser, WindowPolicy, window_tokens

# Once this many passages have not fitted, it is not worth the time to count the rest.
MAX_SKIPPED_PASSAGES = 10
MIN_SOURCE_TOKENS = 32
MAX_CHARS_PER_TOKEN = 10  # so that a huge text is not counted whole
# A long message or large results shorten the digest to this share of what they leave.
MAX_DIGEST_SHARE = 2 / 3
# A digest is chosen anew when its room changes, so a token more or less in the system text must not change that.
DIGEST_ROOM_STEP = 256
DATE_NOTE = "(Today's date is now {day}.)"


@dataclass(frozen=True)
class Breakdown:
    """A prompt's tokens, by what they were spent on. Each part includes the template's markers around it.

    `system` includes the definitions of tools and the saved memories. `message` includes its files, and the steps that
    its turn has taken.
    """

    system: int
    summary: int
    window: int
    recall: int
    message: int
    digest: int = 0


@dataclass(frozen=True)
class Prompt:
    """What is sent to a model: `text` if the model has a template, and `messages` otherwise."""

    format: PromptFormat
    inputs: PromptInputs
    messages: Sequence[Message]
    text: str | None
    tokens: int
    budget: int
    breakdown: Breakdown
    history_tokens: int = 0  # its profile's `Sizes.history`

    @property
    def stable_messages(self) -> int:
        """How many of the messages the next turn's prompt will begin with. What is quoted for this turn is not kept."""
        inputs = self.inputs
        newest_first = reversed(range(len(self.messages)))
        asked = list(islice((index for index in newest_first if self.messages[index].role == "user"), 2))
        own = asked[-1] if inputs.follow_up and inputs.follow_up.request else asked[0]
        is_quoting = inputs.passages or inputs.excerpts or inputs.late_memories or self.format.note
        return own if is_quoting or any(not it.step for it in sources_of(inputs.content)) else own + 1


@dataclass(frozen=True)
class PromptPlan:
    """A prompt whose summary and window are chosen, and which has no recalled passages yet."""

    inputs: PromptInputs
    required_tokens: int  # the system text and the new message
    summary_tokens: int
    digest_room: int

    @property
    def digest_tokens(self) -> int:
        """What its digest takes."""
        return self.inputs.digest.tokens if self.inputs.digest else 0


@dataclass(frozen=True)
class Assembler:
    """Builds prompts in one format and within one budget.

    When space is short, recall is dropped first, then old turns' images and long results, then old turns and the least
    important of the digest, then the summary. After that, the turn's own steps lose their oldest reasoning and the ends
    of their results, and last, the documents' excerpts and the saved memories are dropped.
    """

    format: PromptFormat
    counter: TokenCounter
    budget: int
    policy: WindowPolicy = field(default_factory=WindowPolicy)
    history_tokens: int = 0  # see `Sizes.history`
    system_on: Callable[[date], str] | None = None  # gives the system text for another day
    advice: str = ""  # for the operator, if a message does not fit

    def as_of(self, day: date | None) -> "Assembler":
        """The assembler whose system text is that of an earlier day. Today's date then follows the new message."""
        today = self.format
        if not (day and self.system_on) or day == today.day:
            return self
        system = self.system_on(day)
        notes = [DATE_NOTE.format(day=today.day) if system != today.system else "", today.note]
        return replace(self, format=replace(today, system=system, day=day, note="\n\n".join(filter(None, notes))))

    @cached_property
    def digests(self) -> DigestWriter:
        """Writes this assembler's digests. One takes at most half of what the system text and the tools leave."""
        half = max(0, self.format.budget - self.counter.count(self.format.system) - self._tool_tokens) // 2
        return DigestWriter(self.format, self.counter, min(self.policy.digest_tokens, half - half % DIGEST_ROOM_STEP))

    def require_fit(self, question: PromptInputs) -> int:
        """Count the prompt that holds only the system text and `question`. Raises MessageTooLong past the budget."""
        tokens = self._count(question)
        if tokens > self.budget:
            raise MessageTooLong(f"{self._describe_overflow(question, tokens)} {self.advice}".strip())
        if image_bytes(question.content) > self.policy.image_bytes:
            raise MessageTooLong(f"{_too_many_images(question)} The limit is the model's image_bytes.")
        return tokens

    def plan(self, question: PromptInputs, history: History, for_recall: int = 0) -> PromptPlan:
        """Choose the summary and the window that fit beside `question`, leaving `for_recall` tokens if possible."""
        if question.content or question.excerpts or question.memories:
            question = self._shortened(question)
        return self._plan(question, self.require_fit(question), history, for_recall)

    def reassemble(self, inputs: PromptInputs) -> Prompt:
        """Build a prompt from as much of an earlier one's inputs as fits, after its question or budget has changed."""
        question = replace(inputs.without_history, max_result_bytes=None, reasoning_from=0)
        own, digest = self.as_of(inputs.system_day), inputs.digest
        digest = digest if not digest or digest.is_written else self.digests.write(digest)
        return own.assemble(
            own.plan(question, History(1, inputs.window, inputs.summary, digest=digest)), inputs.passages
        )

    def abridge(self, turn: HistoryTurn) -> HistoryTurn:
        """An earlier turn with its images only named, and its tools' results shortened."""
        if turn.is_abridged or not turn.content:
            return turn
        abridged = turn._replace(is_abridged=True)
        return abridged._replace(tokens=self.counter.count_turn(self.format.turn_messages(abridged)))

    def choose_excerpts(self, candidates: Iterable[Excerpt], room: int) -> list[Excerpt]:
        """The first of `candidates` that fit into `room` tokens."""
        chosen: list[Excerpt] = []
        for excerpt in candidates:
            has_block = any(other.file_id == excerpt.file_id for other in chosen)
            lines = f"{self.format.excerpt_lines(excerpt)}\n[…]\n"
            room -= self.counter.count(lines if has_block else self.format.excerpt_text([excerpt]))
            if room < 0:
                break
            chosen.append(excerpt)
        return chosen

    def choose_sources(self, sources: Sequence[SourcePart], room: int) -> list[SourcePart]:
        """The first of `sources` that fit into `room` tokens. The last of them may be cut short."""
        if sum(len(self.format.source_text(it).encode()) for it in sources) + MIN_SOURCE_TOKENS <= room:
            return list(sources)  # no token is shorter than a byte
        chosen: list[SourcePart] = []
        for source in sources:
            if (
                room := room - self.counter.count(self.format.source_text(replace(source, text="")))
            ) < MIN_SOURCE_TOKENS:
                break
            text = truncate_to_tokens(source.text[: MAX_CHARS_PER_TOKEN * room], room, self._count_escaped)
            chosen.append(replace(source, text=shortened(source.text, len(text))))
            room -= self._count_escaped(chosen[-1].text)
        return chosen

    def choose_memories(self, memories: Sequence[SavedMemory], room: int) -> list[SavedMemory]:
        """The last of `memories` that fit into `room` tokens."""
        chosen: list[SavedMemory] = []
        for memory in reversed(memories):
            if (cost := self.counter.count(f"{self.format.memory_line(memory)}\n")) <= room:
                chosen.append(memory)
                room -= cost
        return chosen[::-1]

    def recall_room(self, plan: PromptPlan) -> int:
        """The tokens that a plan leaves free."""
        used = plan.required_tokens + plan.summary_tokens + plan.digest_tokens
        return self.budget - used - self._window_tokens(plan.inputs.window)

    def assemble(self, plan: PromptPlan, passages: Iterable[Passage] = (), max_recall: int | None = None) -> Prompt:
        """Add as many of `passages` as fit, in the order given, and render the prompt."""
        inputs, spare = plan.inputs, self.recall_room(plan)
        if passages and self.policy.recall_tokens:
            chosen, cost = self._choose_passages(passages, min(spare, max_recall or spare))
            inputs, spare = replace(inputs, passages=chosen), spare - cost
        messages, text = self.format.render(inputs)
        tokens = self.budget - spare
        # Under a template, the counts of the parts do not add up exactly, so the rendered prompt is counted again.
        is_templated = text is not None or self.counter.template
        while is_templated and (tokens := self._count_rendered(messages, text)) > self.budget:
            if inputs.passages:
                inputs = replace(inputs, passages=inputs.passages[:-1])
            elif inputs.window:
                inputs = replace(inputs, window=inputs.window[1:])
            else:
                inputs = replace(inputs, digest=None)
            messages, text = self.format.render(inputs)
        breakdown = self._breakdown(plan, inputs, tokens)
        return Prompt(self.format, inputs, messages, text, tokens, self.budget, breakdown, self.history_tokens)

    def trim_ahead(self, history: History) -> History:
        """Trim the window now if the next turn would have to, so that summarising starts early."""
        empty, at_once = PromptInputs(""), replace(self, policy=replace(self.policy, waits_for_summary=False))
        kept = len(at_once._plan(empty, self._count(empty), history).inputs.window)
        if kept >= len(history.turns) - history.trimmed:
            return history
        window = history.turns[len(history.turns) - kept :]
        trimmed = history if self.policy.waits_for_summary else history.with_last(window)
        return replace(trimmed, start=window[0].number if window else history.turns[-1].number + 1)

    def _describe_overflow(self, question: PromptInputs, tokens: int) -> str:
        included = "the system text and the tools" if self.format.tools else "the system text"
        sizes = f"{tokens} tokens; the budget is {self.budget}."
        if not question.content:
            return f"With {included}, the message takes {sizes}"
        if calls_of(question.content):
            return f"With {included}, the message and this turn's tool calls take {sizes}"
        advice = f"{_too_many_images(question)} " if image_bytes(question.content) else ""
        return f"{advice}With {included}, the message and its images, documents and context take {sizes}"

    def _count(self, inputs: PromptInputs) -> int:
        return self._count_rendered(*self.format.render(inputs))

    def _count_rendered(self, messages: Sequence[Message], text: str | None) -> int:
        return self._tool_tokens + self.counter.count_prompt(messages, text, self.format.day)

    def _count_escaped(self, text: str) -> int:
        return self.counter.count(self.format.escape(text))

    def _window_tokens(self, turns: Sequence[HistoryTurn]) -> int:
        return window_tokens(turns, self.counter.turn_overhead)

    @cached_property
    def _tool_tokens(self) -> int:
        return self.counter.count_tools(self.format.tools)

    def _shortened(self, question: PromptInputs) -> PromptInputs:
        """`question` with as much of its steps, excerpts and memories as fits when there is no history."""
        results = (
            len(part.text.encode())
            for part in question.content
            if isinstance(part, ToolResult | SourcePart) and part.role == "tool"
        )
        size = max(results, default=0)
        while (tokens := self._count(question)) > self.budget:
            reasoning = reasoning_tokens(question.content, question.reasoning_from)
            if reasoning > self.budget // 2 or (reasoning and size <= MIN_RESULT_BYTES):
                question = replace(question, reasoning_from=question.reasoning_from + 1)
            elif size > MIN_RESULT_BYTES:
                size = max(MIN_RESULT_BYTES, int(size * min(0.9, self.budget / tokens)))
                question = replace(question, max_result_bytes=size)
            elif question.excerpts:
                question = replace(question, excerpts=question.excerpts[: len(question.excerpts) // 2])
            elif question.memories:
                question = replace(question, memories=question.memories[(len(question.memories) + 1) // 2 :])
            else:
                break
        return question

    def _plan(self, question: PromptInputs, required: int, history: History, for_recall: int = 0) -> PromptPlan:
        inputs, used = question, required
        if history.summary:
            with_summary = replace(question, summary=history.summary)
            if (tokens := self._count(with_summary)) <= self.budget:
                inputs, used = with_summary, tokens
        image_room = self.policy.image_bytes - image_bytes(question.content)
        room = self.budget - used
        digest, digest_room = history.digest, self._digest_room(history.turns, room) if history.digest else 0
        if digest and digest.tokens > digest_room:
            digest = replace(self.digests, room=digest_room).shortened(digest)
        held = digest.tokens if digest else 0
        window = WindowChooser(
            self.policy, room, image_room, self.counter.turn_overhead, self.abridge, for_recall, held, digest_room
        ).choose(history)
        if window and window[0].number == 1:  # the window has grown back, and holds all that the summary covers
            inputs, used = question, required
        return PromptPlan(replace(inputs, window=window, digest=digest), required, used - required, digest_room)

    def _digest_room(self, turns: Sequence[HistoryTurn], room: int) -> int:
        """The digest makes way for the turns that the client has sent, or else for the last turn, if those then fit.

        It does so by halves, since each change of it loses the cache.
        """
        newest = (turns[-count:] for count in (self.policy.sent_turns, 1) if 0 < count <= len(turns))
        needed = next((tokens for it in newest if (tokens := self._window_tokens(it)) <= room), 0)
        size = self.digests.room
        while size > min(room - needed, MAX_DIGEST_SHARE * room):
            size = size // 2 if size >= 2 * DIGEST_ROOM_STEP else 0
        return size

    def _choose_passages(self, candidates: Iterable[Passage], room: int) -> tuple[list[Passage], int]:
        """Those that fit, and what they take."""
        chosen: list[Passage] = []
        headings: set[tuple[str, date | None]] = set()
        used = skipped = 0
        for passage in candidates:
            fence = self.format.other_sessions_fence if passage.session_id else self.format.recall_fence
            line = f"{self.format.passage_line(passage)}\n"
            if (fence, passage.day) not in headings:
                line = f"{'' if (fence, None) in headings else fence}[{passage.day}]\n{line}"
            if used + (cost := self.counter.count(line)) <= room:
                chosen.append(passage)
                headings |= {(fence, None), (fence, passage.day)}
                used += cost
            elif (skipped := skipped + 1) == MAX_SKIPPED_PASSAGES:
                break
        return chosen, used

    def _breakdown(self, plan: PromptPlan, inputs: PromptInputs, total: int) -> Breakdown:
        system_text = self.format.system_text(None, plan.inputs.early_memories)
        system = min(plan.required_tokens, self.counter.count(system_text) + self._tool_tokens)
        history = max(0, total - plan.required_tokens - plan.summary_tokens)
        digest = min(history, inputs.digest.tokens if inputs.digest else 0)
        history -= digest
        recall = max(0, history - self._window_tokens(inputs.window)) if inputs.passages else 0
        return Breakdown(system, plan.summary_tokens, history - recall, recall, plan.required_tokens - system, digest)


def _too_many_images(question: PromptInputs) -> str:
    if (count := sum(file.is_image for file in files_of(question.content))) > 1:
        return f"The assistant cannot look at these {count} pictures at once. Please send them one at a time."
    return "The assistant cannot take this picture with this message. Please send a smaller one, or less text."
