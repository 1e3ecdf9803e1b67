"""Stores a prompt as references to its inputs: small enough to keep with every turn, and enough to rebuild it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain, repeat
from typing import Annotated

from pydantic import ConfigDict, Field, TypeAdapter

from chatsvc.domain.parts import Content
from chatsvc.domain.quotes import Reference, Side, checksum, unless_changed
from chatsvc.domain.sessions import Summary
from chatsvc.domain.turns import Turn
from chatsvc.prompts.assembly import Breakdown, Prompt
from chatsvc.prompts.format import PromptFormat
from chatsvc.prompts.inputs import (
    Digest,
    Excerpt,
    ExcerptLabel,
    FollowUp,
    HistoryTurn,
    Passage,
    PromptInputs,
    PromptStart,
    RefusedReasoning,
    SavedMemory,
)
from chatsvc.prompts.quotations import Quoted, references_in

_NO_DIGEST = Digest()


@dataclass(frozen=True)
class PromptManifest:
    """Which format, turns, summary and passages one prompt was made from. It is stored as JSON."""

    __pydantic_config__ = ConfigDict(serialize_by_alias=True)

    format_digest: Annotated[str, Field(alias="frame")]
    budget: int
    tokens: int
    breakdown: Annotated[tuple[int, ...], Field(min_length=5, max_length=6)]
    window: tuple[tuple[int, int], ...] = ()  # ranges of turn numbers, each as its first and last
    summary: int | None = None  # the last turn that the summary covers
    passages: tuple[tuple[int, Side, int, int, date], ...] = ()  # the fields of Passage, but for its text
    follow_up: FollowUp | None = None
    parts: int = 0  # how many of the turn's own parts the prompt held, counted from the first
    max_result_bytes: int | None = None
    reasoning_from: int = 0
    must_answer: bool = False
    excerpts: tuple[tuple[str, str, int, int], ...] = ()  # the fields of Excerpt, but for its text
    excerpt_labels: tuple[ExcerptLabel, ...] = ()
    hides_scans: bool = False
    # What these two quote can be erased or changed without this session. So each ends in a checksum of its text.
    other_passages: tuple[Reference, ...] = ()
    memories: tuple[tuple[str, int], ...] = ()
    memory_days: tuple[date, ...] = ()
    # Many prompts have the same digest, so only the first manifest with its ID lists its passages. That is one of this
    # turn's, unless `digest_turn` names another.
    digest_id: str = ""
    digest: tuple[Reference, ...] = ()
    digest_turn: int | None = None
    late_memories: tuple[str, ...] = ()
    abridged_through: int = 0  # the turns in the window up to this one were abridged
    refused_reasoning: RefusedReasoning = "none"
    # The prompt can be rebuilt without these two. They are for the next one.
    day: date | None = None
    history_tokens: int = 0

    @classmethod
    def from_prompt(cls, prompt: Prompt) -> "PromptManifest":
        """The manifest of `prompt`."""
        inputs, digest = prompt.inputs, prompt.inputs.digest or _NO_DIGEST
        return cls(
            format_digest=prompt.format.digest,
            budget=prompt.budget,
            tokens=prompt.tokens,
            breakdown=tuple(vars(prompt.breakdown).values()),
            window=_ranges([turn.number for turn in inputs.window]),
            summary=inputs.summary.through if inputs.summary else None,
            passages=tuple((p.number, p.side, p.start, p.end, p.day) for p in inputs.passages if not p.session_id),
            follow_up=inputs.follow_up,
            parts=len(inputs.content),
            max_result_bytes=inputs.max_result_bytes,
            reasoning_from=inputs.reasoning_from,
            must_answer=inputs.must_answer,
            excerpts=tuple((it.file_id, it.name, it.start, it.end) for it in inputs.excerpts),
            excerpt_labels=tuple(it.label for it in inputs.excerpts),
            hides_scans=inputs.hides_scans,
            other_passages=tuple(it.reference for it in inputs.passages if it.session_id),
            memories=tuple((memory.id, checksum(memory.text)) for memory in inputs.memories),
            memory_days=tuple(memory.day for memory in inputs.memories if memory.day),
            digest_id=digest.id,
            digest=() if digest.recorded_in else tuple(it.reference for it in digest.passages),
            digest_turn=digest.recorded_in,
            late_memories=inputs.late_memories,
            abridged_through=max((turn.number for turn in inputs.window if turn.is_abridged), default=0),
            refused_reasoning=inputs.refused_reasoning,
            day=prompt.format.day,
            history_tokens=prompt.history_tokens,
        )

    @property
    def start(self) -> PromptStart:
        """How the prompt began."""
        memories = tuple(it for it, _ in self.memories if it not in self.late_memories)
        first_turn = self.window[0][0] if self.window else None
        return PromptStart(self.day, memories, self.summary, first_turn, self.abridged_through, self.history_tokens)

    @property
    def window_numbers(self) -> list[int]:
        """The numbers of the turns in the window."""
        return [number for first, last in self.window for number in range(first, last + 1)]

    @property
    def turn_numbers(self) -> set[int]:
        """The numbers of all the turns that `rebuild` needs."""
        in_digest = (it.number for it in self.digest if not it.session_id)
        return {*self.window_numbers, *(passage[0] for passage in self.passages), *in_digest}

    def references(self, content: Content) -> list[Reference]:
        """All the passages that `rebuild` needs besides those turns, given the parts of its own."""
        in_digest = (it for it in self.digest if it.session_id)
        return [*self.other_passages, *in_digest, *references_in(content[: self.parts])]

    def with_digest_of(self, manifests: Iterable["PromptManifest"]) -> "PromptManifest":
        """This manifest with its digest's passages, which one of `manifests` lists."""
        listed = (it.digest for it in manifests if it.digest and it.digest_id == self.digest_id)
        return replace(self, digest=next(listed, ()))

    def rebuild(
        self,
        turn: Turn,
        prompt_format: PromptFormat,
        summary: Summary | None,
        turns: Mapping[int, HistoryTurn],
        read_documents: Callable[[Collection[str]], Mapping[str, str]],
        quoted: Quoted,
    ) -> Prompt:
        """The prompt exactly as it was sent, but for what has been erased, given what this manifest refers to."""
        passages = [
            Passage(number, side, start, end, day, getattr(turns[number], side)[start:end])
            for number, side, start, end, day in self.passages
        ]
        passages += map(quoted.passage, self.other_passages)
        memories = [
            SavedMemory(memory_id, unless_changed(quoted.memories.get(memory_id), expected), day)
            for (memory_id, expected), day in zip(self.memories, chain(self.memory_days, repeat(None)), strict=False)
        ]
        with_own = quoted._replace(turns=quoted.turns | {(None, number): it for number, it in turns.items()})
        digested = list(map(with_own.passage, self.digest))
        window = [turns[it]._replace(is_abridged=it <= self.abridged_through) for it in self.window_numbers]
        inputs = PromptInputs(
            turn.message,
            turn.opening,
            summary,
            window,
            passages,
            self.follow_up,
            quoted.with_results(turn.content[: self.parts]),
            self.max_result_bytes,
            self.reasoning_from,
            self.must_answer,
            late_memories=self.late_memories,
            refused_reasoning=self.refused_reasoning,
            digest=Digest(passages=digested, text=prompt_format.digest_text(digested)),
        )
        whole = (file.file_id for file in inputs.whole_files if not file.is_image)
        texts = read_documents({*whole, *(excerpt[0] for excerpt in self.excerpts)})
        labelled = zip(self.excerpts, chain(self.excerpt_labels, repeat(ExcerptLabel())), strict=False)
        excerpts = [Excerpt(*it, texts[it[0]][it[2] : it[3]], label) for it, label in labelled]
        inputs = replace(inputs, excerpts=excerpts, memories=memories, files=texts, hides_scans=self.hides_scans)
        return Prompt(
            prompt_format, inputs, *prompt_format.render(inputs), self.tokens, self.budget, Breakdown(*self.breakdown)
        )


