"""The store for uploaded files. They are in SQL, so that backup, erasure and several machines need nothing more."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from chatsvc.concurrency import cooperatively
from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import FileInUse, NotFound, QuotaExceeded
from chatsvc.domain.files import FILE_ID, Caveats, File, FileContent, file_digest
from chatsvc.domain.parts import files_of, load_content
from chatsvc.domain.sessions import Erased, Session
from chatsvc.settings import Settings
from chatsvc.storage.bulk import Row
from chatsvc.storage.quotas import QuotaStore
from chatsvc.storage.search.passages import pack_document
from chatsvc.storage.sql.database import Conflict, Database
from chatsvc.storage.sql.schema import attachments, file_contents, files, is_usable, scans, sessions, turns

# Each file counts as at least this much of its owner's quota, so that tiny ones are not unlimited.
MIN_COUNTED_BYTES = 10_000

_CAVEATS = TypeAdapter(Caveats)
_is_attached = sa.exists().where(attachments.c.file_id == files.c.id)
_session_of_file = (
    sa.select(sessions.c.id)
    .join_from(attachments, sessions)
    .where(attachments.c.file_id == files.c.id, sessions.c.deleted_at.is_(None))
)


@dataclass(frozen=True)
class AttachedDocument:
    """An attached document, ready to be searched."""

    file_id: str
    name: str
    passages: bytes  # see `pack_document`


def no_such_file() -> NotFound:
    """The error for a file that does not exist or is not the caller's."""
    return NotFound("There is no such file.")


def content_row(file: File, content: FileContent) -> Row:
    """The row of `file_contents` for a file, with its scans. It is slow, so call it outside any transaction."""
    passages = None if file.width else pack_document(content.for_model)
    return {"file_id": file.id, "passages": passages, **vars(content)}


def insert_file(connection: sa.Connection, file: File, content: Row, expires_at: datetime) -> None:
    """Store a file, with what `content_row` gave. It expires unless a turn attaches it."""
    connection.execute(
        sa.insert(files).values(
            id=file.id,
            user_id=file.user,
            name=file.name,
            media_type=file.media_type,
            size=file.size,
            width=file.width,
            height=file.height,
            created_at=file.created_at,
            expires_at=expires_at,
            digest=file_digest(file.name, content["original"]),
            caveats=None if file.caveats == Caveats() else _CAVEATS.dump_json(file.caveats).decode(),
        )
    )
    connection.execute(sa.insert(file_contents), {name: it for name, it in content.items() if name != "scans"})
    for page, url in content["scans"].items():
        connection.execute(sa.insert(scans).values(file_id=file.id, page=page, url=url))


def attach_files(connection: sa.Connection, session_key: int, turn_rows: Iterable[Row]) -> None:
    """Record which files these new rows of `turns` use."""
    used = [(row["number"], file) for row in turn_rows for file in files_of(load_content(row["parts"], ""))]
    if not used:
        return
    rows = [{"session_key": session_key, "number": number, "file_id": file.file_id} for number, file in used]
    ids = {file.file_id for _, file in used}
    if connection.execute(sa.update(files).where(files.c.id.in_(ids)).values(expires_at=None)).rowcount < len(ids):
        raise no_such_file()  # it was erased in the meantime
    connection.execute(sa.insert(attachments), rows)
    if any(not file.is_image for _, file in used):
        connection.execute(sa.update(sessions).filter_by(key=session_key).values(has_documents=True))


def detach_one_file(connection: sa.Connection, session_key: int) -> Erased | None:
    """Take one file from a session that is being erased, and delete it unless another uses it. None if none is left."""
    if not (file_id := connection.scalar(sa.select(attachments.c.file_id).filter_by(session_key=session_key).limit(1))):
        return None
    return detach_file(connection, session_key, file_id)


def detach_file(connection: sa.Connection, session_key: int, file_id: str, number: int | None = None) -> Erased:
    """Take a file from one turn or from all of a session's, and delete it unless another turn uses it."""
    # Without this lock, two sessions that are erased together could each leave the file to the other.
    connection.execute(sa.select(files.c.id).filter_by(id=file_id).with_for_update())
    uses = sa.delete(attachments).filter_by(session_key=session_key, file_id=file_id)
    connection.execute(uses.filter_by(number=number) if number else uses)
    return Erased(files=connection.execute(sa.delete(files).filter_by(id=file_id).where(~_is_attached)).rowcount)


