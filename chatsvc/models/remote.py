"""An OpenAI-compatible server: messages to `/chat/completions`, or text to `/completions`."""

import json
import random
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import takewhile
from typing import Any

import orjson

from chatsvc.domain import FinishReason, Usage
from chatsvc.errors import ModelError
from chatsvc.logs import log
from chatsvc.models.backend import Control, Finish, Request
from chatsvc.models.complaints import Complaint
from chatsvc.models.transport import Answer, PassingError, Transport
from chatsvc.settings import ModelSettings

FIRST_BACKOFF_SECONDS = 0.2
LONGEST_WAIT_SECONDS = 30
MOST_STOP_STRINGS = 4  # OpenAI takes no more; all of them are enforced here anyway
DONE = "[DONE]"
_CAPS = ("max_tokens", "max_completion_tokens")
_OPTIONAL = (*_CAPS, "temperature", "top_p", "stop", "stream_options", "response_format")
_REASONS: dict[str, FinishReason] = {"length": "length", "content_filter": "content_filter"}
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")


class RemoteBackend:
    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._transport = Transport(settings)
        self._refused = set(settings.omit)

    def stream(self, request: Request, control: Control) -> Generator[str | Finish, None, None]:
        for attempt in range(self._settings.retries + 1):
            began = False
            try:
                with closing(self._attempt(request, control)) as pieces:
                    for piece in pieces:
                        began = began or bool(piece)
                        yield piece
                return
            except PassingError as error:
                wait = error.wait_seconds or FIRST_BACKOFF_SECONDS * 2**attempt * random.uniform(0.75, 1.25)
                if began or attempt == self._settings.retries or wait > min(LONGEST_WAIT_SECONDS, control.remaining):
                    raise
                log.warning("model_retry", cause=error.message, wait_seconds=round(wait, 2))
                control.sleep(wait)

    def close(self) -> None:
        self._transport.close()

    def _attempt(self, request: Request, control: Control) -> Generator[str | Finish, None, None]:
        path = self._transport.base_path + ("/chat/completions" if request.text is None else "/completions")
        refused = set(self._refused)
        while True:
            body = self._body(request, refused)
            with self._transport.open(path, body, control) as answer:
                if answer.status == 200:
                    self._refused |= refused
                    yield from _pieces(answer)
                    return
                complaint = Complaint.read(answer.status, answer.text())
            name = complaint.refused_parameter(name for name in _OPTIONAL if name in body and name not in refused)
            if not name:
                raise complaint.error(answer.headers.get("retry-after"))
            log.warning("model_refused_parameter", parameter=name)
            refused.add(name)

    def _body(self, request: Request, refused: set[str]) -> dict[str, Any]:
        cap = next((name for name in (self._settings.reply_cap, *_CAPS) if name not in refused), _CAPS[0])
        body: dict[str, Any] = {
            "model": self._settings.name,
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "stop": list(request.stop[:MOST_STOP_STRINGS]) or None,
            cap: request.sampling.max_tokens,
        }
        if request.text is not None:
            body["prompt"] = request.text
        else:
            body["messages"] = [{"role": m.role, "content": m.content} for m in request.messages]
            if request.sampling.schema:
                schema = {"name": "reply", "schema": request.sampling.schema}
                body["response_format"] = {"type": "json_schema", "json_schema": schema}
        kept = {name: value for name, value in body.items() if value is not None and name not in refused}
        return kept | self._settings.extra_body


def _pieces(answer: Answer) -> Iterator[str | Finish]:
    reason = usage = None
    streams = "json" not in answer.headers.get("content-type", "")
    for events in answer.events() if streams else [[answer.text().strip()]]:
        texts, failure = [], None
        try:
            for chunk in _decoded([*filter(None, takewhile(DONE.__ne__, events))]):
                if chunk.get("error") or chunk.get("error_code") or chunk.get("object") == "error":
                    raise Complaint.read(200, json.dumps(chunk)).error()
                usage = (_usage(chunk) or usage) if chunk.get("usage") else usage
                choice = (chunk.get("choices") or [{}])[0]
                reason = choice.get("finish_reason") or reason
                delta = choice.get("delta") or choice.get("message") or {}
                text = "" + (delta.get("content") or choice.get("text") or "")
                if text or delta.get("reasoning") or delta.get("reasoning_content"):
                    texts.append(text)
        except ModelError as error:
            failure = error
        except (ValueError, TypeError, AttributeError, LookupError):
            failure = PassingError("The model server sent something that is not a completion chunk.")
        if texts:
            yield "".join(texts)
        if failure:
            raise failure
        if DONE in events:
            answer.release()
            break
    if not reason or reason in _BROKEN_OFF:
        raise PassingError("The model server's stream ended before the reply was finished.")
    yield Finish(_REASONS.get(str(reason), "stop"), usage)


def _decoded(events: list[str]) -> Iterable[Any]:
    try:
        chunks: list[Any] = orjson.loads(f"[{','.join(events)}]")
    except ValueError:
        # One by one, to keep what precedes a broken event, and to let half a surrogate pair through.
        return map(json.loads, events)
    return chunks


def _usage(chunk: dict[str, Any]) -> Usage | None:
    usage = chunk["usage"]
    cached = (
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        or usage.get("prompt_cache_hit_tokens")
        or (chunk.get("timings") or {}).get("cache_n")
    )
    counts = [int(count or 0) for count in (usage.get("prompt_tokens"), usage.get("completion_tokens"), cached)]
    # Zeros and absurd figures say nothing; our own count then stands in.
    return Usage(*counts) if counts[0] and all(0 <= count < 10**8 for count in counts) else None


def only_model_name(settings: ModelSettings) -> str:
    """Asks the server which model it has. Raises ModelError unless there is exactly one."""
    with closing(Transport(settings)) as transport:
        listing = transport.fetch(f"{transport.base_path}/models")
    try:
        names = [str(model["id"]) for model in listing["data"]]
    except (TypeError, KeyError):
        raise ModelError("The model server's list of models is not in OpenAI's shape.") from None
    if len(names) != 1:
        raise ModelError(f"The model server offers {len(names)} models: {', '.join(names[:10]) or 'none'}.")
    return names[0]
