"""The routes for AG-UI's `HttpAgent`."""

from dataclasses import replace
from typing import Any

from ag_ui import core as ag
from flask import Response
from flask import request as http_request
from pydantic import ConfigDict, Field, ValidationError

from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.parts import calls_of
from chatsvc.domain.requests import TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.tools import Answers
from chatsvc.domain.turns import Turn
from chatsvc.domain.validation import Name, describe_errors
from chatsvc.sessions.matching import is_same_message
from chatsvc.web import openapi
from chatsvc.web.adapter.threads import ThreadPath, find_session, latest_turns, start_turn, turn_number
from chatsvc.web.ag_ui.inputs import answers_for, message_request
from chatsvc.web.ag_ui.messages import interrupts, messages_of
from chatsvc.web.ag_ui.stream import EmptyRun, RunStream
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.inputs import Body, Paged
from chatsvc.web.native.schema import Schema
from chatsvc.web.retries import current_attempt

routes = blueprint("AG-UI", "/api/v1/ag-ui")


class AgUiProps(Body):
    """What chatsvc reads of the properties that a client forwards."""

    model_config = ConfigDict(extra="ignore")

    profile: Name | None = None
    """The profile of a new session."""
    regenerate: bool = False
    """Answer the last message anew, even if that sets later turns aside or may run a tool again."""


class AgUiRun(Body):
    """AG-UI's `RunAgentInput`, which has the other fields."""

    model_config = ConfigDict(extra="allow")

    thread_id: Name = Field(alias="threadId")
    """A session's ID, or any other that the client has made up. That gets a session with its first message."""
    run_id: Name = Field(alias="runId")
    forwarded_props: AgUiProps | None = Field(None, alias="forwardedProps")


class AgUiEvent(Schema):
    """The data of an event. AG-UI's `Event` has its other fields."""

    model_config = ConfigDict(extra="allow")

    type: str


class AgUiMessages(Schema):
    """A page of turns, as AG-UI's `Message`."""

    items: list[dict[str, Any]]
    interrupts: list[dict[str, Any]]
    """Their requests for approval that the user can still answer, as AG-UI's `Interrupt`."""
    next_cursor: str | None


@routes.post("", responses={200: openapi.stream_of(AgUiEvent)})
def run_agent(body: AgUiRun) -> Response:
    """Answer the last message, or go on with the results and approvals that the last reply is waiting for."""
    try:
        run = ag.RunAgentInput.model_validate(http_request.get_json())
    except ValidationError as error:
        raise InvalidRequest(describe_errors(error)) from None
    session = find_session(body.thread_id)
    is_writing = bool(run.messages) and run.messages[-1].role == "user"
    stream = session and _resume(session, run, is_writing=is_writing)
    stream = stream or _answer(session, run, body.forwarded_props or AgUiProps())
    return stream.response({"X-Session-Id": stream.turn.session_id})


@routes.get("/threads/<session_id>/messages", responses={200: AgUiMessages})
def list_thread_messages(path: ThreadPath, query: Paged) -> Response:
    """The latest turns as AG-UI's messages, oldest first. `next_cursor` leads to earlier ones."""
    page = latest_turns(path.session_id, query)
    items, asking = (
        [it.model_dump(mode="json", by_alias=True, exclude_none=True) for turn in page.items for it in read(turn)]
        for read in (messages_of, interrupts)
    )
    return json_response(AgUiMessages(items=items, interrupts=asking, next_cursor=page.next_cursor))


def _resume(session: Session, run: ag.RunAgentInput, *, is_writing: bool) -> RunStream | None:
    """Give a turn the run's answers, if it has any. If the user has written too, their message is answered next."""
    replies = (it.id for it in reversed(run.messages) if it.role == "assistant")
    if not (number := turn_number(run.resume[0].interrupt_id if run.resume else next(replies, None))):
        return None
    if is_writing and not (run.resume or any(it.role == "tool" for it in run.messages[-2:])):
        return None
    turn = service().turns.get(caller(), session.id, number)
    answers = answers_for(turn, run)
    if not _is_due(turn, answers) if is_writing else not (answers.results or answers.approvals):
        return None
    handle = service().pipeline.resume(caller(), session.id, number, answers)
    if is_writing:
        handle.wait()
        return None
    return RunStream(handle, run, answers.step_after(turn.content) if handle.turn.number == number else 1)


def _is_due(turn: Turn, answers: Answers) -> bool:
    """Whether the answers must be acted on although a message follows them, which itself ends a request."""
    awaited = {call.id for call in calls_of(turn.content) if call.is_awaiting}
    return any(it.id in awaited for it in answers.results) or any(it.approved for it in answers.approvals)


def _answer(session: Session | None, run: ag.RunAgentInput, props: AgUiProps) -> RunStream:
    """Answer the user's last message: for the first time, anew, or by showing its turn again."""
    places = [(index, it) for index, it in enumerate(run.messages) if isinstance(it, ag.UserMessage)]
    if not places:
        raise InvalidRequest("messages: there is none from the user.")
    index, message = places[-1]
    request = message_request(run, message)
    rewind_to = run.messages[: index + 1] if run.messages[index + 1 :] else []
    if not (session and (turn := _stored_turn(session, message.id))):
        request = replace(request, attempt=current_attempt(is_marked=True))
    elif not props.regenerate and _is_shown_again(session, turn, request, has_reply=bool(rewind_to)):
        has_later = any((turn_number(it.id) or 0) > turn.number for it in run.messages[index + 1 :])
        handle = service().turns.follow(caller(), session.id, turn.number)
        return EmptyRun(handle, run) if has_later else RunStream(handle, run, rewind_to=rewind_to)
    else:
        request = replace(request, replaces=turn.number)
    return RunStream(start_turn(run.thread_id, session, props.profile, request), run, rewind_to=rewind_to)


def _stored_turn(session: Session, message_id: str) -> Turn | None:
    turns = service().turns
    if (number := turn_number(message_id)) and not (turn := turns.get(caller(), session.id, number)).superseded_by:
        return turn
    return turns.find_by_message_id(caller(), session.id, message_id)


def _is_shown_again(session: Session, turn: Turn, request: TurnRequest, *, has_reply: bool) -> bool:
    """A retry and a regeneration are the same request. It is a retry if a tool could run twice or a turn be lost."""
    if not is_same_message(request.new_turn, turn):
        return False
    [last] = service().turns.page(caller(), session.id, PageRequest(1, descending=True)).items
    if last.number != turn.number and last.replaces != turn.number:
        return True
    has_stood = not turn.finished_at or turn.handed_over or (has_reply and turn.status == "completed")
    return turn.status != "failed" and (has_stood or service().pipeline.retries.may_have_side_effects(turn))
