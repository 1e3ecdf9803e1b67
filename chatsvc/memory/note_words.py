"""Reads a saved memory as words, so that it can be compared with a message or with another memory."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from chatsvc.storage.search.keywords import WORD_LISTS, is_stop_word
from chatsvc.storage.search.stemming import stem
from chatsvc.storage.search.words import UNSPACED, all_words, pieces, required_words

_LASTING = WORD_LISTS["lasting"].split()
_RELATIONS = frozenset(map(stem, _LASTING))
_NEGATIONS = frozenset(WORD_LISTS["negation"].split())
_THE_USER = re.compile(rf"(?<![^\W{UNSPACED}])(?:{'|'.join(WORD_LISTS['the_user'].split())})(?![^\W{UNSPACED}])", re.I)
_UNSPACED_RUN = re.compile(rf"[{UNSPACED}]+")
_UNSPACED_RELATION = re.compile(f"({'|'.join(sorted(filter(_UNSPACED_RUN.match, _LASTING), key=len, reverse=True))})")


@dataclass(frozen=True)
class NoteWords:
    """In "The user lives in Berlin", `words` has the stems of "lives" and "Berlin", and `subject` the latter."""

    words: frozenset[str]
    subject: frozenset[str]
    search_words: tuple[str, ...]  # the subject as it is written
    stems: frozenset[str]  # every stem by which the text can be found

    @classmethod
    def of(cls, text: str) -> "NoteWords":
        """The words of a note, or of any short text."""
        by_stem = {stem(word): word for word in _meaningful_words(_THE_USER.sub(" ", text))}
        subject = frozenset(by_stem.keys() - _RELATIONS or by_stem)
        return cls(frozenset(by_stem), subject, tuple(by_stem[it] for it in sorted(subject)), stems_of(text))

    @property
    def is_negated(self) -> bool:
        """Whether it has a word such as "not"."""
        return not _NEGATIONS.isdisjoint(self.stems)


def stems_of(text: str) -> frozenset[str]:
    """Every stem by which a text can be found."""
    return frozenset(stem(word) for piece in set(pieces(text)) for word in all_words(piece))


def _meaningful_words(text: str) -> Iterator[str]:
    """Chinese is cut at the words that are known, so that few pairs of characters span two words."""
    for piece in pieces(text):
        yield from (word for word in all_words(_UNSPACED_RUN.sub(" ", piece)) if not is_stop_word(word))
        for part in (part for run in _UNSPACED_RUN.findall(piece) for part in _UNSPACED_RELATION.split(run)):
            while len(part) > 2 and is_stop_word(part[0]):
                part = part[1:]
            while len(part) > 2 and is_stop_word(part[-1]):
                part = part[:-1]
            yield from (word for word in required_words(part) if not is_stop_word(word))
