"""The routes for the AI SDK's `useChat`. The record is the history, so only the last message of a body is read."""

from dataclasses import replace
from typing import Any, Literal

from flask import Response
from pydantic import ConfigDict, Field, field_validator

from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.parts import calls_of
from chatsvc.domain.requests import ExistingSession
from chatsvc.domain.sessions import Session
from chatsvc.domain.validation import Name
from chatsvc.turns.stream import TurnHandle
from chatsvc.web import openapi
from chatsvc.web.adapter.files import RequestFiles
from chatsvc.web.adapter.requests import parse_messages, turn_request
from chatsvc.web.adapter.threads import ThreadPath, find_session, latest_turns, start_turn, turn_number
from chatsvc.web.ai_sdk.messages import StoredUIMessage, new_answers, ui_messages, with_own_files_by_id
from chatsvc.web.ai_sdk.stream import UIChunk, UIStream
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.inputs import Body, Idempotent, Paged
from chatsvc.web.native.schema import Schema
from chatsvc.web.native.turn_inputs import Extras
from chatsvc.web.retries import current_attempt

PROTOCOL_HEADER = "X-Vercel-AI-UI-Message-Stream"
routes = blueprint("AI SDK", "/api/v1/ai-sdk/chat")
_EVENTS = openapi.stream_of(UIChunk)


class UIMessage(Body):
    """One of the SDK's messages."""

    model_config = ConfigDict(extra="allow")

    id: Name | None = None


class UIChat(Extras):
    """What the SDK's default transport posts. The fields besides its own come from the transport's `body`."""

    model_config = ConfigDict(extra="ignore")

    id: Name
    """A session's ID, or any other that the client has made up. That gets a session with its first message."""
    messages: list[UIMessage] = Field(fail_fast=True, min_length=1)
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = Field(None, alias="messageId")
    profile: Name | None = None
    """The profile of a new session."""
    if_busy: Literal["reject", "interrupt"] = "interrupt"
    """The SDK's `stop()` only disconnects, so by default the next message stops the reply."""

    @field_validator("tools", mode="before")
    @classmethod
    def _list_tools(cls, tools: Any) -> Any:
        """The SDK keeps tools in an object, by their names."""
        if isinstance(tools, dict):
            return [_named_tool(name, tool) if isinstance(tool, dict) else tool for name, tool in tools.items()]
        return tools


class UIMessagePage(Schema):
    """A page of turns, as the SDK's messages."""

    items: list[StoredUIMessage]
    next_cursor: str | None


@routes.post("", responses={200: _EVENTS})
def send_ui_message(header: Idempotent, body: UIChat) -> Response:
    """Send, edit or regenerate; or answer the calls that the last reply is waiting on."""
    last, session = body.messages[-1], find_session(body.id)
    fields = last.model_extra or {}
    if session and fields.get("role") == "assistant" and (number := turn_number(last.id)):
        turn = service().turns.get(caller(), session.id, number)
        if turn.status != "failed" or turn.used_tools or len(body.messages) < 2:
            return _resume(session, number, fields.get("parts"), header.idempotency_key)
        # The reply failed, and there is no step to resume from. So its message is sent again.
        body = body.model_copy(update={"messages": body.messages[:-1], "trigger": "regenerate-message"})
        fields = (last := body.messages[-1]).model_extra or {}
    sent = fields | {"parts": with_own_files_by_id(fields["parts"])} if "parts" in fields else fields
    if fields.get("role") == "assistant" or (messages := parse_messages("messages", [sent]))[0].role != "user":
        raise InvalidRequest("messages: the last one should be the user's.")
    request = turn_request("messages", messages, RequestFiles(), ExistingSession(body.id), body.to_overrides())
    is_edit = body.trigger == "regenerate-message" or body.message_id
    request = replace(
        request,
        # The SDK gives each new message an ID of its own, so the same body again is never a second message.
        # It never retries by itself, so each regeneration is meant.
        attempt=None if is_edit else current_attempt(is_marked=bool(last.id)),
        sources=body.to_sources(),
        if_busy=body.if_busy,
        idempotency_key=header.idempotency_key,
        message_id=last.id,
    )
    replaces = _replaced_turn(session.id, body, request.message) if session and is_edit else None
    return _stream(start_turn(body.id, session, body.profile, replace(request, replaces=replaces)))


@routes.get("/<session_id>/stream", responses={200: _EVENTS, 204: None})
def resume_ui_stream(path: ThreadPath) -> Response:
    """Replay the running reply from its start, or answer 204 if there is none."""
    if not ((session := find_session(path.session_id)) and session.running_turn):
        return Response(status=204)
    return _stream(service().turns.follow(caller(), session.id, session.running_turn))


@routes.get("/<session_id>/messages", responses={200: UIMessagePage})
def list_ui_messages(path: ThreadPath, query: Paged) -> Response:
    """The latest turns as the SDK's messages, oldest first. `next_cursor` leads to earlier ones."""
    page = latest_turns(path.session_id, query)
    items = [message for turn in page.items for message in ui_messages(turn)]
    return json_response(UIMessagePage(items=items, next_cursor=page.next_cursor))


def _resume(session: Session, number: int, parts: object, idempotency_key: str | None) -> Response:
    turn = service().turns.get(caller(), session.id, number)
    if not (isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
        raise InvalidRequest("messages: the parts of the last one should be a list of objects.")
    answers = new_answers(parts, calls_of(turn.content), idempotency_key)
    handle = service().pipeline.resume(caller(), session.id, number, answers)
    return _stream(handle, answers.step_after(turn.content) if handle.turn.number == number else 1)


def _replaced_turn(session_id: str, body: UIChat, text: str) -> int | None:
    """The turn that an edit or a regeneration replaces. It is None for a message that was never stored."""
    turns, message_ids = service().turns, [body.messages[-1].id, body.message_id]
    for number in filter(None, map(turn_number, message_ids)):
        if not turns.get(caller(), session_id, number).superseded_by:
            return number
    if message_ids[0] and (named := turns.find_by_message_id(caller(), session_id, message_ids[0])):
        return named.number
    earlier = {message.id for message in body.messages[:-1] if message.id}
    for latest in turns.page(caller(), session_id, PageRequest(1, descending=True)).items:
        is_earlier = latest.message_id in earlier or latest.number in map(turn_number, earlier)
        if latest.message == text and not is_earlier:
            return latest.number
    return None


def _stream(handle: TurnHandle, first_step: int = 1) -> Response:
    return UIStream(handle, first_step).response({PROTOCOL_HEADER: "v1", "X-Session-Id": handle.session.id})


def _named_tool(name: str, tool: dict[str, Any]) -> dict[str, Any]:
    return {"name": name} | {"parameters" if field == "inputSchema" else field: value for field, value in tool.items()}
