"""The shop's orders and its FAQ. A real shop would have these in its database."""

from dataclasses import dataclass


@dataclass
class Order:
    customer: str
    item: str
    status: str


@dataclass(frozen=True)
class Article:
    id: str
    title: str
    keywords: tuple[str, ...]
    text: str


ORDERS = {
    "A-17": Order("customer", "Jasmine tea, 250 g", "delivered"),
    "A-18": Order("customer", "Glass teapot", "on its way"),
    "B-52": Order("another-customer", "Oolong tea, 100 g", "delivered"),
}
FAQ = [
    Article("delivery", "Delivery", ("deliver", "shipping"), "We deliver within three working days."),
    Article("returns", "Returns", ("return", "send back"), "You can return unopened goods within 30 days."),
]
