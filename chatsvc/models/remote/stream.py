"""Parses a model server's answer into pieces of text and a finish reason."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import orjson

from chatsvc.domain.errors import ModelError
from chatsvc.domain.turns import FinishReason, Usage
from chatsvc.http_client import HttpResponse
from chatsvc.models.backend import Finish
from chatsvc.models.remote.errors import ErrorResponse, RetryableModelError
from chatsvc.models.remote.server import MAX_DOCUMENT_BYTES

DONE = "[DONE]"
_FINISH_REASONS: dict[str, FinishReason] = {"length": "length", "content_filter": "content_filter"}
_FAILURE_REASONS = ("error", "abort", "insufficient_system_resource")


def read_completion(response: HttpResponse) -> Iterator[str | Finish]:
    """Yield the reply's text as it arrives, and then a Finish. Raises ModelError if the reply breaks off."""
    reason = usage = None
    is_stream = "json" not in response.headers.get("content-type", "")
    for data in _event_data(response.blocks()) if is_stream else [response.text(MAX_DOCUMENT_BYTES).strip()]:
        if data == DONE:
            response.skip_end()
            break
        if not data:
            continue
        try:
            chunk = _parse_json(data)
            if chunk.get("error") or chunk.get("error_code") or chunk.get("object") == "error":
                raise ErrorResponse.parse(200, data).to_error()
            usage = (_usage(chunk) or usage) if chunk.get("usage") else usage
            choice = (chunk.get("choices") or [{}])[0]
            reason = choice.get("finish_reason") or reason
            delta = choice.get("delta") or choice.get("message") or {}
            text = "" + (delta.get("content") or choice.get("text") or "")
        except (ValueError, TypeError, AttributeError, LookupError):
            raise RetryableModelError("The model server sent something that is not a completion chunk.") from None
        if text or delta.get("reasoning") or delta.get("reasoning_content"):
            yield text
    if not reason or reason in _FAILURE_REASONS:
        raise RetryableModelError("The model server's stream ended before the reply was finished.")
    yield Finish(_FINISH_REASONS.get(str(reason), "stop"), usage)


def _event_data(blocks: Iterable[bytes]) -> Iterator[str]:
    """Yield the data of each server-sent event. Lines are split as bytes, since a block can end inside a character."""
    unfinished = b""
    for block in chain(blocks, [b"\n"]):
        *lines, unfinished = (unfinished + block).split(b"\n")
        if len(unfinished) > MAX_DOCUMENT_BYTES:
            raise ModelError("The model server sent an event that is too large.")
        for line in lines:
            if line.startswith(b"data:"):
                yield line[5:].decode(errors="replace").strip()
            elif line.startswith(b"error:"):
                yield json.dumps({"error": line[6:].decode(errors="replace").strip()})


def _parse_json(data: str) -> Any:
    try:
        return orjson.loads(data)
    except ValueError:
        return json.loads(data)  # slower, but it accepts half a surrogate pair, whose other half is in the next chunk


def _usage(chunk: dict[str, Any]) -> Usage | None:
    usage = chunk["usage"]
    cached = (
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        or usage.get("prompt_cache_hit_tokens")
        or (chunk.get("timings") or {}).get("cache_n")
    )
    counts = [int(count or 0) for count in (usage.get("prompt_tokens"), usage.get("completion_tokens"), cached)]
    # Some servers report zeros or absurd figures. Our own count is used then.
    return Usage(*counts) if counts[0] and all(0 <= count < 10**8 for count in counts) else None
