"""Puts a step's tool calls together from the deltas of a chat stream, with the fields that must go back with them."""

import json
from dataclasses import dataclass, field
from typing import Any

from chatsvc.domain.errors import ModelError
from chatsvc.domain.messages import REASONING_DETAILS
from chatsvc.domain.parts import as_text
from chatsvc.models.backend import MAX_STEP_DATA_CHARS, RequestedCall
from chatsvc.models.remote.answers import require_few_calls
from chatsvc.models.remote.sse import parse_json

_REASONING_FIELDS = ("reasoning_content", "reasoning")
THINKING_CHUNK = "thinking_chunk"  # reasoning that came as a part of the content, as Mistral's does, and goes back so


@dataclass
class _OpenCall:
    id: str
    index: int | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)


class CallCollector:
    """Takes each delta of one answer. No call is whole before the stream ends, even if its arguments parse."""

    def __init__(self) -> None:
        self._calls: list[_OpenCall] = []
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[dict[str, Any]] | None = None
        self._chars = 0

    def add(self, delta: dict[str, Any]) -> None:
        """Take one delta, or the whole message of an answer that is not streamed."""
        if name := next((it for it in _REASONING_FIELDS if isinstance(delta.get(it), str)), None):
            self._reasoning.setdefault(name, []).append(delta[name])
        if isinstance(details := delta.get(REASONING_DETAILS), list):
            self._count(details)
            self._add_details(details)
        if pieces := delta.get("tool_calls"):
            self._count(pieces)
            for piece in pieces:
                self._add_piece(piece)

    def add_thinking(self, text: str) -> None:
        """Take a piece of reasoning that was a part of the content."""
        self._reasoning.setdefault(THINKING_CHUNK, []).append(text)

    @property
    def calls(self) -> tuple[RequestedCall, ...]:
        """The calls, in the order that they began. One that the server has sent again must not run twice."""
        distinct: dict[object, RequestedCall] = {}
        for position, call in enumerate(self._calls):
            arguments = "".join(call.arguments)
            label = call.id or (("position", position) if call.index is None else ("index", call.index))
            identity = (label, call.name, json.dumps(_parsed(call), sort_keys=True))
            if call.name or arguments:
                distinct.setdefault(identity, RequestedCall(call.name, arguments, {"id": call.id})).fields.update(
                    call.fields
                )
        return tuple(distinct.values())

    @property
    def fields(self) -> dict[str, Any]:
        """The reasoning, under the name that the server gave it. OpenRouter's details stand for the plain text too."""
        if self._details is not None:
            return {REASONING_DETAILS: self._details}
        return {name: "".join(pieces) for name, pieces in self._reasoning.items()}

    def _add_piece(self, piece: dict[str, Any]) -> None:
        function = piece.get("function") or {}
        name, given = str(function.get("name") or ""), function.get("arguments")
        arguments = "" if given is None else as_text(given)
        call_id, index = str(piece.get("id") or ""), piece.get("index")
        call = self._find(call_id, index, name)
        if call and name and (name != call.name or arguments.strip()) and _is_whole(call):
            if name == call.name and _parsed(call) == {}:
                call.arguments.clear()  # they only stood in for the real ones
            else:
                call_id, call = call_id or call.id, None  # another call, or a repeat, under the same ID or index
        if not call:
            require_few_calls(len(self._calls) + 1)
            self._calls.append(call := _OpenCall(call_id, index))
        call.name = call.name or name
        call.arguments.append(arguments)
        if piece.get("extra_content"):  # Gemini's thought signature
            call.fields["extra_content"] = piece["extra_content"]

    def _find(self, call_id: str, index: int | None, name: str) -> _OpenCall | None:
        """Match by ID, else by index, else take the latest. Servers leave either out, and repeat either."""
        matching = [it for it in self._calls if it.id == call_id] if call_id else self._calls
        if index is not None:
            # A known ID under a new index is a new call only if it brings a name, as a call's first delta does.
            matching = [it for it in matching if it.index == index] or (matching if call_id and not name else [])
        elif name and not call_id and matching and matching[-1].name:
            return None
        return matching[-1] if matching else None

    def _add_details(self, items: list[dict[str, Any]]) -> None:
        """Neighbouring pieces of text are one item, whose signature may come last and alone."""
        self._details = details = self._details or []
        for item in items:
            last = details[-1] if details else {}
            if item.get("type") == last.get("type") == "reasoning.text" and item.get("index") == last.get("index"):
                text = (last.get("text") or "") + (item.get("text") or "")
                last.update({name: value for name, value in item.items() if value}, text=text)
            else:
                details.append(dict(item))

    def _count(self, value: object) -> None:
        self._chars += len(str(value))
        if self._chars > MAX_STEP_DATA_CHARS:
            raise ModelError("The model server sent tool calls or reasoning details that are too large.")


def _parsed(call: _OpenCall) -> Any:
    """The arguments so far as JSON, or as text if they are not that."""
    text = "".join(call.arguments)
    value = parse_json(text.encode(errors="replace")) if text.strip() else {}
    return text if value is None else value


def _is_whole(call: _OpenCall) -> bool:
    """Whether the arguments so far are a complete object, which nothing more can belong to."""
    last = next((piece for piece in reversed(call.arguments) if piece.strip()), "")
    return last.rstrip().endswith("}") and isinstance(_parsed(call), dict)
