"""Reads the JSON values in a file one at a time, so that a large export is never in memory whole.

The file may be JSON Lines, an array, or indented objects; in UTF-8 or UTF-16; or a zip with a `conversations.json`.
"""

import codecs
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any

import ijson

from chatsvc.archive.jsonl import numbered_lines, parse_line
from chatsvc.concurrency import cooperatively
from chatsvc.domain.validation import has_more_values

CHUNK_BYTES = 2**16
_CONVERSATIONS_IN_ZIP = re.compile(r"(.*/)?conversations(-[0-9]+)?\.json")


@dataclass(frozen=True)
class Document:
    """One value of a file, or what is wrong where one should be."""

    place: str  # such as "line 3"
    value: Any = None
    problem: str | None = None


@dataclass(frozen=True)
class Limits:
    """What a file may hold if it is read by a worker that has other requests to serve."""

    unpacked_bytes: int
    values: int  # in one document

    @property
    def too_many_values(self) -> str:
        """The problem of a document that passes the limit."""
        return f"it has more than {self.values} JSON values; use `chatsvc archive import` for it"


def read_documents(file: IO[bytes], limits: Limits | None = None) -> Iterator[Document]:
    """Yield each line, item or object. A bad line is one problem; in any other layout, a fault ends the file."""
    head = file.read(CHUNK_BYTES)
    if head.startswith(b"PK\x03\x04"):
        return _from_zip(file, limits)
    return _from_chunks(chain([head], iter(partial(file.read, CHUNK_BYTES), b"")), limits)


def _from_zip(file: IO[bytes], limits: Limits | None) -> Iterator[Document]:
    try:
        if not file.seekable():
            raise ValueError("a zip cannot be read from a pipe; name it as a file")
        with zipfile.ZipFile(file) as archive:
            members = [it for it in archive.infolist() if _CONVERSATIONS_IN_ZIP.fullmatch(it.filename)]
            if not members:
                raise ValueError("the zip has no conversations.json")
            if limits and sum(it.file_size for it in members) > limits.unpacked_bytes:
                raise ValueError(f"it unpacks to more than {limits.unpacked_bytes} bytes; use `chatsvc archive import`")
            for member in members:
                with archive.open(member) as content:
                    for found in _from_chunks(iter(partial(content.read, CHUNK_BYTES), b""), limits):
                        yield Document(f"{member.filename[-80:]}, {found.place}", found.value, found.problem)
    except ValueError as error:
        yield Document("the file", problem=str(error))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError):
        yield Document("the file", problem="the zip is damaged, cut short or encrypted")


def _from_chunks(chunks: Iterator[bytes], limits: Limits | None) -> Iterator[Document]:
    head = next(chunks, b"")
    if (encoding := json.detect_encoding(head)) != "utf-8":
        if encoding == "utf-8-sig":
            head = head.removeprefix(codecs.BOM_UTF8)
        else:
            chunks = codecs.iterencode(codecs.iterdecode(chain([head], chunks), encoding), "utf-8")
            head = b""
    try:
        head = head or next(chunks, b"")
        stream = _Stream(chain([head], chunks))
        first, second, *_ = [line for _, line in numbered_lines(head.splitlines())] + [b"", b""]
        if first.startswith(b"[") and not (first.endswith(b"]") and second.startswith((b"[", b"{"))):
            yield from _parsed_as_a_stream(stream, "item", limits)
        elif first.startswith(b"{") and not first.endswith(b"}") and second.startswith(b'"'):
            yield from _parsed_as_a_stream(stream, "", limits)
        else:
            yield from _lines(io.BufferedReader(stream), limits)
    except UnicodeDecodeError:
        yield Document("the file", problem=f"it begins as {encoding.upper()} does, but is not; save it as UTF-8")


def _lines(lines: Iterable[bytes], limits: Limits | None) -> Iterator[Document]:
    for number, line in numbered_lines(cooperatively(lines)):
        try:
            if limits and has_more_values(line, limits.values):
                raise ValueError(limits.too_many_values)
            yield Document(f"line {number}", parse_line(line))
        except ValueError as error:
            yield Document(f"line {number}", problem=str(error))


def _parsed_as_a_stream(stream: "_Stream", prefix: str, limits: Limits | None) -> Iterator[Document]:
    stream.limits, number = limits, 1
    try:
        for value in ijson.items(stream, prefix, multiple_values=not prefix, use_float=True):
            yield Document(f"item {number}", value)
            stream.separators, number = 0, number + 1
    except (ijson.JSONError, _TooManyValues) as error:
        # The parser's message goes on to quote the file.
        cause = str(error).removeprefix("b'").partition("\n")[0].partition("\\n")[0].rstrip(".")
        cause = "it is not UTF-8; save the file as UTF-8" if "UTF8" in cause else cause
        is_syntax = isinstance(error, ijson.JSONError) and "UTF-8" not in cause
        problem = f"it is not valid JSON: {cause}" if is_syntax else cause
        yield Document(f"item {number}", problem=f"{problem}. Nothing after it can be read")


class _TooManyValues(Exception):
    pass


class _Stream(io.RawIOBase):
    """A file over chunks of bytes. It lets other requests run between them, and counts what a parser would build."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = cooperatively(filter(None, chunks))
        self._rest = b""
        self.limits: Limits | None = None
        self.separators = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._rest or next(self._chunks, b"")
        chunk, self._rest = chunk[: len(buffer)], chunk[len(buffer) :]
        if self.limits:
            self.separators += sum(map(chunk.count, (b",", b"[", b"{")))
            if self.separators > self.limits.values:
                raise _TooManyValues(self.limits.too_many_values)
        buffer[: len(chunk)] = chunk
        return len(chunk)
