"""Finds where a reply cites its sources. `shared/citations.js` in the pages has the same rule."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

# Models also put several IDs into one pair of brackets, and in Chinese they use other brackets.
_BRACKETS = re.compile(r"[\[【]([^\[\]【】\n]{1,1000})[\]】]")
_SEPARATOR = re.compile(r"[,;，；、]")


class Citation(NamedTuple):
    """Characters `start` to `end` of a text, with the brackets, cite this source."""

    source_id: str
    start: int
    end: int


def citations_in(text: str, source_ids: Collection[str]) -> Iterator[Citation]:
    """Yield each citation of one of these sources, in order."""
    for found in _BRACKETS.finditer(text) if source_ids else ():
        names = [found[1]] if found[1] in source_ids else map(str.strip, _SEPARATOR.split(found[1]))
        yield from (Citation(name, *found.span()) for name in names if name in source_ids)
