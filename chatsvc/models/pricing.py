"""Puts a price on the tokens that a model has used."""

from chatsvc.domain.spending import Purpose, Spending
from chatsvc.domain.turns import Usage
from chatsvc.models.hosted import HostedModel
from chatsvc.settings import ModelSettings


def spending(
    model: ModelSettings, hosted: HostedModel | None, profile: str, purpose: Purpose, usage: Usage
) -> Spending:
    """The ledger's entry, at the price in the settings, or else at that in the table of hosted models."""
    price = model.price or hosted
    return Spending(profile, model.name or "", purpose, usage, price.cost(usage) if price else None)


def describe_price(model: ModelSettings, hosted: HostedModel | None) -> str:
    """The price in words, with where it came from."""
    if not (price := model.price or (hosted and hosted.price)):
        return "not known; set price to have costs counted"
    rates = ", ".join(f"{name} {rate:g}" for name, rate in price.model_dump(exclude_none=True).items())
    source = "from the settings" if model.price else "in US dollars, from the table of hosted models"
    return f"{rates} for a million tokens, {source}"
