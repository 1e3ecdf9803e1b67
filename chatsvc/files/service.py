"""Operations on a user's own files."""

import re
from contextlib import closing

from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import RequestTooLarge
from chatsvc.domain.files import MAX_SCANS, Caveats, File, FileContent, Scan, new_file_id
from chatsvc.domain.text import repair_text
from chatsvc.files.decoder import Decoder
from chatsvc.limiter import CostlyRequestLimiter
from chatsvc.settings import Settings
from chatsvc.storage.stores import Stores

MAX_NAME_CHARS = 200
# Decoding an image can take most of a gigabyte, so a worker decodes only this many files at once.
DECODERS = 2
DECODER_WAIT_SECONDS = 30


class FileService:
    """Every method acts for a caller, and raises NotFound for a file that is not theirs."""

    def __init__(self, stores: Stores, settings: Settings) -> None:
        self._stores = stores
        self._limits = settings.limits
        self._decoders = CostlyRequestLimiter(1, DECODERS, "uploads", DECODER_WAIT_SECONDS, DECODER_WAIT_SECONDS)

    def upload(
        self, caller: Caller, name: str, data: bytes, claimed_type: str | None = None, charset: str | None = None
    ) -> File:
        """Store an image or a document. Raises InvalidFile, RequestTooLarge or QuotaExceeded."""
        self._require_size(data)
        self._stores.files.require_room(caller.user, len(data))
        with self._decoders.slot(caller.user):
            file, content = self._read(caller, name, data, claimed_type, charset)
            self._stores.files.add(file, content)
        return file

    def upload_once(self, caller: Caller, name: str, data: bytes, claimed_type: str) -> File:
        """Like `upload`, for a file that a client sends again with every request. It is stored the first time."""
        same = self._stores.files.find_same(caller.user, _clean_name(name), data)
        return same or self.upload(caller, name, data, claimed_type)

    def read_unstored(self, caller: Caller, name: str, data: bytes, claimed_type: str) -> tuple[File, FileContent]:
        """Like `upload`, but the file is only returned."""
        self._require_size(data)
        if not self._limits.user_file_bytes:
            self._stores.files.require_room(caller.user, len(data))
        with self._decoders.slot(caller.user):
            return self._read(caller, name, data, claimed_type)

    def too_large(self) -> RequestTooLarge:
        """The error for an upload that passes the limit."""
        return RequestTooLarge(f"file: it is larger than the limit of {self._limits.file_bytes} bytes.")

    def get(self, caller: Caller, file_id: str) -> File:
        """Read a file's description."""
        return self._stores.files.get_owned(caller.user, file_id)

    def download(self, caller: Caller, file_id: str) -> tuple[File, bytes]:
        """A file with its bytes, as they were uploaded."""
        file = self.get(caller, file_id)
        return file, self._stores.files.content(file).original

    def delete(self, caller: Caller, file_id: str) -> None:
        """Delete a file that no session uses. Raises FileInUse otherwise."""
        self._stores.files.delete(self.get(caller, file_id))

    def _require_size(self, data: bytes) -> None:
        if len(data) > self._limits.file_bytes:
            raise self.too_large()

    def _read(
        self, caller: Caller, name: str, data: bytes, claimed_type: str | None, charset: str | None = None
    ) -> tuple[File, FileContent]:
        name = _clean_name(name)
        with closing(Decoder(self._limits, MAX_SCANS)) as decoder:
            read = decoder.read(name, data, claimed_type, charset)
        scans = tuple(Scan(page, it.width, it.height, len(it.url)) for page, it in read.scans.items())
        file = File(
            id=new_file_id(),
            user=caller.user,
            name=name,
            media_type=read.media_type,
            size=len(data),
            created_at=self._stores.clock(),
            width=read.picture.width if read.picture else None,
            height=read.picture.height if read.picture else None,
            caveats=Caveats(tuple(read.warnings), read.guessed_charset, len(read.scanned_pages), scans, read.has_text),
        )
        urls = {page: it.url for page, it in read.scans.items()}
        return file, FileContent(data, read.picture.url if read.picture else read.text, urls)


def _clean_name(name: str) -> str:
    """A name without folders, control characters, or marks that reverse the text. A long one keeps its end."""
    last = re.split(r"[/\\]", repair_text(name))[-1]
    return (
        " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", " ", last).split())[-MAX_NAME_CHARS:]
        or "file"
    )
