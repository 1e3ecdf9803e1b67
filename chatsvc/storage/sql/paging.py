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
) -> Page[T]:
    """Run `query` for one page, and turn each row into an item with `build`.

    The columns of `order` must together be unique, and each must be an integer or a time.
    """
    if request.cursor:
        key, last = sa.tuple_(*order), sa.tuple_(*_decode(request.cursor, order))
        query = query.where(key < last if request.descending else key > last)
    query = query.order_by(*(column.desc() if request.descending else column for column in order))
    rows = list(cooperatively(connection.execute(query.limit(request.limit + 1))))
    more = len(rows) > request.limit
    cursor = cursor_after(*(rows[-2]._mapping[column] for column in order)) if more else None
    return Page([build(row) for row in rows[: request.limit]], cursor)


def cursor_after(*values: int | datetime) -> str:
    """The cursor of the page that follows the row with this sort key."""
    return base64.urlsafe_b64encode(json.dumps(values, default=datetime.isoformat).encode()).decode().rstrip("=")


def _decode(cursor: str, order: Sequence[sa.Column[Any]]) -> list[sa.BindParameter[Any]]:
    try:
        values = json.loads(base64.urlsafe_b64decode(cursor + "=="))
        return [_to_parameter(value, column) for value, column in zip(values, order, strict=True)]
    except (ValueError, TypeError, OverflowError):
        raise InvalidRequest("cursor: not a cursor that this list gave out.") from None


def _to_parameter(value: Any, column: sa.Column[Any]) -> sa.BindParameter[Any]:
    if isinstance(column.type, UtcDateTime):
        return sa.literal(datetime.fromisoformat(value).astimezone(UTC), UtcDateTime)
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError
    return sa.literal(value, sa.BigInteger)
