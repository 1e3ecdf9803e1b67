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
# A text that is one table, as a CSV file is, and a table in Markdown. The group is the header.
_WHOLE_TABLE = re.compile(r"\A\s*(.{1,500})\n(?s:.*)")
_TABLE = re.compile(r"^(\|.{0,500}\|)\n\|[ :|-]+\|$(?:\n\|.*)*", re.MULTILINE)


def chunks_of(text: str, *, is_table: bool = False) -> list[Chunk]:
    """Each has the headings that it is under, and the header of any table that it is in. None runs over two pages."""
    chunks: list[Chunk] = []
    for piece, context in _pieces(text.replace("\r\n", "\n"), is_table):
        last = chunks[-1] if chunks and chunks[-1].page == piece.page else None
        # A heading with next to nothing under it stays with what follows.
        if last and (len(last.text) < 100 or len((last.text + piece.text).encode()) <= CHUNK_BYTES):
            chunks[-1] = Chunk(piece.page, f"{last.text}\n\n{piece.text}")
        else:
            chunks.append(Chunk(piece.page, "\n".join([*context, piece.text])))
    return chunks


def _pieces(text: str, is_table: bool) -> Iterator[tuple[Chunk, list[str]]]:
    """Each comes with the lines that it needs if it stands alone."""
    sections, headings = Sections(text), {it.start(): it[0] for it in _HEADING.finditer(text)}
    path: list[str] = []
    for first, last in pairwise(sorted({0, *sections.starts, *headings, len(text)})):
        if heading := headings.get(first):
            path = [*(it for it in path if it.index(" ") < heading.index(" ")), heading]
        part = text[first:last]
        tables = list((_WHOLE_TABLE if is_table and not first else _TABLE).finditer(part))
        for number, (start, end) in enumerate(passage_spans(part, CHUNK_BYTES)):
            section, above = sections.at(first + start), path[:-1] if heading and not number else path
            header = (it[1] for it in tables if it.end(1) < start < it.end())
            yield Chunk(section.page, part[start:end]), list(filter(None, [section.heading, *above, *header]))
