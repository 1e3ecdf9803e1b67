"""Judges how likely a passage is to matter later in a conversation, whatever is then asked."""

import math
import re
from enum import IntFlag
from functools import lru_cache

from chatsvc.storage.search.keywords import WORD_LISTS, is_stop_word, listed_words
from chatsvc.storage.search.terms import MAX_CACHED_CHARS
from chatsvc.storage.search.words import all_words, pieces

# What each trait adds. A passage that has none and is of `USUAL_BYTES` gets 0.
ABOUT_ONESELF, LASTING, STATEMENT, BY_STAFF, CODE = 2.0, 2.0, 1.5, 2.0, -4.0
# Each doubling of a passage's size costs this much, as it takes the room of others. So does each doubling of a message
# past `TYPED_CHARS`, since people paste long texts and do not type them.
PER_DOUBLING, USUAL_BYTES, TYPED_CHARS = -1.0, 150, 600
# Prose has fewer of these signs than this, for each character.
CODE_SIGNS, CODE_SHARE = re.compile(r"[{}\[\]<>=;_|\\`()]|\n[ \t]"), 0.04

CLAUSE = re.compile(r"(?:[^,.!?;\n，。！？；؟]|[,.;](?=\S))+([?？؟]?)")


class _Words(IntFlag):
    """The kinds of word that a text has."""

    FIRST_PERSON = 1
    LASTING = 2
    ASKING = 4
    SUBSTANCE = 8


_LISTS = {
    "first_person": _Words.FIRST_PERSON,
    "lasting": _Words.LASTING,
    "conditions": _Words.LASTING,
    "asking": _Words.ASKING,
}
_KINDS = {word: int(kind) for name, kind in _LISTS.items() for word in WORD_LISTS[name].split()}
_COURTESY = listed_words("courtesy")


def importance(passage: str, message_chars: int, *, is_by_staff: bool = False) -> float:
    """Short statements about oneself rank highest, and questions, pasted text and code lowest.

    It is minus infinity for a passage that says nothing, such as "thanks".
    """
    said, stated, stated_chars = 0, 0, 0
    for clause in CLAUSE.finditer(passage):
        kinds = 0
        for piece in pieces(clause[0], join_numbers=False):
            kinds |= (_cached if len(piece) <= MAX_CACHED_CHARS else _kinds)(piece)
        said |= kinds
        if not (clause[1] or kinds & _Words.ASKING.value):
            stated, stated_chars = stated | kinds, stated_chars + len(clause[0])
    if passage and not said & _Words.SUBSTANCE.value:
        return -math.inf
    doublings = math.log2(max(1, len(passage.encode()) / USUAL_BYTES) * max(1, message_chars / TYPED_CHARS))
    return (
        ABOUT_ONESELF * bool(stated & _Words.FIRST_PERSON.value)
        + LASTING * bool(stated & _Words.LASTING.value)
        + STATEMENT * stated_chars / max(1, len(passage))
        + BY_STAFF * is_by_staff
        + CODE * (not passage or len(CODE_SIGNS.findall(passage)) > 2 + CODE_SHARE * len(passage))
        + PER_DOUBLING * doublings
    )


def _kinds(piece: str) -> int:
    kinds = 0
    for word in all_words(piece):
        kinds |= _KINDS.get(word, 0)
        if not (is_stop_word(word) or word in _COURTESY):
            kinds |= _Words.SUBSTANCE.value
    return kinds


_cached = lru_cache(maxsize=30_000)(_kinds)
