"""OpenAI's chat and text completions: the body of a request, and the output in its answer."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from chatsvc.domain.messages import Message
from chatsvc.domain.turns import Usage
from chatsvc.http_client import HttpResponse
from chatsvc.models.backend import CompletionRequest, Finish, ModelOutput, Reasoning, Refusal
from chatsvc.models.remote.answers import CAUGHT_UP, documents, finish_reason, plausible_usage
from chatsvc.models.remote.chat_calls import CallCollector
from chatsvc.models.remote.errors import ErrorResponse, RetryableModelError
from chatsvc.models.remote.sse import DONE
from chatsvc.settings.servers import ServerSettings

MAX_STOP_STRINGS = 4  # OpenAI takes no more. chatsvc enforces all of them itself anyway.
_TEXT_PARTS = ("text", "output_text", "refusal")
_TEXT_FIELDS = {"content", "role"}


def request_body(request: CompletionRequest) -> dict[str, Any]:
    """The parameters that are particular to this API."""
    body = {"stream_options": {"include_usage": True}, "stop": list(request.stop[:MAX_STOP_STRINGS]) or None}
    body |= request.sampling.parameters
    if request.text is not None:
        return body | {"prompt": request.text}
    schema = {"type": "json_schema", "json_schema": {"name": "reply", "schema": request.sampling.schema}}
    return body | {
        "messages": chat_messages(request.messages, request.images),
        "tools": [{"type": "function", "function": asdict(tool)} for tool in request.tools] or None,
        "response_format": None if request.sampling.schema is None else schema,
    }


def chat_messages(messages: Sequence[Message], images: Mapping[str, str] | None) -> list[dict[str, Any]]:
    """Messages in this API's format. Without the `images` themselves, a message lists their file IDs."""
    sent = [_message(message, images) for message in messages]
    # DeepSeek wants the field on every message with calls, even on those that came with no reasoning.
    if any("reasoning_content" in message for message in sent):
        return [{"reasoning_content": ""} | message if "tool_calls" in message else message for message in sent]
    return sent


def read_answer(response: HttpResponse, known: ServerSettings) -> Iterator[ModelOutput | None]:
    """Yield the output as it arrives, None after each read, and last a Finish. Raises ModelError if it breaks off."""
    reason = usage = None
    has_text, collector = False, CallCollector()
    for chunk in documents(response):
        if chunk is CAUGHT_UP:
            yield None
            continue
        if chunk == DONE:
            response.skip_end()
            reason = reason or ("stop" if has_text or collector.calls else None)
            break
        try:
            if chunk.get("error") or chunk.get("error_code") or chunk.get("object") == "error":
                raise ErrorResponse.parse(200, json.dumps(chunk)).to_error(known)
            if chunk.get("usage"):
                usage = _usage(chunk) or usage
            choice = (chunk.get("choices") or [{}])[0]
            reason = choice.get("finish_reason") or reason
            delta = choice.get("delta") or choice.get("message") or {}
            reasoning, text = _reasoning_and_text(delta, choice)
            refusal = "" + (delta.get("refusal") or "")
            if not _TEXT_FIELDS.issuperset(delta):
                collector.add(delta)
        except (ValueError, TypeError, AttributeError, LookupError):
            raise RetryableModelError("The model server sent something that is not a completion chunk.") from None
        has_text = has_text or bool(text or refusal)
        if reasoning:
            yield Reasoning(reasoning)
        if text or delta.get("tool_calls"):
            yield text
        if refusal:
            yield Refusal(refusal)
    yield Finish(finish_reason(reason, known), usage, collector.calls, collector.fields)


def _message(message: Message, images: Mapping[str, str] | None) -> dict[str, Any]:
    sent: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.images and images is None:
        sent["images"] = list(message.images)
    elif message.images and images:
        sent["content"] = [{"type": "image_url", "image_url": {"url": images[it]}} for it in message.images]
        sent["content"] += [{"type": "text", "text": message.content}] if message.content else []
    if message.calls:
        sent["content"] = message.content or None
        sent["tool_calls"] = [
            {"id": it.id, "type": "function", "function": {"name": it.name, "arguments": it.arguments}, **it.fields}
            for it in message.calls
        ]
    if message.call_id:
        sent["tool_call_id"] = message.call_id
    return {**sent, **message.fields} if message.fields else sent


def _reasoning_and_text(delta: dict[str, Any], choice: dict[str, Any]) -> tuple[str, str]:
    reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
    content = delta.get("content") or choice.get("text") or ""
    if isinstance(content, list):
        reasoning = reasoning or "".join(
            _part_text(it) for it in content if it.get("type") in ("thinking", "reasoning")
        )
        content = "".join(_part_text(it) for it in content if it.get("type") in _TEXT_PARTS)
    return str(reasoning), "" + content


def _part_text(part: dict[str, Any]) -> str:
    """The text of a typed part. It is under `text` or under the type's name, and may itself be a list of parts."""
    value = part.get("text") or part.get(part["type"]) or ""
    return "".join(map(_part_text, value)) if isinstance(value, list) else "" + value


def _usage(chunk: dict[str, Any]) -> Usage | None:
    usage = chunk["usage"]
    cached = (
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        or usage.get("prompt_cache_hit_tokens")
        or (chunk.get("timings") or {}).get("cache_n")
    )
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    return plausible_usage(usage.get("prompt_tokens"), usage.get("completion_tokens"), cached, reasoning)
