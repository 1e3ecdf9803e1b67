"""`/v1/responses`. A response is a turn, or its steps between two requests that bring tool results."""

from dataclasses import replace
from typing import Any, Self

from flask import Response
from pydantic import Field, model_validator

from chatsvc.domain.errors import InvalidRequest, error_class
from chatsvc.domain.parts import calls_of
from chatsvc.domain.requests import AfterTurn, ExistingSession, NewSession, TurnRequest, TurnTarget
from chatsvc.domain.turns import DELETED_RESPONSE, Turn
from chatsvc.domain.validation import Name, Text
from chatsvc.turns.stream import TurnHandle
from chatsvc.web import openapi
from chatsvc.web.adapter.answers import Answer
from chatsvc.web.adapter.files import RequestFiles
from chatsvc.web.adapter.requests import parse_messages, turn_request
from chatsvc.web.context import blueprint, caller, json_response, profile_or_default, service
from chatsvc.web.inputs import Body, Idempotent, Parameters
from chatsvc.web.openai import ids
from chatsvc.web.openai.item_schemas import ItemList, ResponseEvent, ResponseObject
from chatsvc.web.openai.items import item_list, message_items, part_items, with_references_resolved, without_outputs
from chatsvc.web.openai.requests import Effort, GenerationRequest, Items, Option, ReplyFormat, ToolChoice, Verbosity
from chatsvc.web.openai.response_output import ResponseEvents, default_temperature, response_object
from chatsvc.web.openai.schemas import Deletion
from chatsvc.web.retries import openai_attempt

routes = blueprint("OpenAI responses", "/v1/responses")
_OBJECT_OR_EVENTS = openapi.json_or_stream(ResponseObject, ResponseEvent)
_ECHOED_AS_SENT = {
    *("previous_response_id", "instructions", "max_output_tokens", "parallel_tool_calls", "background", "store"),
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "metadata"),
    *("safety_identifier", "prompt_cache_key"),
}


class ConversationReference(Body):
    """A conversation, by its ID."""

    id: str


class TextOptions(Option):
    """The form of the reply."""

    format: ReplyFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(Option):
    """How much the model is to reason. Its reasoning comes back whole, whatever `summary` asks for."""

    effort: Effort | None = None


class ResponseRequest(GenerationRequest):
    """OpenAI's request for a response."""

    input: str | Items | None = None
    """It may be left out to answer the last items of a conversation."""
    instructions: Text | None = None
    conversation: str | ConversationReference | None = None
    previous_response_id: Name | None = None
    """If its conversation has moved on since, the new response starts a branch."""
    max_output_tokens: int | None = Field(None, ge=1)
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    background: bool | None = False
    store: bool | None = True
    """False stores no text. The caller must be allowed `unstored`."""
    safety_identifier: Text | None = None
    prompt_cache_key: Text | None = None

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        if self.conversation and self.previous_response_id:
            raise ValueError("previous_response_id: it cannot be used together with conversation")
        if self.background and self.store is False:
            raise ValueError("background: a response that is not stored could never be fetched")
        return self

    def to_request(self, files: RequestFiles, idempotency_key: str | None) -> TurnRequest:
        """The request for the turn."""
        text, effort = self.text or TextOptions(), self.reasoning.effort if self.reasoning else None
        overrides = self.to_overrides(self.max_output_tokens, text.format, effort, text.verbosity, self.instructions)
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input or []
        messages = parse_messages("input", with_references_resolved(items))
        request = turn_request("input", messages, files, self._target(), overrides, self.model)
        return replace(
            request,
            idempotency_key=idempotency_key,
            attempt=openai_attempt(),
            response_fields=self._response_fields(text, effort),
        )

    def _target(self) -> TurnTarget:
        if self.previous_response_id:
            handle, _ = _find(self.previous_response_id)
            return AfterTurn(handle.session.id, handle.turn.number)
        session_id = self.conversation.id if isinstance(self.conversation, ConversationReference) else self.conversation
        return ExistingSession(session_id) if session_id else NewSession(profile_or_default(self.model), "messages")

    def _response_fields(self, text: TextOptions, effort: Effort | None) -> dict[str, Any]:
        """The fields of `ResponseObject` that differ from their defaults."""
        echo = self.model_dump(include=_ECHOED_AS_SENT, exclude_defaults=True, exclude_none=True)
        if self.tools:
            echo["tools"] = [tool.model_dump() for tool in self.tools]
        if isinstance(choice := self.tool_choice, ToolChoice):
            allowed = {"mode": choice.mode, "tools": [{"type": "function", "name": it.name} for it in choice.tools]}
            echo["tool_choice"] = {"type": choice.type} | (
                {"name": choice.name} if choice.type == "function" else allowed
            )
        elif choice:
            echo["tool_choice"] = choice
        if self.text:
            # Open Responses allows only null as an echoed schema, and OpenAI's types only an object.
            kind = "json_object" if text.format and text.format.type != "text" else "text"
            echo["text"] = {"format": {"type": kind}} | text.model_dump(include={"verbosity"}, exclude_none=True)
        if effort:  # Open Responses knows fewer efforts than OpenAI does
            echo["reasoning"] = {"effort": None if effort in ("minimal", "max") else effort, "summary": None}
        return echo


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
    """Take a turn, or go on with one that is waiting for tool results. See the profile's `allow`."""
    is_stored = body.store is not False
    request = body.to_request(files := RequestFiles(stored=is_stored), header.idempotency_key)
    if is_stored and not (body.stream or body.background):
        turn = service().pipeline.run(caller(), request)
        return _whole(turn, request.first_step(turn))
    handle = (
        service().pipeline.start(caller(), request) if is_stored else service().unstored.start(caller(), request, files)
    )
    first_step = request.first_step(handle.turn)
    if body.stream:
        return ResponseEvents(handle, first_step).response()
    if body.background:
        return _whole(handle.turn, first_step)
    if error := (turn := handle.wait()).error:
        raise error_class(error.code)(error.message)
    return _whole(turn, first_step)


