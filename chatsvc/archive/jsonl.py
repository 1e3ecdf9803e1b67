"""Reads JSON Lines as people save them: with or without a byte order mark, CRLF or blank lines."""

import codecs
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import from_json


def numbered_lines(lines: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield each line that is not blank, with its number in the file."""
    for number, line in enumerate(lines, 1):
        if content := line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, content


def parse_line(line: bytes) -> Any:
    """Parse one line. Raises ValueError, saying what is wrong with it."""
    try:
        return from_json(line.decode(), allow_inf_nan=False)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8; save the file as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {str(error).replace('line 1 ', '')}") from None
