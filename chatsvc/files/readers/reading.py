"""What every reader is asked, and what it answers."""

from dataclasses import dataclass, field

from chatsvc.domain.errors import FileFault

SECONDS = 20
SUPPORTED = "images (PNG, JPEG, WebP, GIF, HEIC), PDF, DOCX, XLSX, PPTX, HTML, e-mail and text files are supported"


class Refused(Exception):
    """The file cannot be used. The message says why, in words that follow "it"."""

    def __init__(self, message: str, cause: FileFault) -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True)
class Request:
    """One file to read. `claimed_type` goes by its name, and `charset` is the caller's word for its encoding."""

    claimed_type: str
    charset: str | None
    max_pixels: int
    max_chars: int
    max_scans: int  # how many scanned pages to give as images

    def require_within_limit(self, chars: int) -> None:
        """Raise Refused for a document that has this many characters, if that is too many."""
        if chars > self.max_chars:
            raise Refused(f"has more than {self.max_chars} characters of text, which is the limit", "too_large")


@dataclass(frozen=True)
class Picture:
    """An image in the form that models are sent."""

    url: str
    width: int
    height: int


@dataclass(frozen=True)
class Reading:
    """A file as a model can be given it: a `picture`, or else `text`."""

    media_type: str
    text: str = ""
    picture: Picture | None = None
    title: str = ""  # if the document has one of its own
    warnings: list[str] = field(default_factory=list)  # for the user, where the reading is incomplete or a guess
    guessed_charset: str | None = None
    scanned_pages: list[int] = field(default_factory=list)
    scans: dict[int, Picture] = field(default_factory=dict)  # of the first of those pages
    has_text: bool = True  # besides the names of its pages, and what is stamped on scans
