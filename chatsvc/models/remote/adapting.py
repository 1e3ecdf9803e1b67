"""Puts into a request's body the values that a server has insisted on."""

from collections.abc import Sequence
from typing import Any

from chatsvc.settings.servers import Adaptation


def adapted(body: dict[str, Any], adaptations: Sequence[Adaptation]) -> dict[str, Any]:
    """A copy of `body` with all that the adaptations set."""
    for adaptation in adaptations:
        for path, value in adaptation.set.items():
            body = _with_value(body, path.split("."), value)
        if "messages" in body:
            body = body | {"messages": [_adapted_message(it, adaptation) for it in body["messages"]]}
    return body


def _adapted_message(message: dict[str, Any], adaptation: Adaptation) -> dict[str, Any]:
    if message["role"] != "assistant":
        return message
    message = message | {name: value for name, value in adaptation.set_on_replies.items() if not message.get(name)}
    if "tool_calls" not in message:
        return message
    calls = [adaptation.set_on_each_call | call for call in message["tool_calls"]]
    return adaptation.set_on_calls | message | {"tool_calls": calls}


def _with_value(document: dict[str, Any], path: Sequence[str], value: object) -> dict[str, Any]:
    """A copy of `document` with `value` at `path`. It is unchanged if the objects on the way there do not exist."""
    name, *rest = path
    if not rest:
        return document | {name: value}
    inner = document.get(name)
    return document | {name: _with_value(inner, rest, value)} if isinstance(inner, dict) else document
