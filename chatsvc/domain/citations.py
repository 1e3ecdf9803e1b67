"""Finds where a reply cites its sources. `shared/citations.js` in the pages has the same rule."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chatsvc.domain.parts import SourcePart

# Models also put several IDs into one pair of brackets, and in Chinese they use other brackets. Code cites nothing.
_BRACKETS = re.compile(r"(?s:```.*?(?:```|\Z))|`[^`\n]*`|[\[【]([^\[\]【】\n]{1,1000})[\]】]")
_SEPARATOR = re.compile(r"[,;，；、]")


class Citation(NamedTuple):
    """Characters `start` to `end` of a text, with the brackets, cite this source."""

    source: SourcePart
    start: int
    end: int


def citations_in(text: str, sources: Sequence[SourcePart]) -> Iterator[Citation]:
    """Yield each citation of one of these sources, in order. Of several with one ID, the first is meant."""
    by_id = {it.id: it for it in reversed(sources)}
    for found in _BRACKETS.finditer(text) if by_id else ():
        if written := found[1]:
            for name in [written] if written in by_id else map(str.strip, _SEPARATOR.split(written)):
                # A document that was given with only one of its pages may be named without it.
                meant = [name] if name in by_id else [it for it in by_id if it.startswith(f"{name}#page=")]
                if len(meant) == 1:
                    yield Citation(by_id[meant[0]], *found.span())
