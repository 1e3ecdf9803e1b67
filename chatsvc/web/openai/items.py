"""Converts a turn into OpenAI's items: one for the user's message and one for the reply."""

import re
from typing import Any

from chatsvc.domain.errors import NotFound
from chatsvc.domain.turns import Turn

Item = dict[str, Any]


def user_item(turn: Turn) -> Item:
    """The item for a turn's message."""
    return _item(turn, "user", "completed", [{"type": "input_text", "text": turn.message}])


def reply_item(turn: Turn) -> Item:
    """The item for a turn's reply."""
    whole = turn.status == "completed" and turn.finish_reason in ("stop", None)
    status = "in_progress" if turn.is_under_way else "completed" if whole else "incomplete"
    return _item(turn, "assistant", status, [output_text(turn.reply)])


def output_text(text: str) -> Item:
    """The content part that holds the text of a reply."""
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def items_of(turn: Turn) -> list[Item]:
    """A turn's items in its conversation. A turn that later prompts leave out, such as a failed one, has none."""
    return [user_item(turn), *([reply_item(turn)] if turn.reply else [])] if turn.usable else []


def notice_field(turn: Turn) -> dict[str, str]:
    """The extra field that says why a turn has no reply, if it has such a notice."""
    return {"notice": turn.notice} if turn.notice else {}


def item_list(items: list[Item], *, has_more: bool = False) -> dict[str, Any]:
    """A page of items, in OpenAI's list format."""
    first, last = (items[0]["id"], items[-1]["id"]) if items else ("", "")
    return {"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": has_more}


def turn_number(session_id: str, item_id: str) -> int:
    """The number of the turn that an item's ID refers to. Raises NotFound."""
    if found := re.fullmatch(rf"msg_{re.escape(session_id)}_([0-9]{{1,9}})_(user|assistant)", item_id):
        return int(found[1])
    raise NotFound("There is no such item.")


def _item(turn: Turn, role: str, status: str, content: list[Item]) -> Item:
    item_id = f"msg_{turn.session_id}_{turn.number}_{role}"
    return {"id": item_id, "type": "message", "role": role, "status": status, "content": content}
