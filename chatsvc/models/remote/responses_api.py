"""OpenAI's Responses API: the body of a request, and the output in its answer.

Nothing is stored at the server. So its reasoning comes back encrypted, and is sent again with the calls that it led to.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from chatsvc.domain.errors import ModelError
from chatsvc.domain.messages import Message
from chatsvc.domain.parts import as_text
from chatsvc.http_client import HttpResponse
from chatsvc.models.backend import (
    MAX_STEP_DATA_CHARS,
    Commentary,
    CompletionRequest,
    Finish,
    ModelOutput,
    Reasoning,
    Refusal,
    RequestedCall,
)
from chatsvc.models.remote.answers import CAUGHT_UP, documents, finish_reason, plausible_usage, require_few_calls
from chatsvc.models.remote.caching import CacheHints
from chatsvc.models.remote.chat_api import openai_parameters
from chatsvc.models.remote.errors import ErrorResponse, RetryableModelError
from chatsvc.settings.servers import ServerSettings

_REASONING_DELTAS = (
    "response.reasoning_summary_text.delta",
    "response.reasoning_text.delta",
    "response.reasoning.delta",
)
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def request_body(request: CompletionRequest, cache: CacheHints, *, with_phases: bool) -> dict[str, Any]:
    """All the parameters but the model and the cap. `with_phases` is for a model that labels its messages."""
    with_phases = with_phases or any(message.commentary_chars for message in request.messages)
    body: dict[str, Any] = {
        "input": [
            item
            for index, message in enumerate(request.messages)
            for item in _items(message, request.images, cache.mark(index), with_phases=with_phases)
        ],
        **cache.openai_parameters,
        "store": False,
        "include": ["reasoning.encrypted_content"],
    }
    if request.tools:
        # Tools are strict by default here, which would make every optional argument required.
        body["tools"] = [
            {"type": "function", "name": it.name, "description": it.description, "parameters": it.parameters}
            | {"strict": False}
            for it in request.tools
        ]
    if (schema := request.sampling.schema) is not None:
        body["text"] = {"format": {"type": "json_schema", "name": "reply", "schema": schema, "strict": False}}
    body |= openai_parameters(request, lambda name: {"name": name})
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = {"effort": effort}
    if verbosity := body.pop("verbosity", None):
        body["text"] = body.get("text", {}) | {"verbosity": verbosity}
    return body


def read_answer(response: HttpResponse, known: ServerSettings) -> Iterator[ModelOutput | None]:
    """Yield the output as it arrives, None after each read, and last a Finish. Raises ModelError if it breaks off."""
    items: list[dict[str, Any]] = []
    has_text = has_reasoning = False
    chars, phase = 0, None
    try:
        for event in documents(response):
            if event is CAUGHT_UP:
                yield None
                continue
            kind = "response.completed" if event.get("object") == "response" else event.get("type")
            if kind in ("response.output_text.delta", "response.refusal.delta"):
                has_text = True
                yield Refusal("" + event["delta"]) if "refusal" in kind else _text(event["delta"], phase)
            elif kind == "response.output_item.added" and event["item"].get("type") == "message":
                earlier, phase = phase, event["item"].get("phase")
                yield _text("\n\n" if has_text and earlier == phase else "", phase)
            elif kind in _REASONING_DELTAS:
                has_reasoning = True
                yield Reasoning("" + event["delta"])
            elif kind == "response.reasoning_summary_part.added" and has_reasoning:
                yield Reasoning("\n\n")
            elif kind == "response.output_item.done":
                items.append(event["item"])
                if (chars := chars + len(str(event["item"]))) > MAX_STEP_DATA_CHARS:
                    raise ModelError("The model server sent output items that are too large.")
            elif kind in _LAST_EVENTS:
                response.skip_end()
                whole = event.get("response", event)
                items = whole.get("output") or items
                finish = _finish(whole, items, known)
                yield from _unstreamed(items, has_text=has_text, has_reasoning=has_reasoning)
                yield finish
                return
            elif kind == "error" or event.get("error"):
                raise ErrorResponse.parse(200, json.dumps(event)).to_error(known)
            else:
                yield ""
    except (ValueError, TypeError, AttributeError, LookupError):
        raise RetryableModelError("The model server sent something that is not an event of a response.") from None
    raise RetryableModelError("The model server's stream ended before the reply was finished.")


def _items(
    message: Message, images: Mapping[str, str], mark: dict[str, object], *, with_phases: bool
) -> Iterator[dict[str, Any]]:
    as_parts = [{"type": "input_text", "text": message.content, **mark}] if message.content else []
    if message.role == "tool":
        output = as_parts if mark else message.content
        yield {"type": "function_call_output", "call_id": message.call_id, "output": output}
    elif message.role == "assistant":
        yield from (message.fields or {}).get("reasoning_items", ())
        yield from _said(message, with_phases=with_phases)
        for call in message.calls:
            yield {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
    elif message.images or message.content:
        shown = [{"type": "input_image", "image_url": images[it], "detail": "auto"} for it in message.images]
        content = [*shown, *as_parts] if shown or mark else message.content
        yield {"type": "message", "role": message.role, "content": content}


def _said(message: Message, *, with_phases: bool) -> Iterator[dict[str, Any]]:
    split = len(message.content) if with_phases and message.calls else message.commentary_chars
    texts = {"commentary": message.content[:split], "final_answer": message.content[split:]}
    for phase, text in texts.items():
        if text := text.removeprefix("\n\n"):
            yield {"type": "message", "role": "assistant", "content": text} | ({"phase": phase} if with_phases else {})


def _text(text: str, phase: object) -> ModelOutput:
    return Commentary("" + text) if phase == "commentary" else "" + text


def _unstreamed(items: list[dict[str, Any]], *, has_text: bool, has_reasoning: bool) -> Iterator[ModelOutput]:
    """The text of a server that sends it only in whole items."""
    for item in items:
        if item.get("type") == "reasoning" and not has_reasoning:
            yield Reasoning("\n\n".join(part["text"] for part in item.get("summary") or item.get("content") or ()))
        elif item.get("type") == "message" and not has_text:
            for part in item["content"]:
                is_refusal = part["type"] == "refusal"
                yield Refusal("" + part["refusal"]) if is_refusal else _text(part.get("text", ""), item.get("phase"))


def _finish(whole: dict[str, Any], items: list[dict[str, Any]], known: ServerSettings) -> Finish:
    if whole.get("error") or whole.get("status") == "failed":
        raise ErrorResponse.parse(200, json.dumps({"error": whole.get("error")})).to_error(known)
    cut_by = (whole.get("incomplete_details") or {}).get("reason") or "length"
    reason = finish_reason(cut_by, known) if whole.get("status") == "incomplete" else "stop"
    counts = whole.get("usage") or {}
    usage = plausible_usage(
        counts.get("input_tokens"),
        counts.get("output_tokens"),
        (counts.get("input_tokens_details") or {}).get("cached_tokens"),
        (counts.get("output_tokens_details") or {}).get("reasoning_tokens"),
        (counts.get("input_tokens_details") or {}).get("cache_write_tokens"),
        counts.get("total_tokens"),
    )
    calls = tuple(
        RequestedCall(str(it["name"]), as_text(it.get("arguments") or ""), {"id": str(it.get("call_id") or "")})
        for it in items
        if it.get("type") == "function_call"
    )
    require_few_calls(len(calls))
    # An item with neither kind of content is only a reference to something that the server has not kept.
    reasoning = [
        {name: value for name, value in it.items() if name != "status" and value is not None}
        for it in items
        if it.get("type") == "reasoning" and (it.get("encrypted_content") or it.get("content"))
    ]
    has_phases = any(it.get("phase") for it in items)
    return Finish(reason, usage, calls, {"reasoning_items": reasoning} if reasoning else {}, has_phases)
