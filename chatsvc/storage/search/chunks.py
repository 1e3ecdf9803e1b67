"""Splits an article into chunks, along its headings and pages."""

import re
from collections.abc import Iterator
from itertools import pairwise

from chatsvc.domain.files import Sections
from chatsvc.domain.knowledge import Chunk
from chatsvc.storage.search.passages import passage_spans

# A short article is one chunk, so that a model gets its conditions and exceptions too.
CHUNK_BYTES = 1500
_HEADING = re.compile(r"^#{1,6} \S.{0,200}$", re.MULTILINE)


def chunks_of(text: str) -> list[Chunk]:
    """One that begins in the middle of a section repeats its heading. None runs over two pages."""
    chunks: list[Chunk] = []
    for piece in _pieces(text):
        last = chunks[-1] if chunks and chunks[-1].page == piece.page else None
        # A heading with next to nothing under it stays with what follows.
        if last and (len(last.text) < 100 or len((last.text + piece.text).encode()) <= CHUNK_BYTES):
            chunks[-1] = Chunk(piece.page, f"{last.text}\n\n{piece.text}")
        else:
            chunks.append(piece)
    return chunks


def _pieces(text: str) -> Iterator[Chunk]:
    sections, headings = Sections(text), {it.start(): it[0] for it in _HEADING.finditer(text)}
    for first, last in pairwise(sorted({0, *sections.starts, *headings, len(text)})):
        for number, (start, end) in enumerate(passage_spans(text[first:last], CHUNK_BYTES)):
            section = sections.at(first + start)
            lines = [section.heading, headings.get(first) if number else None, text[first + start : first + end]]
            yield Chunk(section.page, "\n".join(filter(None, lines)))
