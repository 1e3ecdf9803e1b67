"""Tokens that were used for some purpose, and what they cost."""

from dataclasses import dataclass
from typing import Literal

from chatsvc.domain.turns import Usage

Purpose = Literal["turn", "summary", "title", "embedding", "replay"]


@dataclass(frozen=True)
class Spending:
    """An entry for the ledger. `cost` is at the prices of the moment, and is None if the model has none."""

    profile: str
    model: str
    purpose: Purpose
    usage: Usage
    cost: float | None
