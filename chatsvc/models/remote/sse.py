"""Reads server-sent events, as the HTML standard specifies them."""

import codecs
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import orjson

from chatsvc.domain.errors import ModelError

MAX_EVENT_BYTES = 4 * 2**20
DONE = "[DONE]"


def read_json_events(blocks: Iterable[bytes]) -> Iterator[list[Any]]:
    """For each block, yield the data of the events that it completes, parsed as JSON.

    That is DONE for OpenAI's end marker, and None if it is not JSON.
    """
    unparsed = bytearray()
    for lines in _lines(blocks):
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                # Some servers put no blank line between events, so a line that is whole does not wait for one.
                if not unparsed and (document := parse_json(line[5:])) is not None:
                    events.append(document)
                else:
                    unparsed += line[5:] + b"\n"
            elif not line and unparsed:
                events += [parse_json(bytes(unparsed))] if unparsed.strip() else []
                unparsed.clear()
            elif line.startswith(b"error:"):  # older versions of llama.cpp send this
                events.append({"error": line[6:].decode(errors="replace").strip()})
        yield events
        _check_size(len(unparsed))


def parse_json(data: bytes) -> Any:
    """Parse one event's data, as `read_json_events` describes."""
    try:
        return orjson.loads(data)
    except ValueError:
        pass
    # Python's own parser is slower, but accepts half a surrogate pair, whose other half is in the next event.
    with suppress(ValueError, RecursionError):
        return json.loads(data.decode(errors="replace"))
    return DONE if data.strip() == DONE.encode() else None


def _lines(blocks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Split at CRLF, LF or CR, and end with a blank line. It works on bytes, as a block can end mid-character."""
    unfinished, after_cr, is_first = b"", False, True
    for block in chain(blocks, [b"\n\n\n"]):
        if after_cr:
            block = block.removeprefix(b"\n")
        after_cr = block.endswith(b"\r")
        lines = (unfinished + block).splitlines()
        unfinished = lines.pop() if lines and not block.endswith((b"\r", b"\n")) else b""
        _check_size(len(unfinished))
        if is_first and lines:
            lines[0], is_first = lines[0].removeprefix(codecs.BOM_UTF8), False
        yield lines


def _check_size(size: int) -> None:
    if size > MAX_EVENT_BYTES:
        raise ModelError("The model server sent an event that is too large.")
