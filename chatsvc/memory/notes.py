"""Chooses the saved memories for a prompt."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from zoneinfo import ZoneInfo

from chatsvc.domain.memories import Memory
from chatsvc.memory.note_words import stems_of
from chatsvc.memory.query import read_query
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.inputs import PromptInputs, SavedMemory
from chatsvc.storage.search.stemming import stem

# The older notes that match the message get this share of the room again.
SHARE_FOR_MATCHES = 0.5


def with_memories(
    question: PromptInputs, memories: Sequence[Memory], assembler: Assembler, room: int, timezone: ZoneInfo
) -> PromptInputs:
    """The newest go into the system message. Older ones that match go with the message, since they differ each time."""
    by_age = sorted(memories, key=lambda it: it.updated_at)
    notes = [SavedMemory(it.id, it.text, it.updated_at.astimezone(timezone).date()) for it in by_age]
    newest = assembler.choose_memories(notes, room)
    if len(newest) == len(notes):
        return replace(question, memories=newest)
    chosen = set(newest)
    ranked = _matching([it for it in notes if it not in chosen], question.message)
    matching = set(assembler.choose_memories(ranked, int(SHARE_FOR_MATCHES * room)))
    late = [it for it in notes if it in matching]
    return replace(question, memories=[*newest, *late], late_memories=tuple(it.id for it in late))


def _matching(notes: Sequence[SavedMemory], message: str) -> list[SavedMemory]:
    """The notes that share a word with the message. Those that share the rarest come last."""
    query = read_query(message)
    asked = {stem(word) for word in query.words} if query else set()
    shared = [asked & stems_of(it.text) for it in notes]
    found_in = Counter(chain.from_iterable(shared))
    scores = {it: sum(1 / found_in[word] for word in words) for it, words in zip(notes, shared, strict=True) if words}
    return sorted(scores, key=scores.__getitem__)
