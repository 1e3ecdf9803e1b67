"""Turns text into search terms, in the same way for the index, for searches and for recall.

Words are case-folded and stemmed. Chinese, Japanese, Korean and Thai have no spaces between words, so they give each
character and each pair of adjacent characters. An identifier such as `SO-2026-0042` likewise gives its parts and their
adjacent pairs.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import Stemmer

from chatsvc.concurrency import cooperatively

_UNSPACED = (
    "\u0e01-\u0e5b\u3041-\u30fa\u30fc-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7a3\uf900-\ufaff\U00020000-\U000323af"
)
# Vowel signs and accents belong to their word, though `\w` leaves them out.
_WORD = rf"(?:[^\W_{_UNSPACED}]+|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff]+)+"
_JOINER = re.compile(r"[-_./:@#\u2010-\u2013]")
_RUN = re.compile(rf"([{_UNSPACED}]+)|({_WORD}(?:{_JOINER.pattern}{_WORD})*)")
PAIR_SEPARATOR = "·"
_MAX_TERM_CHARS = 48
_MAX_CACHED_CHARS = 16
_LONG_TEXT_CHARS = 5000

# Normalising a run of combining marks takes quadratic time, so a long run is split. No real text has one.
_RUN_OF_MARKS = re.compile(r"(?:[^\w\s\x00-\x7f]|[\uff9e\uff9f]){32}")

_STRETCH = re.compile(r".{1,2000}\S*", re.DOTALL)

_stemmer = Stemmer.Stemmer("english", 0)


def analyse(text: str) -> list[str]:
    """The terms of `text`, in order and with repeats. A term holds no white space or ASCII punctuation."""
    found: list[str] = []
    if not text.isascii():
        text = _RUN_OF_MARKS.sub(r"\g<0> ", text)
    for piece in _pieces(text) if len(text) <= _LONG_TEXT_CHARS else cooperatively(_pieces_of_long_text(text)):
        found += _cached_terms(piece) if len(piece) <= _MAX_CACHED_CHARS else _terms(piece)
    return found


def _pieces(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).casefold().split()


def _pieces_of_long_text(text: str) -> Iterator[str]:
    """The same as `_pieces`, a stretch at a time. Each stretch ends at white space, so no word is cut."""
    for stretch in _STRETCH.finditer(text):
        normal = unicodedata.normalize("NFKC", stretch[0]).casefold()
        yield from (piece[0] for piece in re.finditer(r"\S+", normal))


def _terms(piece: str) -> tuple[str, ...]:
    found: list[str] = []
    runs = _RUN.findall(piece)
    for unspaced, word in cooperatively(runs) if len(piece) > _LONG_TEXT_CHARS else runs:
        parts = unspaced or [_stemmer.stemWord(part[:_MAX_TERM_CHARS]) for part in _JOINER.split(word)]
        found += (*parts, *map(("" if unspaced else PAIR_SEPARATOR).join, pairwise(parts)))
    return tuple(found)


_cached_terms = lru_cache(maxsize=30_000)(_terms)
