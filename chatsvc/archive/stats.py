"""Statistics by day, profile or user."""

from collections import Counter, defaultdict
from dataclasses import dataclass, fields
from datetime import datetime
from zoneinfo import ZoneInfo

from chatsvc.cooperation import cooperatively
from chatsvc.storage.filters import Filters
from chatsvc.storage.stores import Stores
from chatsvc.storage.tallies import BUCKET_SECONDS, Grouping, tallies


@dataclass(frozen=True)
class Figures:
    key: str | None
    turns: int
    imported: int
    failed: int
    cancelled: int
    cut_off: int
    prompt_tokens: int
    reply_tokens: int
    cached_tokens: int
    summary_tokens: int
    rated_up: int
    rated_down: int
    cached_share: float | None
    mean_first_token_ms: int | None

    @classmethod
    def of(cls, key: str | None, sums: Counter[str]) -> "Figures":
        return cls(
            key,
            **{field.name: sums[field.name] for field in fields(cls) if field.type is int},
            cached_share=round(sums["cached_tokens"] / sums["prompt_tokens"], 4) if sums["prompt_tokens"] else None,
            mean_first_token_ms=round(sums["first_token_ms"] / sums["timed"]) if sums["timed"] else None,
        )


@dataclass(frozen=True)
class Stats:
    by: Grouping
    total: Figures
    items: list[Figures]


def gather(stores: Stores, filters: Filters, by: Grouping, zone: ZoneInfo) -> Stats:
    """Days come in order; profiles and users come busiest first."""
    stores.turns.interrupt_lapsed_if_any()
    groups, total = defaultdict[str, Counter[str]](Counter), Counter[str]()
    for key, sums in cooperatively(tallies(stores.database, stores.finder, filters, by)):
        groups[str(datetime.fromtimestamp(key * BUCKET_SECONDS, zone).date()) if by == "day" else key].update(sums)
        total.update(sums)
    order = sorted(groups, key=lambda key: (0 if by == "day" else -groups[key]["turns"], key))
    return Stats(by, Figures.of(None, total), [Figures.of(key, groups[key]) for key in order])
