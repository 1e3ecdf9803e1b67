"""The shop's orders. A real shop would have these in its database."""

from dataclasses import dataclass


@dataclass
class Order:
    customer: str
    item: str
    status: str


ORDERS = {
    "A-17": Order("customer", "Jasmine tea, 250 g", "delivered"),
    "A-18": Order("customer", "Glass teapot", "on its way"),
    "B-52": Order("another-customer", "Oolong tea, 100 g", "delivered"),
}
