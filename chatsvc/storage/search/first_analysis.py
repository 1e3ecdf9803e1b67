"""The terms that version 0.1.0 indexed. Searches look for them too, until the index has been rebuilt."""

import re
import unicodedata
from itertools import pairwise

from chatsvc.storage.search.stemming import stem_in
from chatsvc.storage.search.words import JOINER, MAX_TERM_CHARS, UNSPACED

_WORD = rf"(?:[^\W_{UNSPACED}]+|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff]+)+"
_RUN = re.compile(rf"([{UNSPACED}]+)|({_WORD}(?:{JOINER}{_WORD})*)")


def first_terms(search: str) -> list[str]:
    """English stems, single characters where a script has no spaces, and adjacent pairs of parts or characters."""
    found: list[str] = []
    for unspaced, word in _RUN.findall(unicodedata.normalize("NFKC", search).casefold()):
        parts = unspaced or [stem_in("english", part[:MAX_TERM_CHARS]) for part in re.split(JOINER, word)]
        found += (*parts, *map(("" if unspaced else "·").join, pairwise(parts)))
    return found
