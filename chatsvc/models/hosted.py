"""Looks models up in the table of hosted models, which the package `genai-prices` maintains."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from chatsvc.domain.turns import Usage
from chatsvc.settings import ModelSettings
from chatsvc.settings.schema import Price
from chatsvc.settings.servers import ServerSettings

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

_PRICE_FIELDS = {
    "prompt": "input_mtok",
    "cached": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "reply": "output_mtok",
}


@dataclass(frozen=True)
class HostedModel:
    """One entry of the table. Its prices are in US dollars."""

    provider: "Provider"
    entry: "ModelInfo"
    is_direct: bool  # the server is the provider's own

    @property
    def price(self) -> Price:
        """Today's price, for a prompt that is not long enough to cost extra."""
        prices = self.entry.get_prices(datetime.now(UTC))
        listed = {ours: getattr(prices, theirs) for ours, theirs in _PRICE_FIELDS.items()}
        return Price(**{name: float(getattr(it, "base", it)) for name, it in listed.items() if it is not None})

    def cost(self, usage: Usage) -> float:
        """What one request costs now, with any surcharge for its length and any discount for the hour."""
        import genai_prices

        plain, cached, written = usage.prompt_shares
        counts = genai_prices.Usage(
            input_tokens=plain + cached + written,
            cache_read_tokens=cached,
            cache_write_tokens=written,
            output_tokens=usage.reply_tokens,
        )
        return float(self.entry.calc_price(counts, self.provider).total_price)


def find_hosted(model: ModelSettings, known: ServerSettings) -> HostedModel | None:
    """The model's entry, if its server is a provider's, or if its name is of a kind that only its maker can run."""
    for name, provider_id, url in _lookups(model, known):
        from genai_prices.data_snapshot import get_snapshot  # it takes a second, which a local model need not wait for

        with suppress(LookupError):
            return HostedModel(*get_snapshot().find_provider_model(name, None, provider_id, url), is_direct=bool(url))
    return None


def maker_of(model: ModelSettings, known: ServerSettings) -> str | None:
    """The provider who alone can run a model of this name, whichever gateway it is reached through."""
    return next((maker for maker, pattern in known.hosted_only.items() if pattern.search(_bare_name(model))), None)


def _lookups(model: ModelSettings, known: ServerSettings) -> Iterator[tuple[str, str | None, str | None]]:
    if not (model.base_url and model.name):
        return
    url = urlsplit(model.base_url)
    if re.search(r"\.[a-z]+$", url.hostname or ""):
        yield model.name, None, f"https://{url.hostname}{url.path}"
    if maker := maker_of(model, known):
        yield _bare_name(model), maker, None


def _bare_name(model: ModelSettings) -> str:
    """Gateways put the provider before the name, as in `anthropic/claude-sonnet-5`."""
    return (model.name or "").rpartition("/")[2]
