"""Streams the archive out, a batch at a time. No connection is held while the reader takes its time."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial

from chatsvc.archive.records import SessionRecord
from chatsvc.cooperation import cooperatively
from chatsvc.domain import Session, Turn
from chatsvc.storage.backup import read_sessions
from chatsvc.storage.filters import Filters
from chatsvc.storage.paging import pages
from chatsvc.storage.stores import Stores

TURNS_AT_A_TIME = 500
CSV_COLUMNS = (
    *("session_id", "number", "user", "profile", "created_at", "finished_at", "status", "finish_reason", "error"),
    *("message", "reply", "rating", "comment", "model", "prompt_tokens", "reply_tokens", "cached_tokens"),
    *("first_token_ms", "imported", "superseded_by"),
)
# Excel spills a cell of more than 32,767 UTF-16 units into the next row.
CELL_UNITS = 32_700
CUT_MARK = "… [cut for Excel; the JSONL export has the whole text]"
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@＝＋－＠]")


def jsonl_lines(stores: Stores, filters: Filters) -> Iterator[bytes]:
    for page in pages(partial(stores.finder.sessions, filters), 200):
        for batch in _batches(page):
            for rows in cooperatively(read_sessions(stores.database, batch)):
                yield SessionRecord.from_rows(rows).model_dump_json().encode() + b"\n"


def csv_lines(stores: Stores, filters: Filters) -> Iterator[bytes]:
    # Without the byte order mark, Excel reads the file in the system's legacy encoding.
    yield _csv([CSV_COLUMNS]).encode("utf-8-sig")
    for page in cooperatively(pages(partial(stores.finder.turns, filters), TURNS_AT_A_TIME)):
        yield _csv(map(_row, page)).encode()


def _batches(sessions: Sequence[Session]) -> Iterator[list[Session]]:
    batch, turns = list[Session](), 0
    for session in sessions:
        if batch and turns + session.turn_count > TURNS_AT_A_TIME:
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
    values = vars(turn) | vars(turn.usage) | (vars(turn.feedback) if turn.feedback else {})
    values["error"] = turn.error and turn.error.code
    return [_cell(values.get(name)) for name in CSV_COLUMNS]


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    if not isinstance(value, str):
        return value
    if 2 * len(value) > CELL_UNITS and len(units := value.encode("utf-16-le")) > 2 * CELL_UNITS:
        value = units[: 2 * CELL_UNITS].decode("utf-16-le", "ignore") + CUT_MARK
    return f"'{value}" if _FORMULA.match(value) else value
