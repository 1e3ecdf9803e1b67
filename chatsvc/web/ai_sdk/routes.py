"""The AI SDK's UI message stream. A chat's ID is a session's ID, and only the new message is read from the body."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from flask import Response
from pydantic import ConfigDict, Field

from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.events import Delta, Done, Event, Heartbeat, Start
from chatsvc.domain.messages import read_message
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.requests import ExistingSession, TurnRequest
from chatsvc.domain.turns import Turn
from chatsvc.domain.validation import Name
from chatsvc.turns.handle import TurnHandle
from chatsvc.web import sse
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.inputs import Body, Idempotent, Paged, SessionPath
from chatsvc.web.native.schema import Schema

PROTOCOL_HEADER = "X-Vercel-AI-UI-Message-Stream"
routes = blueprint("AI SDK", "/api/v1/ai-sdk/chat")
_EVENTS = {"content": sse.STREAM_CONTENT}


class UIMessage(Body):
    """One of the SDK's messages."""

    model_config = ConfigDict(extra="allow")

    id: Name | None = None


class UIChat(Body):
    """What the SDK's default transport posts."""

    model_config = ConfigDict(extra="ignore")

    id: str
    messages: list[UIMessage] = Field(fail_fast=True, min_length=1)
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = Field(None, alias="messageId")
    if_busy: Literal["reject", "interrupt"] = "interrupt"
    """The SDK's `stop()` only disconnects, so by default the next message stops the reply."""


class UIMessagePage(Schema):
    """A page of turns, as the SDK's messages."""

    items: list[dict[str, Any]]
    next_cursor: str | None


@routes.post("", responses={200: _EVENTS})
def send_ui_message(header: Idempotent, body: UIChat) -> Response:
    """Send, edit or regenerate."""
    last = body.messages[-1]
    try:
        message = read_message(last.model_extra)
    except ValueError as error:
        raise InvalidRequest(f"messages: {error}.") from None
    if message.role != "user":
        raise InvalidRequest("messages: the last one should be the user's.")
    is_edit = body.trigger == "regenerate-message" or body.message_id
    replaces = _replaced_turn(body, last.id, message.content) if is_edit else None
    request = TurnRequest(
        ExistingSession(body.id),
        message.content,
        replaces=replaces,
        if_busy=body.if_busy,
        idempotency_key=header.idempotency_key,
        message_id=last.id,
    )
    return _stream(service().pipeline.start(caller(), request))


@routes.get("/<session_id>/stream", responses={200: _EVENTS, 204: None})
def resume_ui_stream(path: SessionPath) -> Response:
    """Replay the running reply from its start, or answer 204 if there is none."""
    number = service().sessions.get(caller(), path.session_id).running_turn
    return _stream(service().turns.follow(caller(), path.session_id, number)) if number else Response(status=204)


@routes.get("/<session_id>/messages", responses={200: UIMessagePage})
def list_ui_messages(path: SessionPath, query: Paged) -> Response:
    """The latest turns as the SDK's messages, oldest first. `next_cursor` leads to earlier ones."""
    page = service().turns.page(caller(), path.session_id, PageRequest(query.limit, query.cursor, descending=True))
    running = service().sessions.get(caller(), path.session_id).running_turn
    replaces = running and service().turns.get(caller(), path.session_id, running).replaces
    being_replaced = range(replaces, running) if running and replaces else ()
    items = []
    for turn in reversed(page.items):
        is_failed_edit = turn.replaces and not turn.usable and turn.finished_at
        if is_failed_edit or turn.number in being_replaced:
            continue
        if turn.usable or not turn.finished_at:
            items.append(_ui_message(turn.message_id or f"turn-{turn.number}-user", "user", turn.message, turn))
        if turn.usable and turn.reply:
            items.append(_ui_message(f"turn-{turn.number}", "assistant", turn.reply, turn))
    return json_response(UIMessagePage(items=items, next_cursor=page.next_cursor))


def _ui_message(message_id: str, role: str, text: str, turn: Turn) -> dict[str, Any]:
    return {
        "id": message_id,
        "role": role,
        "parts": [{"type": "text", "text": text}],
        "metadata": {"turn": turn.number},
    }


def _replaced_turn(chat: UIChat, message_id: str | None, text: str) -> int | None:
    """The turn that an edit or a regeneration replaces. It is None for a message that was never stored."""
    turns = service().turns
    for name in (message_id, chat.message_id):
        if ours := re.fullmatch(r"turn-([0-9]{1,9})(-user)?", name or ""):
            turn = turns.get(caller(), chat.id, int(ours[1]))
            if not turn.superseded_by:
                return turn.number
    if message_id and (named := turns.find_by_message_id(caller(), chat.id, message_id)):
        return named.number
    latest = turns.page(caller(), chat.id, PageRequest(1, descending=True)).items
    return latest[0].number if latest and latest[0].message == text else None


def _stream(handle: TurnHandle) -> Response:
    return sse.stream(_encode_events(handle.events()), {PROTOCOL_HEADER: "v1"})


def _encode_events(events: Iterable[Event]) -> Iterator[str]:
    for event in events:
        match event:
            case Delta(text):
                yield sse.event({"type": "text-delta", "id": "reply", "delta": text})
            case Start(turn):
                metadata = {"turn": turn.number}
                yield sse.event({"type": "start", "messageId": f"turn-{turn.number}", "messageMetadata": metadata})
                yield sse.event({"type": "text-start", "id": "reply"})
            case Done(turn):
                yield sse.event({"type": "text-end", "id": "reply"})
                reason = (turn.finish_reason or "other").replace("_", "-")
                problem = turn.error.message if turn.error else turn.notice
                failure = {"type": "error", "errorText": problem} if problem else None
                yield sse.event(failure or {"type": "finish", "finishReason": reason})
                yield sse.END
            case Heartbeat():
                yield sse.HEARTBEAT
