"""OpenAI's chat and text completions: the body of a request, and the output in its answer."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from chatsvc.domain.messages import Message
from chatsvc.domain.turns import Usage
from chatsvc.http_client import HttpResponse
from chatsvc.models.backend import CompletionRequest, Finish, ModelOutput, Reasoning, Refusal
from chatsvc.models.remote.answers import CAUGHT_UP, documents, finish_reason, plausible_usage
from chatsvc.models.remote.caching import CacheHints
from chatsvc.models.remote.chat_calls import THINKING_CHUNK, CallCollector
from chatsvc.models.remote.errors import ErrorResponse, RetryableModelError
from chatsvc.models.remote.sse import DONE
from chatsvc.settings.servers import ServerSettings

MAX_STOP_STRINGS = 4  # OpenAI takes no more. chatsvc enforces all of them itself anyway.
_TEXT_PARTS = ("text", "output_text", "refusal")
_TEXT_FIELDS = {"content", "role"}


def request_body(request: CompletionRequest, cache: CacheHints) -> dict[str, Any]:
    """All the parameters but the model and the cap."""
    body = {"stream_options": {"include_usage": True}, "stop": list(request.stop[:MAX_STOP_STRINGS]) or None}
    body |= openai_parameters(request, lambda name: {"function": {"name": name}})
    if request.text is not None:
        return body | {"prompt": request.text}
    schema = {"type": "json_schema", "json_schema": {"name": "reply", "schema": request.sampling.schema}}
    messages = chat_messages(request.messages, request.images)
    for index in cache.marked:
        messages[index] = _marked(messages[index], cache.mark(index))
    return body | {
        "messages": messages,
        "tools": [{"type": "function", "function": asdict(tool)} for tool in request.tools] or None,
        "response_format": None if request.sampling.schema is None else schema,
        **cache.openai_parameters,
    }


def openai_parameters(request: CompletionRequest, naming: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    """The parameters that both of OpenAI's APIs have. `naming` gives the fields by which `tool_choice` names a tool."""
    sampling = request.sampling
    body = {"temperature": sampling.temperature, "top_p": sampling.top_p, **sampling.parameters}
    if not request.tools:
        return body
    choice: object = "none" if request.must_answer else "required" if sampling.must_call else None
    if isinstance(sampling.must_call, str) and not request.must_answer:
        choice = {"type": "function", **naming(sampling.must_call)}
    return body | {"tool_choice": choice, "parallel_tool_calls": sampling.parallel_tool_calls}


def chat_messages(messages: Sequence[Message], images: Mapping[str, str] | None) -> list[dict[str, Any]]:
    """Messages in this API's format. Without the `images` themselves, a message lists their file IDs."""
    sent = [
        _message(it, images)
        if it.images or it.calls or it.call_id or it.fields
        else {"role": it.role, "content": it.content}
        for it in messages
    ]
    # DeepSeek wants the field on every message with calls, even on those that came with no reasoning.
    if any("reasoning_content" in it.fields for it in messages if it.fields):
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
            choice = (chunk.get("choices") or [{}])[0]
            if counts := chunk.get("usage") or choice.get("usage"):
                usage = _usage(counts, chunk.get("timings") or {}) or usage
            reason = choice.get("finish_reason") or reason
            delta = choice.get("delta") or choice.get("message") or {}
            if len(delta) == 1 and type(text := delta.get("content")) is str and text:  # as nearly every chunk is
                has_text = True
                yield text
                continue
            reasoning, text = _reasoning_and_text(delta, choice)
            refusal = "" + (delta.get("refusal") or "")
            if not _TEXT_FIELDS.issuperset(delta):
                collector.add(delta)
            if reasoning and isinstance(delta.get("content"), list):
                collector.add_thinking(reasoning)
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
    fields = dict(message.fields or {})
    if thinking := fields.pop(THINKING_CHUNK, None):
        sent["content"] = [{"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}]
        sent["content"] += [{"type": "text", "text": message.content}] if message.content else []
    return sent | fields


def _marked(message: dict[str, Any], mark: dict[str, object]) -> dict[str, Any]:
    content = message["content"]
    *parts, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [*parts, last | mark]}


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


def _usage(counts: dict[str, Any], timings: dict[str, Any]) -> Usage | None:
    prompt = {**counts, **{name: it for name, it in (counts.get("prompt_tokens_details") or {}).items() if it}}
    reasoning = (counts.get("completion_tokens_details") or {}).get("reasoning_tokens")
    return plausible_usage(
        counts.get("prompt_tokens"),
        counts.get("completion_tokens"),
        prompt.get("cached_tokens") or prompt.get("prompt_cache_hit_tokens") or timings.get("cache_n"),
        reasoning or counts.get("reasoning_tokens"),
        prompt.get("cache_write_tokens") or prompt.get("cache_creation_input_tokens"),
        counts.get("total_tokens"),
    )
