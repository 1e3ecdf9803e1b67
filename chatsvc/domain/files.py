"""Files that users upload."""

import hashlib
import re
import secrets
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

FILE_ID = "file_[0-9a-f]{32}"
MAX_ATTACHMENTS = 10
MAX_SCANS = 20  # of one PDF, that are kept as pictures
DOCX, XLSX, PPTX = (
    f"application/vnd.openxmlformats-officedocument.{it}"
    for it in ("wordprocessingml.document", "spreadsheetml.sheet", "presentationml.presentation")
)
MEDIA_TYPES = (*(f"image/{it}" for it in ("png", "jpeg", "webp", "gif", "heic")), "application/pdf", "text/plain")
MEDIA_TYPES += (DOCX, XLSX, PPTX)
_SECTION = re.compile(r"^\[(Page|Slide|Sheet) ([^\n]{1,100})\]$", re.MULTILINE)
_MAX_HEADER_CHARS = 600


class Scan(NamedTuple):
    """The picture of a scanned page."""

    page: int
    width: int
    height: int
    sent_bytes: int


@dataclass(frozen=True)
class Caveats:
    """Where the reading of a file is incomplete or a guess."""

    warnings: tuple[str, ...] = ()  # for the user
    guessed_charset: str | None = None
    scanned_pages: int = 0
    scans: tuple[Scan, ...] = ()  # of the first of those pages
    has_text: bool = True


@dataclass(frozen=True)
class File:
    """An upload, without its bytes. `media_type` is what it turned out to be, and not what the client said."""

    id: str
    user: str
    name: str
    media_type: str
    size: int
    created_at: datetime
    width: int | None = None  # of the image that models are sent, which is upright and may be scaled down
    height: int | None = None
    caveats: Caveats = Caveats()

    @property
    def warnings(self) -> tuple[str, ...]:
        """See `Caveats`, as for the next."""
        return self.caveats.warnings

    @property
    def guessed_charset(self) -> str | None:
        """The encoding that it was read in, if that is a guess."""
        return self.caveats.guessed_charset


@dataclass(frozen=True)
class FileContent:
    """A file's bytes as they were uploaded, and the form in which models get it."""

    original: bytes
    for_model: str  # a `data:` URL for an image, and the text of a document
    scans: Mapping[int, str] = field(default_factory=dict)  # the `data:` URL of each of `Caveats.scans`, by page


class Section(NamedTuple):
    """The page, slide or sheet that a passage is in. `heading` names it, and has a sheet's first row too."""

    heading: str = ""
    page: int | None = None


def scan_id(file_id: str, page: int) -> str:
    """What a prompt calls the picture of a scanned page."""
    return f"{file_id}#{page}"


def section_heading(kind: Literal["Page", "Slide", "Sheet"], name: int | str) -> str:
    """The line with which a section begins in a document's text."""
    return f"[{kind} {name}]"


class Sections:
    """Finds the section of any place in a document's text."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._headings = list(_SECTION.finditer(text)) if _SECTION.match(text) else []

    @property
    def starts(self) -> list[int]:
        """Where each section begins."""
        return [it.start() for it in self._headings]

    def at(self, offset: int) -> Section:
        """The section that this character is in. Its heading is empty if that is where it stands."""
        if not (count := bisect_right(self._headings, offset, key=re.Match.start)):
            return Section()
        found = self._headings[count - 1]
        page = int(found[2]) if found[1] != "Sheet" and re.fullmatch("[0-9]{1,9}", found[2]) else None
        header = self._text[found.end() + 1 : found.end() + _MAX_HEADER_CHARS].partition("\n")[0]
        heading = f"{found[0]}\n{header}" if found[1] == "Sheet" and offset > found.end() + 1 else found[0]
        return Section("" if offset == found.start() else heading, page)


def file_digest(name: str, data: bytes) -> str:
    """Identifies a file that a client sends again with every request."""
    return hashlib.sha256(name.encode() + b"\0" + hashlib.sha256(data).digest()).hexdigest()[:32]


def new_file_id() -> str:
    """An ID that nobody can guess."""
    return f"file_{secrets.token_hex(16)}"
