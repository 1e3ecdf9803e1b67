"""Files that users upload."""

import hashlib
from dataclasses import dataclass
from datetime import datetime

FILE_ID = "file_[0-9a-f]{32}"
MAX_ATTACHMENTS = 10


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


@dataclass(frozen=True)
class FileContent:
    """A file's bytes as they were uploaded, and the form in which models get it."""

    original: bytes
    for_model: str  # a `data:` URL for an image, and the text of a document


def file_digest(name: str, data: bytes) -> str:
    """Identifies a file that a client sends again with every request."""
    return hashlib.sha256(name.encode() + b"\0" + hashlib.sha256(data).digest()).hexdigest()[:32]
