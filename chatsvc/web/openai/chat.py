"""`/v1/models` and `/v1/chat/completions`."""

from collections.abc import Iterable, Iterator
from typing import Any

from flask import Response
from pydantic import Field

from chatsvc.domain.errors import NotFound
from chatsvc.domain.events import Delta, Done, Event, Heartbeat, Start
from chatsvc.domain.requests import ExistingSession, NewSession
from chatsvc.domain.turns import Turn
from chatsvc.domain.validation import Name
from chatsvc.web import sse
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.inputs import Idempotent, Parameters
from chatsvc.web.openai.items import notice_field
from chatsvc.web.openai.requests import OBJECT, GenerationRequest, ParsedMessages

routes = blueprint("OpenAI chat", "/v1")


class ChatCompletionRequest(GenerationRequest):
    """OpenAI's request for a chat completion."""

    model: Name
    messages: list[dict[str, Any]] = Field(fail_fast=True, min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream_options: dict[str, Any] | None = None


class InSession(Idempotent):
    """The headers of a chat completion."""

    session_id: str | None = Field(None, alias="X-Session-Id")
    """The session to continue. Unset: a new one, whose ID comes back in this header."""


class ModelPath(Parameters):
    """A path that names a profile."""

    model: str


@routes.get("/models", responses={200: OBJECT})
def list_models() -> Response:
    """List the profiles on offer, as models."""
    return json_response({"object": "list", "data": list(_models().values())})


@routes.get("/models/<model>", responses={200: OBJECT})
def get_model(path: ModelPath) -> Response:
    """Read one profile, as a model."""
    if not (found := _models().get(path.model)):
        raise NotFound("There is no such model; /v1/models lists the profiles on offer.")
    return json_response(found)


@routes.post("/chat/completions", responses={200: sse.json_or_stream({"type": "object"})})
def create_chat_completion(header: InSession, body: ChatCompletionRequest) -> Response:
    """Take a turn. History, system messages and sampling values need `developer`."""
    target = ExistingSession(header.session_id) if header.session_id else NewSession(body.model)
    request = ParsedMessages.parse("messages", body.messages).to_request(
        target, body, body.max_completion_tokens or body.max_tokens, header.idempotency_key
    )
    if body.stream:
        handle, with_usage = (
            service().pipeline.start(caller(), request),
            bool((body.stream_options or {}).get("include_usage")),
        )
        return sse.stream(_chunks(handle.turn, handle.events(), with_usage), {"X-Session-Id": handle.session.id})
    turn = service().pipeline.run(caller(), request)
    choice = _choice(
        turn.finish_reason or "stop", message={"role": "assistant", "content": turn.reply, "refusal": None}
    )
    response = json_response(_head(turn, "chat.completion") | {"choices": [choice], "usage": _usage(turn)})
    response.headers["X-Session-Id"] = turn.session_id
    return response


def _models() -> dict[str, dict[str, Any]]:
    names = [profile.name for profile in service().profiles.offered_to(caller())]
    return {name: {"id": name, "object": "model", "created": 0, "owned_by": "chatsvc"} for name in names}


def _chunks(turn: Turn, events: Iterable[Event], with_usage: bool) -> Iterator[str]:
    head = _head(turn, "chat.completion.chunk")
    for event in events:
        match event:
            case Delta(text):
                yield sse.event(head | {"choices": [_choice(None, delta={"content": text})]})
            case Start():
                yield sse.event(head | {"choices": [_choice(None, delta={"role": "assistant", "content": ""})]})
            case Done(Turn(error=error)) if error:
                yield sse.event(
                    {"error": {"code": error.code, "message": error.message, "type": "server_error", "param": None}}
                )
            case Done(final):
                yield sse.event(
                    head | notice_field(final) | {"choices": [_choice(final.finish_reason or "stop", delta={})]}
                )
                if with_usage:
                    yield sse.event(head | {"choices": [], "usage": _usage(final)})
            case Heartbeat():
                yield sse.HEARTBEAT
    yield sse.END


def _head(turn: Turn, kind: str) -> dict[str, Any]:
    completion_id = f"chatcmpl-{turn.session_id}_{turn.number}"
    return {
        "id": completion_id,
        "object": kind,
        "created": int(turn.created_at.timestamp()),
        "model": turn.profile,
        **notice_field(turn),
    }


def _choice(finish_reason: str | None, **content: object) -> dict[str, object]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(turn: Turn) -> dict[str, Any]:
    return {
        "prompt_tokens": turn.usage.prompt_tokens,
        "completion_tokens": turn.usage.reply_tokens,
        "total_tokens": turn.usage.total,
        "prompt_tokens_details": {"cached_tokens": turn.usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": turn.usage.reasoning_tokens},
    }
