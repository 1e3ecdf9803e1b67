"""Streams exports a batch at a time. No database connection is held while the client reads."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from functools import partial

from chatsvc.archive.records import (
    ARTICLE_FORMAT,
    KEY_FORMAT,
    MEMORY_FORMAT,
    UPLOAD_FORMAT,
    USAGE_FORMAT,
    VERSION,
    ArticleRecord,
    FileRecord,
    KeyRecord,
    LedgerRecord,
    MemoryRecord,
    SessionRecord,
    UploadRecord,
)
from chatsvc.concurrency import cooperatively
from chatsvc.domain.errors import NotFound
from chatsvc.domain.paging import iter_pages
from chatsvc.domain.parts import files_of, text_size, tool_transcript
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.storage.archive.backup import iter_rows, read_sessions
from chatsvc.storage.archive.queries import Filters
from chatsvc.storage.bulk import batches_of
from chatsvc.storage.stores import Stores

BATCH_TURNS = 500
CSV_COLUMNS: dict[str, Callable[[Turn], object]] = {
    "session_id": lambda turn: turn.session_id,
    "number": lambda turn: turn.number,
    "user": lambda turn: turn.user,
    "profile": lambda turn: turn.profile,
    "created_at": lambda turn: turn.created_at,
    "finished_at": lambda turn: turn.finished_at,
    "status": lambda turn: turn.status,
    "finish_reason": lambda turn: turn.finish_reason,
    "error": lambda turn: turn.error and turn.error.code,
    "message": lambda turn: turn.message,
    "reply": lambda turn: turn.reply,
    "rating": lambda turn: turn.feedback and turn.feedback.rating,
    "comment": lambda turn: turn.feedback and turn.feedback.comment,
    "model": lambda turn: turn.model,
    "prompt_tokens": lambda turn: turn.usage.prompt_tokens,
    "reply_tokens": lambda turn: turn.usage.reply_tokens,
    "cached_tokens": lambda turn: turn.usage.cached_tokens,
    "first_token_ms": lambda turn: turn.first_token_ms,
    "imported": lambda turn: turn.imported,
    "superseded_by": lambda turn: turn.superseded_by,
    "attachments": lambda turn: "\n".join(file.name for file in files_of(turn.content)),
    "tool_calls": lambda turn: tool_transcript(turn.content),
    "reasoning": lambda turn: "\n\n".join(it.text for it in turn.content if it.type == "reasoning"),
    "reasoning_tokens": lambda turn: turn.usage.reasoning_tokens,
    "author": lambda turn: turn.author,
    "cache_write_tokens": lambda turn: turn.usage.cache_write_tokens,
    "omitted_turns": lambda turn: turn.omitted and turn.omitted.turns,
    "profile_version": lambda turn: turn.profile_version,
}
# Excel spills a cell of more than 32,767 UTF-16 units into the next row.
CELL_UNITS = 32_700
CUT_MARK = "… [cut for Excel; the JSONL export has the whole text]"
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@＝＋－＠]")


def jsonl_lines(stores: Stores, filters: Filters, *, with_keys: bool) -> Iterator[bytes]:
    """Yield, in pieces, one line for each session that `filters` select.

    An export of everything, or of everything of one user's, then has the saved memories and the unused uploads. An
    export of everything ends with the articles, the ledger and, `with_keys`, the API keys.
    """
    written: set[str] = set()  # the IDs of files, which forks share
    for page in iter_pages(partial(stores.archive.sessions, filters), 200):
        for batch in _batches(page):
            for rows in cooperatively(read_sessions(stores.database, batch)):
                record = SessionRecord.from_rows(rows)
                session = next(it for it in batch if it.id == record.id)
                new = [it for it in record.used_file_ids if it not in written]
                yield from _line_in_pieces(record, _file_records(stores, session, new, written))
    if filters.given <= {"user"}:
        for memory in cooperatively(stores.memories.iter_all(filters.user)):
            line = MemoryRecord.from_row(asdict(memory), format=MEMORY_FORMAT, version=VERSION).model_dump_json()
            yield f"{line}\n".encode()
        for file in cooperatively(stores.files.iter_unused(filters.user)):
            with suppress(NotFound):
                own = {"format": UPLOAD_FORMAT, "version": VERSION, "user": file.user}
                upload = UploadRecord.from_row(own, file=FileRecord.from_file(file, stores.files.content(file)))
                yield f"{upload.model_dump_json()}\n".encode()
    if not filters.given:
        for name, article, updated_at in stores.articles.iter_all():
            own = {"format": ARTICLE_FORMAT, "version": VERSION, "collection": name, "updated_at": updated_at}
            yield f"{ArticleRecord.from_row(vars(article) | own).model_dump_json()}\n".encode()
        for row in iter_rows(stores.database, "api_keys") if with_keys else ():
            yield f"{KeyRecord.from_row(row, format=KEY_FORMAT, version=VERSION).model_dump_json()}\n".encode()
        for row in cooperatively(iter_rows(stores.database, "ledger")):
            yield f"{LedgerRecord.from_row(row, format=USAGE_FORMAT, version=VERSION).model_dump_json()}\n".encode()


def csv_lines(stores: Stores, filters: Filters) -> Iterator[bytes]:
    """Yield a header, and then one row for each turn that `filters` select, in a form that is safe to open in Excel."""
    # Without the byte order mark, Excel reads the file in the system's legacy encoding.
    yield _csv([list(CSV_COLUMNS)]).encode("utf-8-sig")
    for page in iter_pages(partial(stores.archive.turns, filters), BATCH_TURNS):
        for batch in batches_of(page, lambda turn: len(turn.message) + text_size(turn.content)):
            yield _csv(map(_row, batch)).encode()


def _file_records(stores: Stores, session: Session, file_ids: Iterable[str], written: set[str]) -> Iterator[FileRecord]:
    for file_id in cooperatively(file_ids):
        with suppress(NotFound):  # the session is being erased, and an import will refuse its line
            file = stores.files.get_attached(session, file_id)
            yield FileRecord.from_file(file, stores.files.content(file))
            written.add(file_id)


def _line_in_pieces(record: SessionRecord, files: Iterable[FileRecord]) -> Iterator[bytes]:
    """A long session is too much to encode without a pause, so its turns are added in batches, and then its files."""
    piece = record.model_dump_json(by_alias=True, exclude={"turns", "files"}).removesuffix("}") + ',"turns":['
    for index, batch in enumerate(
        batches_of(record.turns, lambda it: len(it.message + it.reply) + text_size(it.parts or ()))
    ):
        if index:
            yield piece.encode()
            piece = ","
        piece += ",".join(turn.model_dump_json(by_alias=True) for turn in batch)
    piece += '],"files":['
    for index, file in enumerate(files):
        yield f"{piece}{',' * bool(index)}{file.model_dump_json()}".encode()
        piece = ""
    yield f"{piece}]}}\n".encode()


def _batches(sessions: Sequence[Session]) -> Iterator[list[Session]]:
    batch, turns = list[Session](), 0
    for session in sessions:
        if batch and turns + session.turn_count > BATCH_TURNS:
            yield batch
            batch, turns = [], 0
        batch.append(session)
        turns += session.turn_count
    if batch:
        yield batch


def _csv(rows: Iterable[Sequence[object]]) -> str:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue()


def _row(turn: Turn) -> list[object]:
    return [_cell(value_of(turn)) for value_of in CSV_COLUMNS.values()]


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    if not isinstance(value, str):
        return value
    if 2 * len(value) > CELL_UNITS and len(units := value.encode("utf-16-le")) > 2 * CELL_UNITS:
        value = units[: 2 * CELL_UNITS].decode("utf-16-le", "ignore") + CUT_MARK
    return f"'{value}" if _FORMULA.match(value) else value
