"""Splits texts into the passages that can be quoted in a prompt, and packs those with their keywords for storage."""

import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chatsvc.concurrency import cooperatively
from chatsvc.storage.search.keywords import KEYWORD_BYTES, keywords
from chatsvc.storage.search.stemming import detect_language
from chatsvc.storage.search.words import UNSPACED

PASSAGE_BYTES = 600
# No real passage has more. A few characters become a whole phrase when they are normalised.
MAX_KEYWORDS, MAX_CHUNK_KEYWORDS = 500, 2500
# A document's first two lines, if they are short, are a passage of their own: a title, or the names of columns.
_HEAD = re.compile(r"\s*\S.{0,300}(?:\n.{0,100})?(?=\n)")
_SENTENCE = re.compile(r"\S(?:[^.!?;。！？；\n]++|[.!?;](?!\s))*+.?")
# A sentence that is too long for a passage is cut between words, and not inside an identifier if possible.
_PIECE = re.compile(rf"\S.{{0,150}}[^\s{UNSPACED}]{{0,48}}")

# Packed passages are their count and language, then one of these for each, and then all their keywords.
SPAN = np.dtype([("side", "u1"), ("start", "<u4"), ("end", "<u4"), ("length", "<u2")])
_HEADER, _SPAN = struct.Struct("<I2s"), struct.Struct("<BIIH")


class Passages(NamedTuple):
    """The passages of several turns or documents. A span's `length` is the number of its keywords."""

    counts: NDArray[np.int64]  # how many of the spans belong to each turn or document
    spans: NDArray[np.void]
    keywords: NDArray[np.uint32]
    languages: frozenset[str]


def pack_turn(sides: Sequence[str], language: str | None) -> bytes:
    """The passages of a turn's texts. A span's `side` is the position of its text among them."""
    return _pack(((side, *span) for side, text in enumerate(sides) for span in passage_spans(text)), sides, language)


def pack_document(text: str) -> bytes:
    """The passages of a document. This is slow, so do it outside any transaction."""
    head = found.end() if (found := _HEAD.match(text)) else 0
    rest = ((0, head + start, head + end) for start, end in passage_spans(text[head:]))
    return _pack(chain([(0, 0, head)] if head else [], rest), [text], detect_language(text))


def pack_chunks(title: str, chunks: Sequence[str]) -> bytes:
    """A passage for each chunk of an article, in which the title counts twice. This is slow too."""
    language = detect_language("\n".join([title, *chunks[:10]]))
    of_title = 2 * keywords(title, language)
    words = [(of_title + keywords(it, language))[: MAX_CHUNK_KEYWORDS * KEYWORD_BYTES] for it in cooperatively(chunks)]
    return _joined([_SPAN.pack(0, 0, 0, len(it) // KEYWORD_BYTES) for it in words], words, language)


def unpack(packed: Iterable[bytes]) -> Passages:
    """Read what the functions above wrote."""
    counts, spans, words, languages = [], [], [], set()
    for data in packed:
        count, language = _HEADER.unpack_from(data)
        end = _HEADER.size + count * _SPAN.size
        counts.append(count)
        spans.append(data[_HEADER.size : end])
        words.append(data[end:])
        languages.add(language.decode())
    return Passages(
        np.array(counts, np.int64),
        np.frombuffer(b"".join(spans), SPAN),
        np.frombuffer(b"".join(words), "<u4"),
        frozenset(languages - {"en"}),
    )


def passage_spans(text: str, max_bytes: int = PASSAGE_BYTES) -> Iterator[tuple[int, int]]:
    """Group sentences into passages. Size is measured in bytes, which track tokens better than characters do."""
    start = end = size = 0
    for first, last in cooperatively(_sentences(text)):
        cost = len(text[first:last].encode())
        if size and size + cost > max_bytes:
            yield start, end
            size = 0
        start, end, size = start if size else first, last, size + cost
    if size:
        yield start, end


def _pack(spans: Iterable[tuple[int, int, int]], sides: Sequence[str], language: str | None) -> bytes:
    heads, words = [], []
    for side, start, end in cooperatively(spans):
        words.append(keywords(sides[side][start:end], language)[: MAX_KEYWORDS * KEYWORD_BYTES])
        heads.append(_SPAN.pack(side, start, end, len(words[-1]) // KEYWORD_BYTES))
    return _joined(heads, words, language)


def _joined(heads: Sequence[bytes], words: Sequence[bytes], language: str | None) -> bytes:
    return b"".join([_HEADER.pack(len(heads), (language or "en").encode()), *heads, *words])


def _sentences(text: str) -> Iterator[tuple[int, int]]:
    for sentence in _SENTENCE.finditer(text):
        start, end = sentence.start(), sentence.start() + len(sentence[0].rstrip())
        if len(sentence[0].encode()) <= PASSAGE_BYTES:
            yield start, end
        else:
            yield from (piece.span() for piece in _PIECE.finditer(text, start, end))
