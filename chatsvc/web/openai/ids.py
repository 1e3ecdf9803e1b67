"""The IDs of responses and items. Each holds its session's ID and its turn's number, so none needs to be stored."""

import re
from typing import NamedTuple

from chatsvc.domain.errors import NotFound
from chatsvc.domain.parts import TextKind
from chatsvc.domain.text import digest
from chatsvc.domain.turns import Turn
from chatsvc.web.adapter.answers import Answer


class AnswerPlace(NamedTuple):
    """Where a response is in the record."""

    session_id: str
    number: int
    first_step: int


def answer_name(answer: Answer) -> str:
    """What follows the prefix in the ID of a response or a chat completion."""
    step = f"-{answer.first_step}" if answer.first_step > 1 else ""
    return f"{answer.turn.session_id}_{answer.turn.number}{step}"


def parse_response_id(response_id: str) -> AnswerPlace:
    """Raises NotFound if it cannot be the ID of a response."""
    if found := re.fullmatch(r"resp_(.+)_([0-9]{1,9})(?:-([1-9][0-9]{0,3}))?", response_id):
        return AnswerPlace(found[1], int(found[2]), int(found[3] or 1))
    raise no_such_response()


def no_such_response() -> NotFound:
    """The error for a response that does not exist, has been deleted or is not the caller's."""
    return NotFound("There is no such response.")


def message_item_id(turn: Turn) -> str:
    """The ID of the user's message."""
    return f"msg_{turn.session_id}_{turn.number}_user"


def text_item_id(turn: Turn, kind: TextKind, step: int, earlier: int) -> str:
    """The ID of a text that follows `earlier` ones of its kind within its step."""
    name = "assistant" if (kind, step, earlier) == ("text", 1, 0) else f"{kind}-{step}-{earlier}"
    return f"{'rs' if kind == 'reasoning' else 'msg'}_{turn.session_id}_{turn.number}_{name}"


def call_item_id(turn: Turn, call_id: str, *, is_output: bool = False) -> str:
    """The ID of a call, or of its output."""
    return f"{'fco' if is_output else 'fc'}_{turn.session_id}_{turn.number}_{digest(call_id)[:10]}"


def parse_item_id(item_id: str) -> tuple[str, int]:
    """The session's ID and the turn's number in an item's ID. Raises NotFound."""
    if found := re.fullmatch(r"(?:msg|rs|fc|fco)_(.+)_([0-9]{1,9})_[a-z0-9-]+", item_id[:255]):
        return found[1], int(found[2])
    raise no_such_item()


def no_such_item() -> NotFound:
    """The error for an item that does not exist or is not the caller's."""
    return NotFound("There is no such item.")
