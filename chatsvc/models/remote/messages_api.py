"""Anthropic's Messages API: the body of a request, and the output in its answer."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from chatsvc.domain.errors import ModelError
from chatsvc.domain.messages import THINKING_BLOCKS, Message
from chatsvc.domain.parts import as_text
from chatsvc.domain.turns import Usage
from chatsvc.http_client import HttpResponse
from chatsvc.models.backend import (
    MAX_STEP_DATA_CHARS,
    CompletionRequest,
    Finish,
    ModelOutput,
    Reasoning,
    RequestedCall,
)
from chatsvc.models.remote.answers import CAUGHT_UP, documents, finish_reason, plausible_usage, require_few_calls
from chatsvc.models.remote.caching import CacheHints
from chatsvc.models.remote.errors import ErrorResponse, RetryableModelError
from chatsvc.settings.servers import ServerSettings

Block = dict[str, Any]

_THINKING = ("thinking", "redacted_thinking")
# For each kind of delta, its field. A block's own field has the same name.
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


def request_body(request: CompletionRequest, cache: CacheHints) -> dict[str, Any]:
    """All the parameters but the model and the cap. The API has no temperature and no `top_p`."""
    sampling = request.sampling
    system, messages = list[Block](), list[dict[str, Any]]()
    for index, message in enumerate(request.messages):
        *blocks, last = list(_blocks(message, request.images)) or [{"type": "text", "text": "(empty)"}]
        blocks.append(last | cache.mark(index))
        role = "assistant" if message.role == "assistant" else "user"
        if message.role == "system":
            system += blocks
        elif messages and messages[-1]["role"] == role:  # the results of one step go in one message
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
    output = {
        "effort": sampling.parameters.get("reasoning_effort"),
        "format": None if sampling.schema is None else {"type": "json_schema", "schema": _closed(sampling.schema)},
    }
    tools = [
        {"name": it.name, "description": it.description, "input_schema": {"type": "object", **it.parameters}}
        for it in request.tools
    ]
    return {
        "system": system or None,
        "messages": messages,
        "tools": tools or None,
        "tool_choice": _tool_choice(request) if tools else None,
        "stop_sequences": [it for it in request.stop if it.strip()] or None,
        "output_config": {name: value for name, value in output.items() if value} or None,
    }


def read_answer(response: HttpResponse, known: ServerSettings) -> Iterator[ModelOutput | None]:
    """Yield the output as it arrives, None after each read, and last a Finish. Raises ModelError if it breaks off."""
    answer = _Answer()
    try:
        for event in documents(response):
            if event is CAUGHT_UP:
                yield None
            elif event.get("type") == "error" or event.get("error"):
                raise ErrorResponse.parse(200, json.dumps(event)).to_error(known)
            else:
                yield from answer.take(event)
                if event.get("type") in ("message_stop", "message"):
                    response.skip_end()
                    break
        finish = answer.finish(known)
    except (ValueError, TypeError, AttributeError, LookupError):
        raise RetryableModelError("The model server sent something that is not an event of a message.") from None
    yield finish


class _Answer:
    """Puts a message together from its events."""

    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}
        self._counts: dict[str, Any] = {}
        self._stop_reason: str | None = None
        self._chars = 0

    def take(self, event: dict[str, Any]) -> Iterator[ModelOutput]:
        match event.get("type"):
            case "message_start" | "message":  # the second is the whole answer of a server that does not stream
                self._note_totals(message := event.get("message", event), message.get("usage"))
                for index, block in enumerate(message.get("content") or ()):
                    yield from self._begin(index, block)
            case "content_block_start":
                yield from self._begin(event["index"], event["content_block"])
            case "content_block_delta":
                if name := _DELTA_FIELDS.get(event["delta"]["type"]):
                    yield self._add(event["index"], name, "" + event["delta"][name])
            case "message_delta":
                self._note_totals(event["delta"], event.get("usage"))

    def finish(self, known: ServerSettings) -> Finish:
        reason = finish_reason(self._stop_reason, known)
        for (index, name), pieces in self._pieces.items():
            self._blocks[index][name] = "".join(pieces)
        blocks = list(self._blocks.values())
        calls = tuple(
            RequestedCall(str(it["name"]), it.get("partial_json") or as_text(it["input"]), {"id": str(it["id"])})
            for it in blocks
            if it["type"] == "tool_use"
        )
        require_few_calls(len(calls))
        # Thinking must go back unchanged and in its place, so the other blocks leave their types.
        layout = [it if it["type"] in _THINKING else {"type": it["type"]} for it in blocks]
        has_thinking = any(it["type"] in _THINKING for it in blocks)
        return Finish(reason, self._usage(), calls, {THINKING_BLOCKS: layout} if has_thinking else {})

    def _begin(self, index: int, block: Block) -> Iterator[ModelOutput]:
        self._count(len(str(block)))
        if block["type"] == "thinking" and any(it["type"] == "thinking" for it in self._blocks.values()):
            yield Reasoning("\n\n")
        self._blocks[index] = dict(block)
        for name in ("text", "thinking", "signature"):
            if name in block:
                yield self._add(index, name, "" + (block[name] or ""))
        yield Reasoning("") if block["type"] in _THINKING else ""

    def _add(self, index: int, name: str, piece: str) -> ModelOutput:
        if name == "text":
            return piece
        self._count(len(piece))
        self._pieces.setdefault((index, name), []).append(piece)
        return Reasoning(piece) if name == "thinking" else ""

    def _count(self, chars: int) -> None:
        self._chars += chars
        if self._chars > MAX_STEP_DATA_CHARS:
            raise ModelError("The model server sent tool calls or thinking that are too large.")

    def _note_totals(self, message: dict[str, Any], counts: dict[str, Any] | None) -> None:
        self._stop_reason = message.get("stop_reason") or self._stop_reason
        self._counts |= {name: value for name, value in (counts or {}).items() if value}

    def _usage(self) -> Usage | None:
        """`input_tokens` leaves out what was read from the cache or written to it."""
        counts = self._counts
        cached, written = counts.get("cache_read_input_tokens", 0), counts.get("cache_creation_input_tokens", 0)
        thinking = counts.get("output_tokens_details", {}).get("thinking_tokens")
        prompt = counts.get("input_tokens", 0) + cached + written
        return plausible_usage(prompt, counts.get("output_tokens"), cached, thinking, written)


def _blocks(message: Message, images: Mapping[str, str]) -> Iterator[Block]:
    """The API refuses a block of text that is blank."""
    if message.role == "tool":
        content = {"content": message.content} if message.content.strip() else {}
        yield {"type": "tool_result", "tool_use_id": _call_id(message.call_id or ""), **content}
        return
    for url in (images[file_id] for file_id in message.images):
        media_type, _, data = url.removeprefix("data:").partition(";base64,")
        yield {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}
    waiting: dict[str, list[Block]] = {
        "text": [{"type": "text", "text": message.content}] if message.content.strip() else [],
        "tool_use": [
            {"type": "tool_use", "id": _call_id(it.id), "name": it.name, "input": json.loads(it.arguments)}
            for it in message.calls
        ],
    }
    for block in (message.fields or {}).get(THINKING_BLOCKS, ()):
        if block["type"] in _THINKING:
            yield block
        elif waiting.get(block["type"]):
            yield waiting[block["type"]].pop(0)
    yield from (*waiting["text"], *waiting["tool_use"])


def _call_id(call_id: str) -> str:
    """A client's own IDs may have other characters than the API takes."""
    return re.sub(r"[^A-Za-z0-9_-]", lambda found: f"_{ord(found[0]):x}", call_id)


def _tool_choice(request: CompletionRequest) -> Block | None:
    sampling = request.sampling
    if request.must_answer:
        return {"type": "none"}
    one_at_a_time = {"disable_parallel_tool_use": True} if sampling.parallel_tool_calls is False else {}
    if isinstance(sampling.must_call, str):
        return {"type": "tool", "name": sampling.must_call, **one_at_a_time}
    if sampling.must_call:
        return {"type": "any", **one_at_a_time}
    return {"type": "auto", **one_at_a_time} if one_at_a_time else None


def _closed(schema: Any) -> Any:
    """The API wants an object that lists its properties to forbid others. Replies are checked against the original."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, Mapping):
        return schema
    closing = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return closing | {name: _closed(value) for name, value in schema.items()}
