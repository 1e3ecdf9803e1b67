"""Splits text into words, in the same way for the index, for searches and for recall.

Chinese, Japanese, Korean and Thai have no spaces between words, so each character and each adjacent pair is a word.
An identifier such as `SO-2026-0042` gives its parts, and each stretch of adjacent parts written as one word.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise

import opencc

from chatsvc.concurrency import cooperatively

UNSPACED = (
    "\u0e01-\u0e5b\u3041-\u30fa\u30fc-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7a3\uf900-\ufaff\U00020000-\U000323af"
)
# Marks that people often leave out: accents, and the vowel points of Hebrew and Arabic.
OPTIONAL_MARKS = "\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u0640\u064b-\u065f\u0670"
JOINER = r"[-_./:@#\u2010-\u2013]"
MAX_TERM_CHARS = 48
MAX_JOINED_PARTS = 6
# Digits in groups are one number, such as a phone's, only if there are this many. So `1.5` is not `15`.
_DIGITS_OF_A_NUMBER = 7
_LONG_TEXT_CHARS = 5000

# Marks belong to their word, though `\w` leaves them out.
_WORD = rf"(?:[^\W_{UNSPACED}]++|[{OPTIONAL_MARKS}\u0900-\u0963\u0966-\u0dff]++)++"
_RUN = re.compile(rf"([{UNSPACED}]+)|({_WORD}(?:{JOINER}{_WORD})*)")
_JOINER = re.compile(JOINER)
_LETTERS_OR_DIGITS = re.compile(r"\d+|\D+")
# After a country's code, a group may be a single digit.
_SPACED_NUMBER = re.compile(r"(?:(?<=\+)\d{1,3}[ .-]\d|\d(?<!\d\d)\d{0,4}+)(?:(?:\) ?| \(?|[-.])\d{2,8}+){1,7}+")
_WITH_COUNTRY_CODE = re.compile(r"\+(\d{10,15})(?!\d)")
# In a decimal, a version or an IP address, it matters where the dots are.
_DOTTED = re.compile(r"\d+\.\d+|\d{1,3}(?:\.\d{1,3}){2,3}")
# Normalising a run of combining marks takes quadratic time, so a long run is split. No real text has one.
_RUN_OF_MARKS = re.compile(r"(?:[^\w\s\x00-\x7f]|[\uff9e\uff9f]){32}")
_STRETCH = re.compile(r".{1,2000}(?:\S|(?<=[\d)]) (?=[\d(])){0,40}\S*", re.DOTALL)


def pieces(text: str, *, join_numbers: bool = True) -> Iterable[str]:
    """The case-folded text between white space. A number such as `138 0013 8000` stays one piece, with hyphens."""
    if not text.isascii():
        text = _RUN_OF_MARKS.sub(r"\g<0> ", text)
    if len(text) <= _LONG_TEXT_CHARS:
        return _pieces(text, join_numbers)
    return cooperatively(piece for stretch in _STRETCH.finditer(text) for piece in _pieces(stretch[0], join_numbers))


def all_words(piece: str) -> Iterator[str]:
    """Every word by which a piece can be found. None holds white space or ASCII punctuation."""
    return cooperatively(_words(piece)) if len(piece) > _LONG_TEXT_CHARS else _words(piece)


def required_words(piece: str) -> Iterator[str]:
    """The words that a text must have to hold this piece. An identifier's parts must stand together."""
    for unspaced, word in _RUN.findall(piece):
        if unspaced:
            characters = list(map(_simplified, unspaced))
            yield from map("".join, pairwise(characters)) if len(characters) > 1 else characters
        else:
            parts = _JOINER.split(word)
            starts = range(max(1, len(parts) - MAX_JOINED_PARTS + 1))
            yield from (_joined(parts[first : first + MAX_JOINED_PARTS], word) for first in starts)


def _words(piece: str) -> Iterator[str]:
    if "+" in piece:
        yield from (number[code:] for number in _WITH_COUNTRY_CODE.findall(piece) for code in (1, 2, 3))
    for run in _RUN.finditer(piece):
        if unspaced := run[1]:
            characters = list(map(_simplified, unspaced))
            yield from characters
            yield from map("".join, pairwise(characters))
            continue
        parts = _JOINER.split(run[2])
        for first, part in enumerate(parts):
            yield from (
                _joined(parts[first:end], run[2])
                for end in range(first + 1, min(first + MAX_JOINED_PARTS, len(parts)) + 1)
            )
            # `iphone15` is found by `iphone`, but a code such as `xa4b9e` has no meaningful halves.
            if not part.isalpha() and 1 < len(halves := _LETTERS_OR_DIGITS.findall(part)) <= 3:
                yield from (half[:MAX_TERM_CHARS] for half in halves if len(half) > 1)


def _pieces(text: str, join_numbers: bool) -> list[str]:
    normal = unicodedata.normalize("NFKC", text).casefold()
    return (_SPACED_NUMBER.sub(_hyphenated, normal) if join_numbers else normal).split()


def _hyphenated(number: re.Match[str]) -> str:
    groups = re.findall(r"\d+", number[0])
    is_one_number = sum(map(len, groups)) >= _DIGITS_OF_A_NUMBER and not _DOTTED.fullmatch(number[0])
    return "-".join(groups) if is_one_number else number[0]


def _joined(parts: Sequence[str], whole: str) -> str:
    word = "".join(parts)
    if len(parts) > 1 and (sum(map(str.isdigit, word)) < _DIGITS_OF_A_NUMBER or _DOTTED.fullmatch(whole)):
        word = parts[0] + "".join("·" * (a[-1].isdigit() and b[0].isdigit()) + b for a, b in pairwise(parts))
    return word[:MAX_TERM_CHARS]


@cache
def _simplified(character: str) -> str:
    """Each character is converted by itself, so that a word is the same whatever stands beside it."""
    return str(_converter().convert(character))


@cache
def _converter() -> opencc.OpenCC:
    return opencc.OpenCC("t2s")
