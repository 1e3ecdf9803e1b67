"""Statements written as SQL, for both databases, where that reads better than building them."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from chatsvc.storage.schema import CLOCKS, Instant

Clause = sa.TextClause | sa.Select[*tuple[Any, ...]]
# A statement for each database, and its values.
Statement = Mapping[str, Clause]
Step = tuple[Statement, Mapping[str, Any]]

_WORDS = {
    "postgresql": {"locking": "FOR NO KEY UPDATE", "terms": "string_to_array(:terms, ' ')"},
    "sqlite": {"locking": "", "terms": ":terms"},
}


def portable(sql: str) -> Statement:
    """`{clock}`, `{locking}` and `{terms}` stand for what differs, and `:now` is a time."""
    typed = [sa.bindparam("now", type_=Instant)] if ":now" in sql else []
    return {name: sa.text(sql.format(clock=CLOCKS[name], **words)).bindparams(*typed) for name, words in _WORDS.items()}


def everywhere(query: sa.Select[*tuple[Any, ...]]) -> Statement:
    return dict.fromkeys(_WORDS, query)
