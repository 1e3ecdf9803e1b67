"""Splits long texts into the passages that can be quoted in a prompt."""

import re
from collections.abc import Iterator

from chatsvc.concurrency import cooperatively
from chatsvc.storage.search.analysis import analyse

PASSAGE_BYTES = 600
_SENTENCE = re.compile(r"\S(?:[^.!?;。！？；\n]++|[.!?;](?!\s))*+.?")
# A sentence that is too long for a passage is cut between words, and not inside an identifier if possible.
_PIECE = re.compile(r"\S.{0,150}[!-~]{0,48}")


# A passage's start and end in its text, and its terms with spaces between.
IndexedPassage = tuple[int, int, str]


def index_passages(text: str) -> list[IndexedPassage]:
    """The passages of a document with their terms. This is slow, so do it outside any transaction."""
    return [(start, end, " ".join(analyse(text[start:end]))) for start, end in cooperatively(passage_spans(text))]


def passage_spans(text: str) -> Iterator[tuple[int, int]]:
    """Group sentences into passages. Size is measured in bytes, which track tokens better than characters do."""
    start = end = size = 0
    for first, last in _sentences(text):
        cost = len(text[first:last].encode())
        if size and size + cost > PASSAGE_BYTES:
            yield start, end
            size = 0
        start, end, size = start if size else first, last, size + cost
    if size:
        yield start, end


def _sentences(text: str) -> Iterator[tuple[int, int]]:
    for sentence in _SENTENCE.finditer(text):
        start, end = sentence.start(), sentence.start() + len(sentence[0].rstrip())
        if len(sentence[0].encode()) <= PASSAGE_BYTES:
            yield start, end
        else:
            yield from (piece.span() for piece in _PIECE.finditer(text, start, end))
