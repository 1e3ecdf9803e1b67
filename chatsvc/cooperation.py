"""A gevent worker runs one thing at a time, so long loops must pause for its streams and leases.

That includes loops of queries: one that is answered at once never waits, and so never gives way.
"""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

SLICE_SECONDS = 0.005


def cooperatively(items: Iterable[T]) -> Iterator[T]:
    resumed_at = time.monotonic()
    for item in items:
        if time.monotonic() - resumed_at > SLICE_SECONDS:
            time.sleep(0.001)
            resumed_at = time.monotonic()
        yield item