class FileStore:
    """A user has the files that their sessions use, and their unused uploads until those expire."""

    def __init__(self, database: Database, quotas: QuotaStore, settings: Settings, clock: Clock) -> None:
        self._database = database
        self._quotas = quotas
        self._quota_bytes = settings.limits.user_file_bytes
        self._keep_unused = timedelta(hours=settings.sessions.unused_file_hours)
        self._clock = clock

    def require_room(self, user: str, size: int) -> None:
        """Raise QuotaExceeded if the user has no room for a file of this size."""
        with self._database.read() as connection:
            self._require_room(connection, user, size)

    def add(self, file: File, content: FileContent) -> None:
        """Store an upload. Raises QuotaExceeded."""
        row = content_row(file, content)
        with self._database.write() as connection:
            self._quotas.lock(connection, f"files {file.user}")
            self._require_room(connection, file.user, file.size)
            insert_file(connection, file, row, self._clock() + self._keep_unused)

    def restore(self, file: File, content: FileContent) -> None:
        """Store an exported file, unless it is here already. Raises Conflict if its ID is another user's."""
        row = content_row(file, content)
        with self._database.write() as connection:
            self._quotas.lock(connection, f"files {file.user}")
            if (owner := connection.scalar(sa.select(files.c.user_id).filter_by(id=file.id))) is None:
                insert_file(connection, file, row, self._clock() + self._keep_unused)
            elif owner != file.user:
                raise Conflict

    def get_owned(self, user: str, file_id: str) -> File:
        """One of the user's own files. Another user's raises the same NotFound as one that does not exist."""
        return self._one(file_id, self._is_held_by(user))

    def find_same(self, user: str, name: str, data: bytes) -> File | None:
        """One of the user's files that has this name and these bytes, if there is one."""
        query = sa.select(files).where(files.c.digest == file_digest(name, data), self._is_held_by(user))
        with self._database.read() as connection:
            row = connection.execute(query.order_by(files.c.created_at).limit(1)).first()
        return _file(row) if row else None

    def get_attached(self, session: Session, file_id: str) -> File:
        """A file that one of the session's turns uses. Raises NotFound."""
        return self._one(file_id, _is_attached.where(attachments.c.session_key == session.key))

    def owner_of(self, file_id: str) -> str | None:
        """The user whose file this is, if it exists."""
        with self._database.read() as connection:
            owner: str | None = connection.scalar(sa.select(files.c.user_id).filter_by(id=file_id))
        return owner

    def iter_unused(self, user: str | None) -> Iterator[File]:
        """Yield the uploads that no turn has attached yet: one user's, or everyone's."""
        return self._iter(files.c.expires_at > self._clock(), files.c.user_id == user if user else sa.true())

    def iter_owned(self, user: str) -> Iterator[File]:
        """Yield the files that a user can download."""
        return self._iter(self._is_held_by(user))

    def _iter(self, *conditions: sa.ColumnElement[bool]) -> Iterator[File]:
        query, last = sa.select(files).where(*conditions).order_by(files.c.id).limit(200), ""
        while True:
            with self._database.read() as connection:
                if not (rows := connection.execute(query.where(files.c.id > last)).all()):
                    return
            yield from map(_file, rows)
            last = rows[-1].id

    def content(self, file: File) -> FileContent:
        """A file's bytes, and its form for models. Raises NotFound."""
        query = sa.select(*file_contents.c["original", "for_model"]).filter_by(file_id=file.id)
        with self._database.read() as connection:
            if row := connection.execute(query).first():
                pages = connection.execute(sa.select(*scans.c["page", "url"]).filter_by(file_id=file.id))
                return FileContent(row.original, row.for_model, {it.page: it.url for it in pages})
        raise no_such_file()

    def for_model(self, file_ids: Collection[str]) -> dict[str, str]:
        """The form for models of each of these files or scans. Raises NotFound if one has been erased."""
        found = {}
        for file_id in cooperatively(file_ids):
            whole, _, page = file_id.partition("#")
            query = sa.select(scans.c.url).filter_by(page=int(page)) if page else sa.select(file_contents.c.for_model)
            with self._database.read() as connection:
                text = connection.scalar(query.filter_by(file_id=whole))
            if text is None:
                raise no_such_file()
            found[file_id] = text
        return found

    def recent_documents(self, session: Session, before: int, limit: int) -> list[str]:
        """The IDs of the documents that the session's usable turns below number `before` attached, newest first."""
        its_turn = (turns.c.session_key == attachments.c.session_key) & (turns.c.number == attachments.c.number)
        query = sa.select(files.c.id).join_from(attachments, files).join(turns, its_turn)
        query = query.where(attachments.c.session_key == session.key, attachments.c.number < before)
        query = query.where(is_usable, files.c.width.is_(None)).order_by(attachments.c.number.desc(), files.c.id)
        with self._database.read() as connection:
            return list(connection.scalars(query.limit(limit)))

    def document(self, file_id: str) -> AttachedDocument:
        """A document's passages. Raises NotFound."""
        query = sa.select(files.c.name, file_contents.c.passages).join_from(files, file_contents)
        with self._database.read() as connection:
            if row := connection.execute(query.where(files.c.id == file_id)).first():
                return AttachedDocument(file_id, row.name, row.passages)
        raise no_such_file()

    def delete(self, file: File) -> None:
        """Delete an upload that no turn uses. Raises FileInUse otherwise."""
        if self._delete_unused(files.c.id == file.id):
            return
        with self._database.read() as connection:
            if session_id := connection.scalar(_session_of_file.where(files.c.id == file.id).limit(1)):
                message = f"The session {session_id} uses this file, which goes when the last such session is deleted."
                raise FileInUse(message, session_id=session_id)

    def delete_unused_of(self, user: str) -> int:
        """Delete all of a user's files that no turn uses, and return how many there were."""
        return self._delete_unused(files.c.user_id == user)

    def delete_expired(self, limit: int | None) -> None:
        """Delete up to `limit` of the uploads that were never used, and whose time is up."""
        self._delete_unused(files.c.expires_at <= self._clock(), limit)

    def _delete_unused(self, condition: sa.ColumnElement[bool], limit: int | None = None) -> int:
        """Each file is its own transaction, since files are large."""
        is_unused = files.c.expires_at.is_not(None)
        with self._database.read() as connection:
            found = connection.scalars(sa.select(files.c.id).where(condition, is_unused).limit(limit)).all()
        deleted = 0
        for file_id in cooperatively(found):
            with self._database.write() as connection:
                deleted += connection.execute(sa.delete(files).where(files.c.id == file_id, is_unused)).rowcount
        return deleted

    def _is_held_by(self, user: str) -> sa.ColumnElement[bool]:
        return (files.c.user_id == user) & ((files.c.expires_at > self._clock()) | _session_of_file.exists())

    def _require_room(self, connection: sa.Connection, user: str, size: int) -> None:
        counted = sa.case((files.c.size > MIN_COUNTED_BYTES, files.c.size), else_=MIN_COUNTED_BYTES)
        used = connection.scalar(sa.select(sa.func.sum(counted)).where(self._is_held_by(user))) or 0
        if used + size > self._quota_bytes:
            raise QuotaExceeded(
                f"Your files take {used} of the {self._quota_bytes} bytes allowed, so there is no room for {size} "
                "more. Delete unused files, or sessions that have files."
            )

    def _one(self, file_id: str, condition: sa.ColumnElement[bool]) -> File:
        if re.fullmatch(FILE_ID, file_id):
            with self._database.read() as connection:
                if row := connection.execute(sa.select(files).where(files.c.id == file_id, condition)).first():
                    return _file(row)
        raise no_such_file()


def _file(row: Any) -> File:
    caveats = _CAVEATS.validate_json(row.caveats) if row.caveats else Caveats()
    size = row.width, row.height
    return File(row.id, row.user_id, row.name, row.media_type, row.size, row.created_at, *size, caveats)
