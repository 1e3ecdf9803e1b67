"""Finds where a reply cites its sources. `shared/citations.js` in the pages has the same rule."""

import re
from collections.abc import Iterator, Mapping, Sequence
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
            whole = _named(written, by_id)
            for source in [whole] if whole else (_named(it.strip(), by_id) for it in _SEPARATOR.split(written)):
                if source:
                    yield Citation(source, *found.span())


def _named(name: str, by_id: Mapping[str, SourcePart]) -> SourcePart | None:
    """A document that was given with only one of its pages may be named without it."""
    meant = [name] if name in by_id else [it for it in by_id if it.startswith(f"{name}#page=")]
    return by_id[meant[0]] if len(meant) == 1 else None
