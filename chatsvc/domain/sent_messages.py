"""Reads the messages that clients send and that other products export.

One reader serves OpenAI's chat messages and items, the AI SDK's user messages, and ShareGPT.
"""

import base64
import binascii
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any
from urllib.parse import unquote_to_bytes

from pydantic_core import from_json

from chatsvc.domain.messages import Role
from chatsvc.domain.text import require_storable, require_storable_json

MAX_ID_CHARS = 255

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer", "系统"), "system"),
    **dict.fromkeys(("user", "human", "用户"), "user"),
    **dict.fromkeys(("assistant", "ai", "bot", "gpt", "chatgpt", "bing", "bard", "model", "助手"), "assistant"),
    "tool": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_FILE_PARTS = ("image_url", "input_image", "input_file", "file")
_DATA_URL = re.compile(r"data:([^;,]*)([^,]*),")


@dataclass(frozen=True)
class SentFile:
    """A file in a message: the ID of an upload, or a URL."""

    file_id: str | None = None
    name: str = "file"
    url: str = ""

    def read(self) -> tuple[bytes, str]:
        """Its bytes, and the media type that they claim. Raises ValueError unless the URL holds the file itself."""
        if not (head := _DATA_URL.match(self.url)):
            raise ValueError("a file should be a data: URL or the ID of an upload, since no other URL is fetched")
        payload = self.url[head.end() :]
        try:
            return base64.b64decode(payload) if "base64" in head[2] else unquote_to_bytes(payload), head[1]
        except (binascii.Error, ValueError):
            raise ValueError("a file's data is not base64") from None


@dataclass(frozen=True)
class SentToolCall:
    """A tool call, under the client's ID for it."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class SentMessage:
    """A message. That of a tool has its output in `text`, and says in `call_id` which call it answers."""

    role: Role
    text: str = ""
    files: tuple[SentFile, ...] = ()
    reasoning: str = ""
    refusal: str = ""
    calls: tuple[SentToolCall, ...] = ()
    call_id: str = ""
    created_at: datetime | None = field(default=None, compare=False)


def read_message(item: object) -> SentMessage:
    """Parse one message or item. Raises ValueError, naming whatever is wrong or not supported."""
    if not isinstance(item, dict):
        raise ValueError("a message should be an object with a role and content")
    match item.get("type") or "message":
        case "message":
            return _message(item)
        case "function_call":
            return SentMessage("assistant", calls=(_call(item.get("call_id"), item),))
        case "function_call_output":
            return _tool_output(item.get("call_id"), item.get("output"))
        case "reasoning":
            thought = _content("assistant", item.get("summary") or item.get("content") or "")
            return SentMessage("assistant", reasoning=thought.text)
        case kind:
            raise ValueError(f"items of type {str(kind)[:40]!r} are not supported")


def read_messages(items: Iterable[object]) -> list[SentMessage]:
    """Parse a list of messages. Raises ValueError, giving the number of the faulty one."""
    messages = []
    for number, item in enumerate(items, 1):
        try:
            messages.append(read_message(item))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    return messages


def _message(item: Mapping[str, Any]) -> SentMessage:
    name = item.get("role", item.get("from"))
    if not (role := _ROLES.get(str(name).strip().casefold())):
        raise ValueError(f"unknown role {str(name)[:40]!r}; use system, user, assistant or tool")
    content = next((item[name] for name in ("content", "value", "parts") if name in item), None)
    if role == "tool":
        return _tool_output(item.get("tool_call_id"), content)
    if role != "assistant":
        return _content(role, content)
    if item.get("function_call"):
        raise ValueError("function_call is not supported; use tool_calls")
    calls = item.get("tool_calls") or []
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise ValueError("tool_calls should be a list of objects")
    said = _content(role, "" if content is None and (calls or item.keys() & {"content", "refusal"}) else content)
    return replace(
        said,
        reasoning=said.reasoning or _text(item.get("reasoning_content") or "", "reasoning_content"),
        refusal=said.refusal or _text(item.get("refusal") or "", "refusal"),
        calls=tuple(_call(call.get("id"), call.get("function")) for call in calls),
    )


def _content(role: Role, content: object) -> SentMessage:
    if isinstance(content, str):
        return SentMessage(role, require_storable(content))
    if not isinstance(content, list):
        raise ValueError("a message's content should be text, or a list of parts")
    texts: dict[str, list[str]] = {"text": [], "reasoning": [], "refusal": []}
    files = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind in _TEXT_PARTS:
            texts["text"].append(_text(part.get("text"), "a part's text"))
        elif kind in ("reasoning", "refusal") and role == "assistant":
            texts[kind].append(_text(part.get("refusal", part.get("text", "")), kind))
        elif kind in _FILE_PARTS and role == "user":
            files.append(_file(part))
        else:
            raise ValueError(f"a part of type {str(kind)[:40]!r} is not supported in a message of the role '{role}'")
    text, reasoning, refusal = map("\n".join, texts.values())
    return SentMessage(role, text, tuple(files), reasoning, refusal)


def _file(part: Mapping[str, Any]) -> SentFile:
    """Chat completions nest a file's fields under the name of its type, and the others do not."""
    fields = nested if isinstance(nested := part.get(part["type"]), dict) else part
    if fields.get("file_id"):
        return SentFile(_id(fields["file_id"], "file_id"))
    name = _text(fields.get("filename") or ("image" if "image" in part["type"] else "file"), "filename")
    url = next(filter(None, map(fields.get, ("file_data", "image_url", "file_url", "url"))), None)
    if not isinstance(url, str):
        raise ValueError(f"a part of type '{part['type']}' should have a URL, data or a file_id")
    is_bare_base64 = url == fields.get("file_data") and not url.startswith("data:")
    return SentFile(None, name, f"data:;base64,{url}" if is_bare_base64 else url)


def _call(call_id: object, function: object) -> SentToolCall:
    if not isinstance(function, dict):
        raise ValueError("only calls of the type 'function' are supported")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        require_storable(arguments)
        with suppress(ValueError):
            arguments = from_json(arguments, allow_inf_nan=False)
    # Models do write arguments that are not a JSON object, and the conversation went on nonetheless.
    stored = require_storable_json(arguments if isinstance(arguments, dict) else {"arguments": arguments})
    return SentToolCall(_id(call_id, "a call's ID"), _id(function.get("name"), "a call's name"), stored)


def _tool_output(call_id: object, output: object) -> SentMessage:
    return replace(_content("tool", "" if output is None else output), call_id=_id(call_id, "the ID of a tool's call"))


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} should be text")
    return require_storable(value)


def _id(value: object, name: str) -> str:
    if not (isinstance(value, str) and 0 < len(value) <= MAX_ID_CHARS):
        raise ValueError(f"{name} should be 1 to {MAX_ID_CHARS} characters of text")
    return require_storable(value)
