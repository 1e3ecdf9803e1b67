"""Paging by cursor. A cursor holds the sort key of the last row, so it stays valid as rows come and go."""

import base64
import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.paging import Page, PageRequest
from chatsvc.storage.sql.schema import UtcDateTime

T = TypeVar("T")


def fetch_page(
    connection: sa.Connection,
    query: sa.Select[*tuple[Any, ...]],
    order: Sequence[sa.Column[Any]],
    request: PageRequest,
    build: Callable[[Any], T],
    ranks: Sequence[sa.ColumnElement[bool]] = (),
) -> Page[T]:
    """Run `query` for one page, and turn each row into an item with `build`.

    The columns of `order` must together be unique, and each must be an integer or a time. `ranks` are conditions that
    exclude each other: all the rows that meet the first come before any that meet the second.
    """
    start, after = _decode(request.cursor, order) if request.cursor else (0, None)
    query = query.order_by(*(column.desc() if request.descending else column for column in order))
    rows: list[tuple[int, Any]] = []
    for rank, part in enumerate([query.where(condition) for condition in ranks] or [query]):
        if rank == start and after:
            key, last = sa.tuple_(*order), sa.tuple_(*after)
            part = part.where(key < last if request.descending else key > last)
        if rank >= start and (wanted := request.limit + 1 - len(rows)):
            rows += ((rank, row) for row in cooperatively(connection.execute(part.limit(wanted))))
    cursor = None
    if len(rows) > request.limit:
        rank, row = rows[-2]
        cursor = cursor_after(*(row._mapping[column] for column in order), *([rank] if rank else []))
    return Page([build(row) for _, row in rows[: request.limit]], cursor)


def cursor_after(*values: int | datetime) -> str:
    """The cursor of the page that follows the row with this sort key."""
    return base64.urlsafe_b64encode(json.dumps(values, default=datetime.isoformat).encode()).decode().rstrip("=")


def _decode(cursor: str, order: Sequence[sa.Column[Any]]) -> tuple[int, list[sa.BindParameter[Any]]]:
    """The rank and the sort key in a cursor. The rank comes last, and is left out if it is 0."""
    try:
        values = list(json.loads(base64.urlsafe_b64decode(cursor + "==")))
        rank = int(values.pop()) if len(values) > len(order) else 0
        return rank, [_to_parameter(value, column) for value, column in zip(values, order, strict=True)]
    except (ValueError, TypeError, OverflowError):
        raise InvalidRequest("cursor: not a cursor that this list gave out.") from None


def _to_parameter(value: Any, column: sa.Column[Any]) -> sa.BindParameter[Any]:
    if isinstance(column.type, UtcDateTime):
        return sa.literal(datetime.fromisoformat(value).astimezone(UTC), UtcDateTime)
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError
    return sa.literal(value, sa.BigInteger)
