"""Lists that are read a page at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class PageRequest:
    """Which page to read. `cursor` is the `next_cursor` of the page before, or None for the first page."""

    limit: int = 50
    cursor: str | None = None
    descending: bool = False


@dataclass(frozen=True)
class Page(Generic[T]):
    """One page of a list. `next_cursor` is None on the last one."""

    items: Sequence[T]
    next_cursor: str | None


def iter_pages(fetch: Callable[[PageRequest], Page[T]], size: int) -> Iterator[Sequence[T]]:
    """Yield the items of every page in ascending order, fetching each page only when it is needed."""
    page = fetch(PageRequest(size))
    yield page.items
    while page.next_cursor:
        page = fetch(PageRequest(size, page.next_cursor))
        yield page.items
