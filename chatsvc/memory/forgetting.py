"""Finds the turns that say what a note says, so that a note which is deleted does not come back as a quotation."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from chatsvc.memory.index import PassageIndex
from chatsvc.memory.postings import FEW_PASSAGES, Flags
from chatsvc.storage.recall import TurnId
from chatsvc.storage.search.keywords import WORD_LISTS, is_stop_word, listed_words
from chatsvc.storage.search.stemming import stem
from chatsvc.storage.search.words import UNSPACED, all_words, pieces

_THE_USER = re.compile(rf"(?<![^\W{UNSPACED}])(?:{'|'.join(WORD_LISTS['the_user'].split())})(?![^\W{UNSPACED}])", re.I)
_RELATIONS = frozenset(map(stem, listed_words("lasting")))
# A number or a code of four characters or more, but not a year.
_IDENTIFIER = re.compile(r"(?!(?:19|20)\d\d$)(?=.*\d).{4,}")


@dataclass(frozen=True)
class NoteWords:
    """The words that give a note its meaning, by their stems."""

    by_stem: dict[str, str]

    @classmethod
    def of(cls, text: str) -> "NoteWords":
        """The words of a note, or of a description of one."""
        words = (word for piece in pieces(_THE_USER.sub(" ", text)) for word in all_words(piece))
        return cls({stem(word): word for word in words if not is_stop_word(word)})

    @property
    def subject(self) -> set[str]:
        """The stems that say what it is about: `Berlin`, and not `lives`."""
        return self.by_stem.keys() - _RELATIONS or set(self.by_stem)

    def is_within(self, other: "NoteWords") -> bool:
        """Whether it has words, and the other has them all."""
        return bool(self.by_stem) and self.by_stem.keys() <= other.by_stem.keys()


def turns_that_say(index: PassageIndex, note: NoteWords, outdated: Collection[str]) -> list[TurnId]:
    """The turns with a passage that has one of the `outdated` stems, and that repeats the note.

    A passage does so if it has one of the note's numbers or codes, or most of its words. Half of its subject is enough
    too, unless many passages have that: those are about a topic, and not about the note.
    """
    present = index.is_present[index.turn_of]
    has = {its_stem: index.postings.having(word) & present for its_stem, word in note.by_stem.items()}

    def count(stems: Collection[str]) -> np.ndarray:
        return sum((has[it] for it in stems), np.zeros(len(present), np.int64))

    says: Flags = (count([it for it in has if _IDENTIFIER.fullmatch(it)]) > 0) | (2 * count(has) > len(has))
    touches = 2 * count(note.subject) >= len(note.subject)
    if np.count_nonzero(touches & ~says) <= FEW_PASSAGES:
        says |= touches
    turns = index.turns[np.unique(index.turn_of[says & (count(outdated) > 0)])]
    return list(zip(turns["session"].tolist(), turns["number"].tolist(), strict=True))
