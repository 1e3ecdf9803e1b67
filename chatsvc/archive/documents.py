"""Reads the JSON values in a file one at a time, so that a large export is never in memory whole.

The file may be JSON Lines, an array, or indented objects; in UTF-8 or UTF-16; or a zip with a `conversations.json`.
"""

import codecs
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from typing import IO, Any

from chatsvc.concurrency import cooperatively
from chatsvc.domain.validation import has_more_values

CHUNK_BYTES = 2**16
_CONVERSATIONS_IN_ZIP = re.compile(r"(.*/)?conversations(-[0-9]+)?\.json")
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_UNINDENTED_LINE = re.compile(r"\n(?=[^\s}\]])")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_NOT_UTF8 = "it is not UTF-8; save the file as UTF-8"
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class FileValue:
    """One value of a file, or what is wrong where one should be."""

    place: str  # such as "line 3"
    value: Any = None
    problem: str | None = None
    array: int = 0  # the line on which its array begins, if it is an item of one


@dataclass(frozen=True)
class Limits:
    """What a file may hold if it is read by a worker that has other requests to serve."""

    unpacked_bytes: int
    values: int  # in one document


def read_documents(file: IO[bytes], limits: Limits | None = None) -> Iterator[FileValue]:
    """Yield each line, item or object. After a syntax error, reading goes on at the next line that is not indented."""
    head = file.read(CHUNK_BYTES)
    if head.startswith(b"PK\x03\x04"):
        return _from_zip(file, limits)
    return _from_chunks(chain([head], iter(partial(file.read, CHUNK_BYTES), b"")), limits)


def _from_zip(file: IO[bytes], limits: Limits | None) -> Iterator[FileValue]:
    try:
        if not file.seekable():
            raise ValueError("a zip cannot be read from a pipe; name it as a file")
        with zipfile.ZipFile(file) as archive:
            members = [it for it in archive.infolist() if _CONVERSATIONS_IN_ZIP.fullmatch(it.filename)]
            if not members:
                raise ValueError(f"the zip has no conversations.json{_advice(archive.namelist())}")
            if limits and sum(it.file_size for it in members) > limits.unpacked_bytes:
                raise ValueError(f"it unpacks to more than {limits.unpacked_bytes} bytes; use `chatsvc archive import`")
            for member in members:
                with archive.open(member) as content:
                    for found in _from_chunks(iter(partial(content.read, CHUNK_BYTES), b""), limits):
                        yield replace(found, place=f"{member.filename[-80:]}, {found.place}")
    except ValueError as error:
        yield FileValue("the file", problem=str(error))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError):
        yield FileValue("the file", problem="the zip is damaged, cut short or encrypted")


def _advice(names: Sequence[str]) -> str:
    if inner := sorted(
        (it for it in names if it.lower().endswith(".zip")), key=lambda it: "conversation" not in it.lower()
    ):
        return f", but it has another zip, {inner[0][-200:]}. Unpack it, and import that one"
    is_takeout = any(name.endswith(("MyActivity.json", "MyActivity.html")) for name in names)
    return ". It is from Google Takeout, which has no conversations, but only single prompts" if is_takeout else ""


def _from_chunks(chunks: Iterator[bytes], limits: Limits | None) -> Iterator[FileValue]:
    encoding = json.detect_encoding(head := next(chunks, b""))
    reader = _Reader(codecs.iterdecode(chain([head], chunks), encoding, "surrogateescape"), limits)
    try:
        while first := reader.peek():
            place = f"line {reader.line}"
            try:
                yield from _items(reader) if first == "[" else [reader.read(place)]
            except _Unreadable as error:
                yield FileValue(place, problem=str(error))
    except UnicodeDecodeError:
        yield FileValue("the file", problem=f"it begins as {encoding.upper()} does, but is not; save it as UTF-8")


def _items(reader: "_Reader") -> Iterator[FileValue]:
    line = reader.line
    reader.take("[")
    if line > 1 and reader.peek() == "]":  # an empty export is `[]`, but a line among others should hold something
        yield FileValue(f"line {line}", [])
    for number in count(1):
        place = f"item {number}" if line == 1 else f"line {line}, item {number}"
        if reader.take("]"):
            return
        try:
            yield replace(reader.read(place), array=line)
        except _Unreadable as error:
            yield FileValue(place, problem=f"{error}. The rest of its array cannot be read", array=line)
            return
        if not reader.take(",") and reader.peek() != "]":
            yield FileValue(f"after {place}", problem="it is not valid JSON: a comma or a ] is missing", array=line)
            reader.skip()
            return


class _Unreadable(Exception):
    pass


class _Reader:
    """Parses one value at a time from text that comes in pieces, and lets other requests run between them."""

    def __init__(self, pieces: Iterator[str], limits: Limits | None) -> None:
        self._pieces = cooperatively(pieces)
        self._limits = limits
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while True:
            found = _NOT_SPACE.search(self._text, self._at)
            self._advance(found.start() if found else len(self._text))
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        """Step over this character, if it comes next."""
        if is_next := self.peek() == character:
            self._at += 1
        return is_next

    def read(self, place: str) -> FileValue:
        """The next value. If it cannot be parsed, this skips it and raises _Unreadable."""
        self.peek()
        try:
            value, end = self._parse()
        except UnicodeDecodeError:
            raise
        except ValueError as error:
            self.skip()
            raise _Unreadable(error) from None
        is_undecoded = _UNDECODED_BYTE.search(self._text, self._at, end)
        self._advance(end)
        return FileValue(place, problem=_NOT_UTF8) if is_undecoded else FileValue(place, value)

    def skip(self) -> None:
        """Go to the next line that is not indented."""
        while not (found := _UNINDENTED_LINE.search(self._text, self._at)):
            self._advance(max(self._at, len(self._text) - 1))
            if not self._grow():
                self._advance(len(self._text))
                return
        self._advance(found.end())

    def _parse(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise ValueError("it is not valid JSON, or is nested too deeply") from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or len(self._text) - error.pos < len("\\ud83d\\ude00")
                if may_go_on:
                    self._require_few_values(len(self._text))
                if not (may_go_on and self._grow()):
                    if _UNDECODED_BYTE.match(self._text, error.pos):
                        raise ValueError(_NOT_UTF8) from None
                    line = self.line + self._text.count("\n", self._at, error.pos)
                    where = f"its character {error.pos - self._at + 1}" if line == self.line else f"line {line}"
                    raise ValueError(f"it is not valid JSON: {error.msg.removesuffix(' at')} at {where}") from None
            else:
                self._require_few_values(end)
                return value, end

    def _require_few_values(self, end: int) -> None:
        if (limits := self._limits) and has_more_values(
            self._text[self._at : end].encode(errors="replace"), limits.values
        ):
            raise ValueError(f"it has more than {limits.values} JSON values; use `chatsvc archive import` for it")

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _grow(self) -> bool:
        """Double the unread text, so that a long value is parsed only a few times. Returns False at the file's end."""
        pieces, added = [self._text[self._at :]], 0
        while added <= len(pieces[0]) and (piece := next(self._pieces, "")):
            pieces.append(piece)
            added += len(piece)
        if added:
            self._text, self._at = "".join(pieces), 0
        return bool(added)
