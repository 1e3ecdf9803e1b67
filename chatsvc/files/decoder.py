"""Has files read by a separate process, so that one which is slow, huge or crashes a parser harms no worker."""

import codecs
import json
import mimetypes
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from pydantic import TypeAdapter

from chatsvc.domain.errors import InvalidFile, InvalidRequest
from chatsvc.domain.text import repair_text
from chatsvc.files import readers
from chatsvc.files.readers.reading import SECONDS, Reading, Request
from chatsvc.logs import log
from chatsvc.settings.schema import LimitSettings

_READING = TypeAdapter(Reading)


class Decoder:
    """Reads one file at a time. Its process serves all of them until it is closed, so give it only one owner's."""

    def __init__(self, limits: LimitSettings, max_scans: int = 0) -> None:
        self._request = Request("", None, limits.image_pixels, limits.document_chars, max_scans)
        self._process: subprocess.Popen[bytes] | None = None

    def read(self, name: str, data: bytes, claimed_type: str | None = None, charset: str | None = None) -> Reading:
        """Raises InvalidFile, or InvalidRequest for a `charset` that is not known."""
        if not data:
            raise InvalidFile("file: it is empty.", "empty")
        if charset:
            require_charset(charset)
        claimed = mimetypes.guess_type(f"/{name}")[0] or claimed_type or ""
        answer = self._ask(replace(self._request, claimed_type=claimed[:100], charset=charset), data)
        if "refused" in answer:
            raise InvalidFile(f"file: it {answer['refused']}.", answer.get("cause", "damaged"))
        answer |= {name: repair_text(answer[name]) for name in ("text", "title")}
        return _READING.validate_python(answer | {"warnings": list(map(repair_text, answer["warnings"]))})

    def close(self) -> None:
        """End its process."""
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(BrokenPipeError), process:
                pass

    def _ask(self, request: Request, data: bytes) -> dict[str, Any]:
        process = self._process = self._process or _start()
        assert process.stdin
        assert process.stdout
        timer, began, line = threading.Timer(SECONDS, process.kill), time.monotonic(), b""
        timer.start()
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(asdict(request) | {"size": len(data)}).encode() + b"\n" + data)
                process.stdin.flush()
                line = process.stdout.readline()
        finally:
            timer.cancel()
        if line.endswith(b"\n"):
            return dict(json.loads(line))
        self.close()
        if time.monotonic() - began >= SECONDS:
            raise InvalidFile(f"file: it could not be read within {SECONDS} seconds.", "too_large")
        log.warning("decoder_crashed", status=process.returncode)
        raise InvalidFile("file: it is damaged, or takes too much time or memory to read.")


def require_charset(charset: str) -> None:
    """Raise InvalidRequest unless this names an encoding of text."""
    try:
        b"    ".decode(codecs.lookup(charset).name, "ignore")
    except (LookupError, ValueError):
        raise InvalidRequest(
            "charset: it is not the name of an encoding, such as utf-8, gbk or windows-1252."
        ) from None


def _start() -> "subprocess.Popen[bytes]":
    """The parsers read strangers' files, so they are not given the service's secrets."""
    environment = {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_"))}
    # A thread for each core would reserve more address space than the process may have.
    environment |= {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", readers.__name__]
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
