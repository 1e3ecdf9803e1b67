"""Parses a model server's answer into text, reasoning and a finish reason."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from chatsvc.domain.turns import FinishReason, Usage
from chatsvc.http_client import HttpResponse, NetworkError
from chatsvc.logs import log
from chatsvc.models.backend import Finish, ModelOutput, Reasoning
from chatsvc.models.remote.errors import ErrorResponse, RetryableModelError
from chatsvc.models.remote.sse import DONE, MAX_EVENT_BYTES, parse_json, read_json_events
from chatsvc.settings.servers import ServerSettings

_TEXT_PARTS = ("text", "output_text", "refusal")


def read_completion(response: HttpResponse, known: ServerSettings) -> Iterator[ModelOutput]:
    """Yield the output as it arrives, and then a Finish. Raises ModelError if it breaks off."""
    reason = usage = None
    has_text = reasoned = False
    for chunk in _chunks(response):
        if chunk == DONE:
            response.skip_end()
            reason = reason or ("stop" if has_text else None)
            break
        try:
            if chunk.get("error") or chunk.get("error_code") or chunk.get("object") == "error":
                raise ErrorResponse.parse(200, json.dumps(chunk)).to_error(known)
            if chunk.get("usage"):
                usage = _usage(chunk) or usage
                reasoned = bool((chunk["usage"].get("completion_tokens_details") or {}).get("reasoning_tokens"))
            choice = (chunk.get("choices") or [{}])[0]
            reason = choice.get("finish_reason") or reason
            reasoning, text = _reasoning_and_text(choice)
        except (ValueError, TypeError, AttributeError, LookupError):
            raise RetryableModelError("The model server sent something that is not a completion chunk.") from None
        if reasoning:
            yield Reasoning(reasoning)
        if text:
            has_text = True
            yield text
    yield Finish(_finish_reason(reason, known), usage, reasoned)


def _chunks(response: HttpResponse) -> Iterator[Any]:
    if "json" not in response.headers.get("content-type", ""):
        return read_json_events(_until_disconnected(response))
    return iter([parse_json(response.text(MAX_EVENT_BYTES).removeprefix("\ufeff").encode())])


def _until_disconnected(response: HttpResponse) -> Iterator[bytes]:
    """Some servers hang up without ending the body. The finish reason alone says whether the reply is whole."""
    with suppress(NetworkError):
        yield from response.blocks()


def _reasoning_and_text(choice: dict[str, Any]) -> tuple[str, str]:
    delta = choice.get("delta") or choice.get("message") or {}
    reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
    content = delta.get("content") or choice.get("text") or ""
    if isinstance(content, list):
        reasoning = reasoning or "".join(
            _part_text(it) for it in content if it.get("type") in ("thinking", "reasoning")
        )
        content = "".join(_part_text(it) for it in content if it.get("type") in _TEXT_PARTS)
    return str(reasoning), content + (delta.get("refusal") or "")


def _part_text(part: dict[str, Any]) -> str:
    """The text of a typed part. It is under `text` or under the type's name, and may itself be a list of parts."""
    value = part.get("text") or part.get(part["type"]) or ""
    return "".join(map(_part_text, value)) if isinstance(value, list) else "" + value


def _finish_reason(reported: object, known: ServerSettings) -> FinishReason:
    # Some servers add details after a colon, as in `content_filter: PROHIBITED_CONTENT`.
    name = str(reported).partition(":")[0].strip().lower()
    meaning = known.finish_reasons.get(name) if reported else "error"
    if meaning == "error":
        raise RetryableModelError("The model server's stream ended before the reply was finished.")
    if meaning is None:
        log.warning("unknown_finish_reason", reason=name[:48], advice="Add it to servers.finish_reasons.")
    return meaning or "stop"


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
