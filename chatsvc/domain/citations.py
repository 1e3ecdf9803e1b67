"""Finds where a reply cites its sources. `shared/citations.js` in the pages has the same rule."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

# Models also put several IDs into one pair of brackets, and in Chinese they use other brackets. Code cites nothing.
_BRACKETS = re.compile(r"(?s:```.*?(?:```|\Z))|`[^`\n]*`|[\[【]([^\[\]【】\n]{1,1000})[\]】]")
_SEPARATOR = re.compile(r"[,;，；、]")


class Citation(NamedTuple):
    """Characters `start` to `end` of a text, with the brackets, cite this source."""

    source_id: str
    start: int
    end: int


def citations_in(text: str, source_ids: Collection[str]) -> Iterator[Citation]:
    """Yield each citation of one of these sources, in order."""
    for found in _BRACKETS.finditer(text) if source_ids else ():
        if written := found[1]:
            for name in [written] if written in source_ids else map(str.strip, _SEPARATOR.split(written)):
                # A document that was given with only one of its pages may be named without it.
                meant = [name] if name in source_ids else [it for it in source_ids if it.startswith(f"{name}#page=")]
                if len(meant) == 1:
                    yield Citation(meant[0], *found.span())
