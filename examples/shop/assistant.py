"""The assistant: its tools and its hook."""

import re
from pathlib import Path

from chatsvc import ChatSvc, HookCall, Replace, ToolContext, ToolError
from examples.shop.data import ORDERS, Order

CARD_NUMBER = re.compile(r"(?<!\d)\d(?:[ -]?\d){12,18}(?!\d)")

chat = ChatSvc(config=Path(__file__).with_name("chatsvc.toml"))


def own_order(number: str, context: ToolContext) -> Order:
    order = ORDERS.get(number)
    if not order or order.customer != context.user:
        raise ToolError(f"This customer has no order {number}.")
    return order


@chat.tool(idempotent=True)
def look_up_order(number: str, context: ToolContext) -> dict[str, str]:
    """Gives the item and the status of one of the customer's orders, such as A-17."""
    order = own_order(number, context)
    return {"item": order.item, "status": order.status}


@chat.tool(approval="user")
def refund(number: str, context: ToolContext) -> str:
    """Refunds an order that has been delivered."""
    order = own_order(number, context)
    if order.status != "delivered":
        raise ToolError(f"Order {number} is {order.status}, so it cannot be refunded.")
    order.status = "refunded"
    return f"Order {number} is refunded."


@chat.before_turn
def hide_cards(call: HookCall) -> Replace:
    return Replace(CARD_NUMBER.sub("[card number]", call.text))
