"""Finds the turns that say what a note says, so that a note which is deleted does not come back as a quotation."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import chain

from chatsvc.concurrency import cooperatively
from chatsvc.domain.lifecycle import Forgotten
from chatsvc.domain.paging import iter_pages
from chatsvc.domain.turns import Turn
from chatsvc.memory.importance import CLAUSE
from chatsvc.memory.note_words import NoteWords, stems_of
from chatsvc.prompts.inputs import HistoryTurn
from chatsvc.storage.archive.queries import ArchiveQueries
from chatsvc.storage.search.index import MAX_TOOL_CHARS
from chatsvc.storage.search.keywords import listed_words
from chatsvc.storage.search.passages import passage_spans
from chatsvc.storage.search.stemming import stem

# If more turns than this only mention a note's subject, it is a topic of conversation, and they are left alone.
FEW_TURNS = 8
TURNS_PER_READ = 100
# A number or a code that stands for the note by itself. A year or a round number does not.
_IDENTIFIER = re.compile(r"(?!(?:19|20)\d\d$|\d+00$)(?=.*\d).{4,}")
_FIRST_PERSON = frozenset(map(stem, listed_words("first_person")))


class _Match(IntEnum):
    NONE = 0
    MENTIONS = 1
    REPEATS = 2


@dataclass(frozen=True)
class Outdated:
    """A note that is deleted, or else `replaced_by` another."""

    note: NoteWords
    replaced_by: NoteWords | None = None

    @property
    def still_holds(self) -> bool:
        """Whether the new note only adds to it."""
        new = self.replaced_by
        return bool(new and self.note.words <= new.stems and self.note.is_negated == new.is_negated)

    def turns(self, archive: ArchiveQueries, user: str) -> dict[tuple[str, int], Forgotten]:
        """What is to be forgotten of each turn, by its session's ID and number. Superseded turns count too."""
        candidates = iter_pages(partial(archive.turns_with_any, user, self.note.search_words), TURNS_PER_READ)
        matches = {
            (turn.session_id, turn.number): (self._match([turn.message]), self._match(_answers(turn)))
            for turn in cooperatively(chain.from_iterable(candidates))
        }
        mentioning = sum(max(it) == _Match.MENTIONS for it in matches.values())
        least = _Match.MENTIONS if mentioning <= FEW_TURNS else _Match.REPEATS
        return {turn: "turn" if it[0] >= least else "reply" for turn, it in matches.items() if max(it) >= least}

    def _match(self, texts: Iterable[str]) -> _Match:
        passages = (text[start:end] for text in texts for start, end in passage_spans(text))
        return max(map(self._match_passage, passages), default=_Match.NONE)

    def _match_passage(self, passage: str) -> _Match:
        note, stems = self.note, stems_of(passage)
        shared = note.subject & stems
        if not shared or self._is_up_to_date(stems):
            return _Match.NONE
        has_most = 2 * len(shared) > len(note.subject)
        if any(map(_IDENTIFIER.fullmatch, shared)) or (has_most and len(note.words & stems) > 1):
            return _Match.REPEATS
        # A note may have more detail than the clause that it came from: "I have diabetes."
        clauses = (NoteWords.of(it[0]) for it in CLAUSE.finditer(passage))
        within = [it for it in clauses if 2 * len(it.subject & note.subject) > len(it.subject)]
        if any(it.stems & _FIRST_PERSON for it in within):
            return _Match.REPEATS
        return _Match.MENTIONS if has_most or within else _Match.NONE

    def _is_up_to_date(self, stems: frozenset[str]) -> bool:
        """Whether a passage has most of what the new note adds, or nothing of what it drops."""
        if not (new := self.replaced_by):
            return False
        added, dropped = new.words - self.note.stems, self.note.subject - new.stems
        return 2 * len(added & stems) > len(added) or bool(dropped and dropped.isdisjoint(stems))


def _answers(turn: Turn) -> Iterator[str]:
    yield turn.reply
    yield HistoryTurn.of(turn).tools[:MAX_TOOL_CHARS]
