"""Reads files until its input ends. A file's type is decided by its bytes, and by its name only among kinds of text.

Each request is a line of JSON, followed by `size` bytes. Each answer is a line of JSON.
"""

import json
import os
import re
import resource
import sys
import warnings
from contextlib import suppress
from dataclasses import asdict, replace

from chatsvc.files.readers.reading import SECONDS, SUPPORTED, Reading, Refused, Request

MEMORY_BYTES = 1536 * 2**20
# A file that is named as one of these is meant to be looked at, so it is not read as text.
PICTURE_TYPES = ("png", "jpeg", "webp", "gif", "svg+xml", "bmp", "tiff", "heic", "heif", "avif")
_IMAGE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|....ftyp", re.DOTALL)
_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)
# A PDF's layout may add this many times as many spaces as its text may have characters.
MAX_PADDING = 4


def read(data: bytes, request: Request) -> Reading:
    """Raises Refused."""
    if (reading := _by_type(data, request)).picture:
        return reading
    text = reading.text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").strip("\n")
    request.require_within_limit(len(text) // (MAX_PADDING if reading.media_type == "application/pdf" else 1))
    if not (text.strip() and reading.has_text) and not reading.scans:
        raise Refused(
            "has only scanned pages; run OCR on it" if reading.scanned_pages else "has no text",
            "scanned" if reading.scanned_pages else "empty",
        )
    return replace(reading, text=text)


def _by_type(data: bytes, request: Request) -> Reading:
    """Each reader is imported only if it is needed, since its libraries take long to load."""
    claimed = request.claimed_type
    if _IMAGE.match(data):
        from chatsvc.files.readers.images import read_image

        if image := read_image(data, request):
            return image
    if data[:1024].lstrip().startswith(b"%PDF-") or (claimed == "application/pdf" and b"%PDF-" in data[:1024]):
        from chatsvc.files.readers.pdf import read_pdf

        return read_pdf(data, request)
    if data.startswith(b"PK\x03\x04"):
        from chatsvc.files.readers.office import read_office

        return read_office(data, request)
    _refuse_other_binaries(data, claimed)
    if claimed in ("text/html", "application/xhtml+xml") or (_HTML.match(data) and not claimed.startswith("text/")):
        from chatsvc.files.readers.markup import read_html

        return read_html(data, request)
    from chatsvc.files.readers.text import read_email, read_text

    return read_email(data, request) if claimed == "message/rfc822" else read_text(data, request.charset)


def _refuse_other_binaries(data: bytes, claimed: str) -> None:
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise Refused(
            "is an Office file that has a password or an old format; save it as DOCX, XLSX, PPTX or PDF", "old_format"
        )
    if data.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{\\rtf"):
        raise Refused("is RTF, which is not supported; save it as DOCX or PDF", "old_format")
    if claimed == "application/pdf":
        raise Refused("is named as a PDF, but is not one", "damaged")
    if claimed.removeprefix("image/") in PICTURE_TYPES:
        raise Refused(f"is not an image of a supported type; {SUPPORTED}", "type")


def _answer(data: bytes, request: Request) -> dict[str, object]:
    used = resource.getrusage(resource.RUSAGE_SELF)
    _limit(resource.RLIMIT_CPU, int(used.ru_utime + used.ru_stime) + SECONDS + 1)
    try:
        return asdict(read(data, request))
    except Refused as refusal:
        return {"refused": str(refusal), "cause": refusal.cause}
    except MemoryError:
        return {"refused": "takes too much memory to read", "cause": "too_large"}
    except LookupError as error:
        is_charset = "encoding" in str(error) and type(error) is LookupError
        return {"refused": "names an encoding that is not known" if is_charset else "is damaged or cut short"}
    except Exception:  # each library reports a broken file in its own way
        return {"refused": "is damaged or cut short"}


def _limit(kind: int, value: int) -> None:
    with suppress(ValueError, OSError):  # macOS takes no limit on memory
        resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def main() -> None:
    """Answer requests, each under limits of time and memory."""
    _limit(resource.RLIMIT_AS, MEMORY_BYTES)
    _limit(resource.RLIMIT_CORE, 0)
    warnings.simplefilter("ignore")
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing which a library prints is taken for an answer
    while line := sys.stdin.buffer.readline():
        fields = json.loads(line)
        data = sys.stdin.buffer.read(fields.pop("size"))
        print(json.dumps(_answer(data, Request(**fields))), file=answers, flush=True)


if __name__ == "__main__":
    main()
