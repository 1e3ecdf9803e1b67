"""The files that a request carries inside its messages."""

from collections.abc import Collection

from chatsvc.domain.errors import NotFound
from chatsvc.domain.files import File, scan_id
from chatsvc.domain.parts import FilePart
from chatsvc.domain.sent_messages import SentFile
from chatsvc.web.context import caller, service

MAX_FILES = 200


class RequestFiles:
    """Turns each into an upload; or if they are not to be `stored`, keeps them in memory as a `FileSource`."""

    def __init__(self, *, stored: bool = True) -> None:
        self._are_stored = stored
        self._service, self._caller = service(), caller()
        self._parts: dict[SentFile, FilePart] = {}
        self._held: dict[str, File] = {}
        self._for_model: dict[str, str] = {}

    def attach(self, sent: SentFile) -> FilePart:
        """The part for a file. Raises ValueError if it cannot be read, and the errors of an upload."""
        if sent not in self._parts:
            if len(self._parts) == MAX_FILES:
                raise ValueError(f"there are more than {MAX_FILES} files")
            file = self._find(sent.file_id) if sent.file_id else self._read(sent)
            self._parts[sent] = FilePart(file.id, file.name, file.media_type)
        return self._parts[sent]

    def get_owned(self, user: str, file_id: str) -> File:
        """See `FileSource`."""
        return self._held[file_id] if file_id in self._held else self._service.stores.files.get_owned(user, file_id)

    def for_model(self, file_ids: Collection[str]) -> dict[str, str]:
        """See `FileSource`."""
        held = {file_id: self._for_model[file_id] for file_id in file_ids if file_id in self._for_model}
        return held | self._service.stores.files.for_model(set(file_ids) - held.keys())

    def _find(self, file_id: str) -> File:
        try:
            return self._service.files.get(self._caller, file_id)
        except NotFound:
            raise NotFound("file_id: there is no such file. An upload that is not used expires.") from None

    def _read(self, sent: SentFile) -> File:
        if self._are_stored:
            return self._service.files.upload_once(self._caller, sent.name, *sent.read())
        file, content = self._service.files.read_unstored(self._caller, sent.name, *sent.read())
        self._held[file.id], self._for_model[file.id] = file, content.for_model
        self._for_model |= {scan_id(file.id, page): url for page, url in content.scans.items()}
        return file
