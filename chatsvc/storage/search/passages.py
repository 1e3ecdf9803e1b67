"""Splits long texts into the passages that can be quoted in a prompt."""

import re
from collections.abc import Iterator
from itertools import chain

from chatsvc.concurrency import cooperatively
from chatsvc.storage.search.analysis import analyse

PASSAGE_BYTES = 600
# No real passage has more. A few characters become a whole phrase when they are normalised.
MAX_TERM_CHARS = 1200
# A document's first two lines, if they are short, are a passage of their own: a title, or the names of columns.
_HEAD = re.compile(r"\s*\S.{0,300}(?:\n.{0,100})?(?=\n)")
_SENTENCE = re.compile(r"\S(?:[^.!?;。！？；\n]++|[.!?;](?!\s))*+.?")
# A sentence that is too long for a passage is cut between words, and not inside an identifier if possible.
_PIECE = re.compile(r"\S.{0,150}[!-~]{0,48}")


# A passage's start and end in its text, and its terms with spaces between.
IndexedPassage = tuple[int, int, str]


def index_passages(text: str) -> list[IndexedPassage]:
    """The passages of a document with their terms. This is slow, so do it outside any transaction."""
    head = found.end() if (found := _HEAD.match(text)) else 0
    spans = chain(
        [(0, head)] if head else [], ((head + start, head + end) for start, end in passage_spans(text[head:]))
    )
    return [(start, end, " ".join(analyse(text[start:end]))[:MAX_TERM_CHARS]) for start, end in cooperatively(spans)]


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
