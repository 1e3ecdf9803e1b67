"""`/v1/responses`. A response is a turn."""

import re
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Annotated, Any, Self

from flask import Response
from pydantic import Field, model_validator

from chatsvc.domain.errors import InvalidRequest, NotFound
from chatsvc.domain.events import Delta, Done, Event, Heartbeat, Start
from chatsvc.domain.requests import AfterTurn, ExistingSession, NewSession, TurnTarget
from chatsvc.domain.turns import Turn
from chatsvc.domain.validation import Name, Text
from chatsvc.web import sse
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.inputs import Body, Idempotent, Parameters
from chatsvc.web.openai.items import item_list, notice_field, output_text, reply_item, user_item
from chatsvc.web.openai.requests import OBJECT, GenerationRequest, ParsedMessages

routes = blueprint("OpenAI responses", "/v1/responses")
_OBJECT_OR_EVENTS = sse.json_or_stream({"type": "object"})
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_STATUSES = {"running": "in_progress", "waiting": "incomplete"}
_FIXED = {"object": "response", "tools": [], "tool_choice": "none", "parallel_tool_calls": False, "store": True}


class ConversationReference(Body):
    """A conversation, by its ID."""

    id: str


class ResponseRequest(GenerationRequest):
    """OpenAI's request for a response."""

    input: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)]
    instructions: Text | None = None
    conversation: str | ConversationReference | None = None
    previous_response_id: Name | None = None
    """If its conversation has moved on since, the new response starts a branch."""
    max_output_tokens: int | None = Field(None, ge=1)
    background: bool | None = False
    store: bool | None = True

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        if self.conversation and self.previous_response_id:
            raise ValueError("previous_response_id: it cannot be used together with conversation")
        if self.store is False:
            raise ValueError("store: false is not supported, as every turn is stored")
        return self

    @property
    def target(self) -> TurnTarget:
        """Where the turn goes."""
        if self.previous_response_id:
            return AfterTurn(*_parse_response_id(self.previous_response_id))
        session_id = self.conversation.id if isinstance(self.conversation, ConversationReference) else self.conversation
        return ExistingSession(session_id) if session_id else NewSession(self.model or "default")


class ResponsePath(Parameters):
    """A path that names a response."""

    response_id: str


class Retrieval(Parameters):
    """The query for reading a response."""

    stream: bool = False
    """Replay the response's events from the first."""
    starting_after: int | None = None
    """Not supported."""


@routes.post("", responses={200: _OBJECT_OR_EVENTS})
def create_response(header: Idempotent, body: ResponseRequest) -> Response:
    """Take a turn. History, instructions and sampling values need `developer`."""
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    messages = ParsedMessages.parse("input", items, body.instructions)
    if body.previous_response_id and messages.history:
        raise InvalidRequest("input: after previous_response_id, it should be one user message.")
    request = messages.to_request(body.target, body, body.max_output_tokens, header.idempotency_key)
    echoed = body.model_dump(include={"previous_response_id", "instructions", "max_output_tokens", "temperature"})
    pipeline = service().pipeline
    if body.stream:
        return sse.stream(_encode_events(pipeline.start(caller(), request).events(), echoed))
    turn = pipeline.start(caller(), request).turn if body.background else pipeline.run(caller(), request)
    return json_response(_response(turn) | echoed)


@routes.get("/<response_id>", responses={200: _OBJECT_OR_EVENTS})
def get_response(path: ResponsePath, query: Retrieval) -> Response:
    """Read a response, or replay it as events."""
    if query.starting_after is not None:
        raise InvalidRequest("starting_after: not supported; a stream is replayed from its first event.")
    handle = service().turns.follow(caller(), *_parse_response_id(path.response_id))
    return sse.stream(_encode_events(handle.events(), {})) if query.stream else json_response(_response(handle.turn))


@routes.post("/<response_id>/cancel", responses={200: OBJECT})
def cancel_response(path: ResponsePath) -> Response:
    """Stop a response and keep what there is of it."""
    return json_response(_response(service().turns.cancel(caller(), *_parse_response_id(path.response_id))))


@routes.get("/<response_id>/input_items", responses={200: OBJECT})
def list_input_items(path: ResponsePath) -> Response:
    """The message that a response answers."""
    return json_response(item_list([user_item(service().turns.get(caller(), *_parse_response_id(path.response_id)))]))


def _parse_response_id(response_id: str) -> tuple[str, int]:
    if found := re.fullmatch(r"resp_(.+)_([0-9]{1,9})", response_id):
        return found[1], int(found[2])
    raise NotFound("There is no such response.")


def _response(turn: Turn) -> dict[str, Any]:
    cut_by = _INCOMPLETE.get(turn.finish_reason or "")
    usage = {
        "input_tokens": turn.usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": turn.usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": turn.usage.reply_tokens,
        "output_tokens_details": {"reasoning_tokens": turn.usage.reasoning_tokens},
        "total_tokens": turn.usage.total,
    }
    return (
        _FIXED
        | notice_field(turn)
        | {
            "id": f"resp_{turn.session_id}_{turn.number}",
            "conversation": {"id": turn.session_id},
            "created_at": int(turn.created_at.timestamp()),
            "model": turn.profile,
            "status": "incomplete" if cut_by else _STATUSES.get(turn.status, turn.status),
            "incomplete_details": cut_by and {"reason": cut_by},
            "error": turn.error and {"code": "server_error", "message": turn.error.message},
            "output": [reply_item(turn)] if turn.reply or turn.status == "completed" else [],
            "usage": None if turn.is_under_way else usage,
        }
    )


def _encode_events(events: Iterable[Event], echoed: dict[str, Any]) -> Iterator[str]:
    sequence, place = count(), dict[str, Any]()

    def send(name: str, **fields: Any) -> str:
        return sse.event({"type": f"response.{name}", "sequence_number": next(sequence), **fields}, f"response.{name}")

    for event in events:
        match event:
            case Delta(text):
                yield send("output_text.delta", **place, delta=text, logprobs=[])
            case Start(turn):
                item = {**reply_item(turn), "content": []}
                place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
                yield send("created", response=_response(turn) | echoed)
                yield send("in_progress", response=_response(turn) | echoed)
                yield send("output_item.added", output_index=0, item=item)
                yield send("content_part.added", **place, part=output_text(""))
            case Done(turn):
                yield send("output_text.done", **place, text=turn.reply, logprobs=[])
                yield send("content_part.done", **place, part=output_text(turn.reply))
                yield send("output_item.done", output_index=0, item=reply_item(turn))
                final = _response(turn) | echoed
                # The protocol has no event for a cancelled response.
                yield send("incomplete" if turn.status == "cancelled" else final["status"], response=final)
            case Heartbeat():
                yield sse.HEARTBEAT