@routes.get("/<response_id>", responses={200: _OBJECT_OR_EVENTS})
def get_response(path: ResponsePath, query: Retrieval) -> Response:
    """Read a response, or replay it as events."""
    if query.starting_after is not None:
        raise InvalidRequest("starting_after: not supported; a stream is replayed from its first event.")
    handle, first_step = _find(path.response_id)
    return ResponseEvents(handle, first_step).response() if query.stream else _whole(handle.turn, first_step)


@routes.post("/<response_id>/cancel", responses={200: ResponseObject})
def cancel_response(path: ResponsePath) -> Response:
    """Stop a response and keep what there is of it."""
    handle, first_step = _find(path.response_id)
    return _whole(handle.turn if Answer(handle.turn, first_step).calls else handle.cancel(), first_step)


@routes.delete("/<response_id>", responses={200: Deletion})
def delete_response(path: ResponsePath) -> Response:
    """Erase a response with its message, or its whole session if that was made for this one request."""
    handle, first_step = _find(path.response_id)
    session, answer = handle.session, Answer(handle.turn, first_step)
    if service().eraser.has_only(session, handle.turn.number) and not _without_answer(answer).parts:
        service().sessions.delete(caller(), session.id)
    else:
        if handle.turn.is_under_way and not answer.calls:
            handle.cancel()
        number = handle.turn.number
        service().eraser.erase_response(
            caller(), session.id, number, lambda turn: _without_answer(Answer(turn, first_step))
        )
    return json_response(Deletion(id=path.response_id, object="response.deleted"))


@routes.get("/<response_id>/input_items", responses={200: ItemList})
def list_input_items(path: ResponsePath) -> Response:
    """The message or the tool outputs that a response answers."""
    handle, first_step = _find(path.response_id)
    outputs = [it for it, part in part_items(handle.turn) if (part.type, part.step) == ("tool_result", first_step - 1)]
    return json_response(item_list(outputs or message_items(handle.turn)))


def _find(response_id: str) -> tuple[TurnHandle, int]:
    """The turn of one of the caller's responses, and the response's first step. Raises NotFound."""
    session_id, number, first_step = ids.parse_response_id(response_id)
    handle = service().turns.follow(caller(), session_id, number)
    turn = handle.turn
    follows_calls = any(call.by_caller and call.step == first_step - 1 for call in calls_of(turn.content))
    has_begun = (
        first_step == 1 or first_step in turn.response_fields or follows_calls or Answer(turn, first_step).content
    )
    if not has_begun or turn.response_fields.get(first_step) == DELETED_RESPONSE:
        raise ids.no_such_response()
    return handle, first_step


def _without_answer(answer: Answer) -> Turn:
    """A response takes its input with it: the user's message, or the outputs that it was sent."""
    turn, input_step = answer.turn, answer.first_step - 1
    rest = turn.without_steps({part.step for part in answer.content} | (set() if input_step else {0}))
    rest = without_outputs(rest, [it.id for it in calls_of(rest.content) if it.by_caller and it.step == input_step])
    return replace(rest, response_fields=rest.response_fields | {answer.first_step: DELETED_RESPONSE})


def _whole(turn: Turn, first_step: int) -> Response:
    return json_response(response_object(Answer.for_caller(turn, first_step), default_temperature(turn)))
