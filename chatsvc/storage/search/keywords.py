"""The keywords that recall matches on: the stems of all but the stop words, each as a 32-bit hash."""

import tomllib
import zlib
from collections.abc import Iterable
from functools import lru_cache

from chatsvc.resources import packaged_folder
from chatsvc.storage.search.stemming import language_stem, stem
from chatsvc.storage.search.terms import MAX_CACHED_CHARS
from chatsvc.storage.search.words import all_words, pieces

WORD_LISTS: dict[str, str] = tomllib.loads((packaged_folder("config") / "words.toml").read_text(encoding="utf-8"))
KEYWORD_BYTES = 4
_STOP_WORDS = frozenset(WORD_LISTS["stop"].split())
_STOP_CHARACTERS = frozenset(WORD_LISTS["stop_characters"])


def keywords(text: str, language: str | None) -> bytes:
    """The keywords of a text in this language, with repeats, as little-endian numbers."""
    return b"".join([(_cached if len(it) <= MAX_CACHED_CHARS else _keywords)(it, language) for it in pieces(text)])


def possible_keywords(word: str, languages: Iterable[str]) -> list[int]:
    """The keywords that a word may have become, in a text that is in English or one of these languages."""
    return [zlib.crc32(it.encode()) for it in (stem(word), *(language_stem(word, it) for it in languages)) if it]


def is_stop_word(word: str) -> bool:
    """Whether a word says nothing about its text's subject."""
    return word in _STOP_WORDS or _STOP_CHARACTERS.issuperset(word)


def listed_words(name: str) -> frozenset[str]:
    """Every word by which the entries of one of the lists can be found."""
    return frozenset(word for piece in pieces(WORD_LISTS[name]) for word in all_words(piece))


def _keywords(piece: str, language: str | None) -> bytes:
    words, languages = (word for word in all_words(piece) if not is_stop_word(word)), [language] if language else []
    return b"".join(it.to_bytes(KEYWORD_BYTES, "little") for word in words for it in possible_keywords(word, languages))


_cached = lru_cache(maxsize=30_000)(_keywords)
