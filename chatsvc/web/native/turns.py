"""Routes for taking turns and reading them."""

from dataclasses import replace

from flask import Response

from chatsvc.concurrency import cooperatively
from chatsvc.domain import turns
from chatsvc.domain.paging import Page
from chatsvc.domain.requests import Continuation, ExistingSession, NewSession, TurnRequest
from chatsvc.domain.turns import Feedback
from chatsvc.web import openapi
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.inputs import Idempotent, Ordered, Phrase, SessionPath, TurnPath
from chatsvc.web.native.events import TurnEvent, shown, stream
from chatsvc.web.native.schemas import Explanation, Prompt, Turn, TurnPage, VersionGroups
from chatsvc.web.native.turn_inputs import (
    EventQuery,
    Expansion,
    NewFeedback,
    NewTurn,
    Preview,
    ReplyOptions,
    Resume,
    Resumption,
)
from chatsvc.web.retries import current_attempt

routes = blueprint("turns", "/api/v1")
_TURN = "/sessions/<session_id>/turns/<int:number>"
_TURN_OR_EVENTS = openapi.json_or_stream(Turn, TurnEvent)


@routes.post("/sessions/<session_id>/turns", responses={200: _TURN_OR_EVENTS})
def take_turn(path: SessionPath, header: Idempotent, body: NewTurn) -> Response:
    """Send a message, and get the reply whole or as events."""
    request = body.to_request(
        ExistingSession(path.session_id),
        replaces=body.replaces,
        last_turn=body.last_turn,
        if_busy=body.if_busy,
        message_id=body.message_id,
        idempotency_key=header.idempotency_key,
    )
    return _respond(request, body)


@routes.post("/expansions", responses={200: _TURN_OR_EVENTS})
def expand(header: Idempotent, body: Expansion) -> Response:
    """Create a session and take its first turn, in one call."""
    return _respond(body.to_request(NewSession(body.profile), idempotency_key=header.idempotency_key), body)


@routes.post(f"{_TURN}/resume", responses={200: _TURN_OR_EVENTS})
def resume_turn(path: TurnPath, header: Idempotent, body: Resume) -> Response:
    """Answer a waiting turn's calls, or retry a turn that failed after calling a tool."""
    answers = body.to_answers(header.idempotency_key)
    handle = service().pipeline.resume(caller(), path.session_id, path.number, answers)
    if body.stream:
        return stream(handle, body.events)
    turn = handle.wait()
    turn.raise_if_failed()
    return json_response(shown(turn))


@routes.post(f"{_TURN}/continue", responses={200: _TURN_OR_EVENTS})
def continue_turn(path: TurnPath, header: Idempotent, body: ReplyOptions) -> Response:
    """Continue the last reply, if it was cut off. The longer reply is a new turn that replaces this one."""
    target, continues = ExistingSession(path.session_id), Continuation(path.number)
    return _respond(TurnRequest(target, "", continues=continues, idempotency_key=header.idempotency_key), body)


@routes.get("/sessions/<session_id>/turns", responses={200: TurnPage})
def list_turns(path: SessionPath, query: Ordered) -> Response:
    """List the turns that have not been superseded."""
    return _page(service().turns.page(caller(), path.session_id, query.page))


@routes.get(_TURN, responses={200: Turn})
def get_turn(path: TurnPath) -> Response:
    """Read a turn."""
    return json_response(shown(service().turns.get(caller(), path.session_id, path.number)))


@routes.get(f"{_TURN}/events", responses={200: openapi.stream_of(TurnEvent)})
def follow_turn(path: TurnPath, header: Resumption, query: EventQuery) -> Response:
    """Resume or replay a turn's events, from any worker."""
    return stream(service().turns.follow(caller(), path.session_id, path.number), query.events, header.last_event_id)


@routes.post(f"{_TURN}/cancel", responses={200: Turn})
def cancel_turn(path: TurnPath) -> Response:
    """Stop a turn and keep what there is of it, take a queued one out of the queue, or withdraw its open requests."""
    return json_response(shown(service().pipeline.cancel(caller(), path.session_id, path.number)))


@routes.get(f"{_TURN}/versions", responses={200: TurnPage})
def list_versions(path: TurnPath, query: Ordered) -> Response:
    """List a turn with its edits and regenerations, oldest first."""
    return _page(service().turns.versions(caller(), path.session_id, path.number, query.page))


@routes.get("/sessions/<session_id>/versions", responses={200: VersionGroups})
def list_version_groups(path: SessionPath) -> Response:
    """Find out which of a session's turns have other versions."""
    return json_response(VersionGroups(items=service().turns.version_groups(caller(), path.session_id)))


@routes.post(f"{_TURN}/select", responses={200: Turn})
def select_version(path: TurnPath) -> Response:
    """Make this version of a turn current again, with the turns that followed it."""
    return json_response(shown(service().turns.select(caller(), path.session_id, path.number)))


@routes.put(f"{_TURN}/feedback", responses={200: Turn})
def give_feedback(path: TurnPath, body: NewFeedback) -> Response:
    """Rate a reply, or take a rating back."""
    feedback = Feedback(body.rating, body.comment or None)
    return json_response(shown(service().turns.give_feedback(caller(), path.session_id, path.number, feedback)))


@routes.get(f"{_TURN}/prompt", responses={200: Prompt})
def get_prompt(path: TurnPath) -> Response:
    """See exactly what the model was sent. Needs `developer`."""
    return json_response(Prompt.from_prompts(*service().turns.prompts(caller(), path.session_id, path.number)))


@routes.get(f"{_TURN}/prompt/why", responses={200: Explanation})
def explain_prompt(path: TurnPath, query: Phrase) -> Response:
    """Find out where the earlier passages with a phrase went. Needs `developer`."""
    found = service().turns.explain(caller(), path.session_id, path.number, query.phrase)
    return json_response(Explanation.model_validate(found))


@routes.post("/sessions/<session_id>/preview", responses={200: Prompt})
def preview_prompt(path: SessionPath, body: Preview) -> Response:
    """See the prompt that a message would get, with nothing stored and no model call. Needs `developer`."""
    request = body.to_request(ExistingSession(path.session_id))
    return json_response(Prompt.from_prompts(service().turns.preview(caller(), path.session_id, request)))


def _respond(request: TurnRequest, options: ReplyOptions) -> Response:
    request = replace(request, attempt=current_attempt())
    if options.stream:
        return stream(service().pipeline.start(caller(), request), options.events)
    return json_response(shown(service().pipeline.run(caller(), request)))


def _page(page: Page[turns.Turn]) -> Response:
    return json_response(TurnPage(items=list(map(shown, cooperatively(page.items))), next_cursor=page.next_cursor))
