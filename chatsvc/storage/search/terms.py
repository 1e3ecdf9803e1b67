"""The terms that the search index holds for a text, and those that a search looks for.

The index holds each word as it is written but for case and accents, and its stems, which are marked as such.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from chatsvc.storage.search.stemming import STEM_MARK, all_language_stems, detect_language, fold, language_stem, stem
from chatsvc.storage.search.words import all_words, pieces, required_words

PREFIX_CHARS = 4  # a search for a word of at least this many letters also finds the words that begin with it
MAX_CACHED_CHARS = 24
# The words of a longer search must be written as they are in the text, or have the same stem by their script.
_WORDS_IN_ALL_LANGUAGES = 16


@dataclass(frozen=True)
class Wanted:
    """One word of a search. An entry has it if it has any of `terms`, or a term that begins with `prefix`."""

    terms: tuple[str, ...]
    prefix: str | None = None


# An entry matches if, for any one of the readings of a search, it has all the words.
Search = Sequence[Sequence[Wanted]]


def index_terms(text: str, language: str | None) -> list[str]:
    """The distinct terms of a text in this language."""
    found = [(_cached if len(it) <= MAX_CACHED_CHARS else _terms)(it, language) for it in pieces(text)]
    return list(dict.fromkeys(chain.from_iterable(found)))


def exact_search(text: str) -> Search:
    """Matches the entries that have each word of `text` in the same form."""
    return [[Wanted((fold(word),)) for word in words] for words in _readings(text)]


def loose_search(text: str) -> Search:
    """Matches those too that have other forms of the words, or longer words that begin with them."""
    return [[_any_form(word, len(words) <= _WORDS_IN_ALL_LANGUAGES) for word in words] for words in _readings(text)]


def any_word_search(words: Iterable[str]) -> Search:
    """Matches the entries that have any of these words, or a word with its stem."""
    return [[Wanted(_any_form(word, in_all_languages=False).terms)] for word in words]


def is_found(search: Search, text: str) -> bool:
    """Whether an entry for this text would match."""
    terms = set(index_terms(text, detect_language(text)))

    def has(wanted: Wanted) -> bool:
        prefix = wanted.prefix
        return not terms.isdisjoint(wanted.terms) or bool(prefix and any(it.startswith(prefix) for it in terms))

    return any(all(map(has, reading)) for reading in search)


def _readings(text: str) -> list[tuple[str, ...]]:
    """Numbers with spaces between them may be one phone number, or several things to look for."""
    readings = (_distinct_words(pieces(text, join_numbers=joined)) for joined in (True, False))
    return [words for words in dict.fromkeys(readings) if words]


def _distinct_words(found: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(word for piece in found for word in required_words(piece) if fold(word)))


def _any_form(word: str, in_all_languages: bool) -> Wanted:
    folded, its_stem = fold(word), stem(word)
    terms = (folded, its_stem, STEM_MARK + its_stem, *(all_language_stems(word) if in_all_languages else ()))
    return Wanted(tuple(dict.fromkeys(terms)), folded if len(folded) >= PREFIX_CHARS and folded.isalpha() else None)


def _terms(piece: str, language: str | None) -> tuple[str, ...]:
    found: list[str | None] = []
    for word in all_words(piece):
        folded, its_stem = fold(word), stem(word)
        found += (folded, STEM_MARK + its_stem if its_stem != folded else None, language_stem(word, language))
    return tuple(filter(None, found))


_cached = lru_cache(maxsize=30_000)(_terms)
