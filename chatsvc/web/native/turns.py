"""Routes for taking turns and reading them."""

from collections.abc import Iterable, Iterator
from typing import Literal

from flask import Response
from pydantic import Field

from chatsvc.domain.events import Delta, Done, Event, Heartbeat, Start
from chatsvc.domain.requests import ExistingSession, NewSession, TurnRequest
from chatsvc.domain.turns import Feedback, Rating
from chatsvc.domain.validation import Comment, Name, Text
from chatsvc.web import sse
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.inputs import Body, Idempotent, Ordered, Parameters, SessionPath, TurnNumber, TurnPath
from chatsvc.web.native.schemas import Prompt, Turn, TurnPage

routes = blueprint("turns", "/api/v1")
_TURN = "/sessions/<session_id>/turns/<int:number>"
_TURN_OR_EVENTS = sse.json_or_stream({"$ref": "#/components/schemas/Turn"})


class Preview(Body):
    """A message."""

    message: Text


class NewTurn(Preview):
    """A message to answer."""

    stream: bool = False
    replaces: TurnNumber | None = None
    """Edit or regenerate: the prompt holds only what came before this turn."""
    if_busy: Literal["reject", "interrupt"] = "reject"


class Expansion(Preview):
    """The first message of a new session."""

    profile: Name
    stream: bool = False


class NewFeedback(Body):
    """A rating. Null takes an earlier one back."""

    rating: Rating | None
    comment: Comment | None = None


class Resumption(Parameters):
    """The header that resumes a stream."""

    last_event_id: int | None = Field(None, alias="Last-Event-ID", ge=0)
    """The ID of the last event received. Unset: from the beginning."""


@routes.post("/sessions/<session_id>/turns", responses={200: _TURN_OR_EVENTS})
def take_turn(path: SessionPath, header: Idempotent, body: NewTurn) -> Response:
    """Send a message, and get the reply whole or as events."""
    request = TurnRequest(
        ExistingSession(path.session_id),
        body.message,
        replaces=body.replaces,
        if_busy=body.if_busy,
        idempotency_key=header.idempotency_key,
    )
    return _respond(request, stream=body.stream)


@routes.post("/expansions", responses={200: _TURN_OR_EVENTS})
def expand(header: Idempotent, body: Expansion) -> Response:
    """Create a session and take its first turn, in one call."""
    request = TurnRequest(NewSession(body.profile), body.message, idempotency_key=header.idempotency_key)
    return _respond(request, stream=body.stream)


@routes.get("/sessions/<session_id>/turns", responses={200: TurnPage})
def list_turns(path: SessionPath, query: Ordered) -> Response:
    """List the turns that have not been superseded."""
    return json_response(TurnPage.model_validate(service().turns.page(caller(), path.session_id, query.page)))


@routes.get(_TURN, responses={200: Turn})
def get_turn(path: TurnPath) -> Response:
    """Read a turn."""
    return json_response(Turn.model_validate(service().turns.get(caller(), path.session_id, path.number)))


@routes.get(f"{_TURN}/events", responses={200: {"content": sse.STREAM_CONTENT}})
def follow_turn(path: TurnPath, header: Resumption) -> Response:
    """Resume or replay a reply, from any worker."""
    handle = service().turns.follow(caller(), path.session_id, path.number)
    return sse.stream(_encode_events(handle.events(header.last_event_id)))


@routes.post(f"{_TURN}/cancel", responses={200: Turn})
def cancel_turn(path: TurnPath) -> Response:
    """Stop a reply and keep what there is of it."""
    return json_response(Turn.model_validate(service().turns.cancel(caller(), path.session_id, path.number)))


@routes.put(f"{_TURN}/feedback", responses={200: Turn})
def give_feedback(path: TurnPath, body: NewFeedback) -> Response:
    """Rate a reply, or take a rating back."""
    feedback = Feedback(body.rating, body.comment or None)
    return json_response(
        Turn.model_validate(service().turns.give_feedback(caller(), path.session_id, path.number, feedback))
    )


@routes.get(f"{_TURN}/prompt", responses={200: Prompt})
def get_prompt(path: TurnPath) -> Response:
    """See exactly what the model was sent. Needs `developer`."""
    return json_response(Prompt.from_prompts(*service().turns.prompts(caller(), path.session_id, path.number)))


@routes.post("/sessions/<session_id>/preview", responses={200: Prompt})
def preview_prompt(path: SessionPath, body: Preview) -> Response:
    """See the prompt that a message would get, with nothing stored and no model call. Needs `developer`."""
    return json_response(Prompt.from_prompts(service().turns.preview(caller(), path.session_id, body.message)))


def _respond(request: TurnRequest, *, stream: bool) -> Response:
    if stream:
        return sse.stream(_encode_events(service().pipeline.start(caller(), request).events()))
    return json_response(Turn.model_validate(service().pipeline.run(caller(), request)))


def _encode_events(events: Iterable[Event]) -> Iterator[str]:
    for event in events:
        match event:
            case Delta(text, end):
                yield sse.event({"text": text}, "delta", end)
            case Start(turn):
                yield sse.event(Turn.model_validate(turn).model_dump(mode="json"), "start", 0)
            case Done(turn):
                yield sse.event(Turn.model_validate(turn).model_dump(mode="json"), "done", len(turn.reply))
            case Heartbeat():
                yield sse.HEARTBEAT
