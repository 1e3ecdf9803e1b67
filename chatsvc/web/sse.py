"""Writes server-sent events."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from flask import Response

HEARTBEAT = ": keep-alive\n\n"
END = "data: [DONE]\n\n"
# JSON allows these characters unescaped, but some clients take them for the end of a line.
_LINE_BREAKS = {0x85: r"\u0085", 0x2028: r"\u2028", 0x2029: r"\u2029"}
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def event(data: Mapping[str, Any], name: str | None = None, event_id: int | str | None = None) -> str:
    """One event, with `data` as JSON."""
    text = _encode(data)
    head = ("" if event_id is None else f"id: {event_id}\n") + (f"event: {name}\n" if name else "")
    return f"{head}data: {text if text.isascii() else text.translate(_LINE_BREAKS)}\n\n"


def stream(events: Iterable[str], headers: Mapping[str, str] | None = None) -> Response:
    """A response that sends each event as soon as it is produced."""
    # nginx holds a response back, and other proxies compress it in blocks, unless they are told not to.
    unbuffered = {"X-Accel-Buffering": "no", "Cache-Control": "no-store, no-transform"}
    return Response(events, mimetype="text/event-stream", headers=unbuffered | dict(headers or {}))