@dataclass(frozen=True)
class PromptLog:
    """The prompts that a turn has sent: those from before it was resumed, as they are stored, and those since."""

    stored: tuple[PromptManifest, ...] = ()
    new: tuple[Prompt, ...] = ()

    @property
    def json(self) -> str | None:
        """The manifests of them all."""
        manifests = list(self.stored)
        for new in map(PromptManifest.from_prompt, self.new):
            is_listed = new.digest and any(it.digest and it.digest_id == new.digest_id for it in manifests)
            manifests.append(replace(new, digest=()) if is_listed else new)
        return dump_manifests(manifests)


_MANIFESTS = TypeAdapter(list[PromptManifest])


def dump_manifests(manifests: Iterable[PromptManifest]) -> str | None:
    """A turn's manifests as JSON, or None if it has none. There is one for each model request that the turn made."""
    listed = list(manifests)
    return _MANIFESTS.dump_json(listed, exclude_defaults=True, by_alias=True).decode() if listed else None


def load_manifests(text: str) -> list[PromptManifest]:
    """Parse what `dump_manifests` wrote."""
    return _MANIFESTS.validate_json(text)


def window_start_of(manifests: Sequence[PromptManifest]) -> int:
    """Where the window began in the first of a turn's prompts. It is 1 if that is not known."""
    return manifests[0].window[0][0] if manifests and manifests[0].window else 1


def _ranges(numbers: Sequence[int]) -> tuple[tuple[int, int], ...]:
    if numbers and numbers[-1] - numbers[0] == len(numbers) - 1:
        return ((numbers[0], numbers[-1]),)
    ranges: list[tuple[int, int]] = []
    for number in numbers:
        first = ranges.pop()[0] if ranges and ranges[-1][1] == number - 1 else number
        ranges.append((first, number))
    return tuple(ranges)
