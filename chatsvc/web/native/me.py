"""Routes for who the caller is, and for all of their data."""

import json
from base64 import b64encode
from datetime import datetime
from functools import partial

from flask import Response

from chatsvc.domain import memories, sessions, turns
from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.files import MAX_ATTACHMENTS
from chatsvc.sessions.own_data import OwnRecord
from chatsvc.storage.history import WrittenSummary
from chatsvc.turns.view import TurnView
from chatsvc.web.context import blueprint, caller, costly, json_response, service, view
from chatsvc.web.native.files import BYTES, File
from chatsvc.web.native.memories import Memory
from chatsvc.web.native.schema import Schema
from chatsvc.web.native.schemas import Session, Turn

routes = blueprint("access", "/api/v1", name="me")


class SizeLimits(Schema):
    """The limits that a frontend should check before it uploads anything."""

    file_bytes: int
    request_bytes: int
    attachments: int
    """Of one message."""


class Me(Schema):
    """The caller, as the service reads their token, and the settings that their frontend needs."""

    user: str
    scopes: list[Scope]
    timezone: str
    """The zone in which the service counts days."""
    limits: SizeLimits


class Summary(Schema):
    """What a model has written about a session's turns up to number `through`."""

    session_id: str
    through: int
    text: str
    created_at: datetime


@routes.get("/me", responses={200: Me})
def get_me() -> Response:
    """Read the caller's name and scopes."""
    return json_response(describe_caller(caller()))


def describe_caller(user: Caller) -> Me:
    """What `GET /me` tells this caller."""
    settings, scopes = service().settings, [scope for scope in Scope if user.has_scope(scope)]
    limits = SizeLimits(
        file_bytes=settings.limits.file_bytes, request_bytes=settings.limits.request_bytes, attachments=MAX_ATTACHMENTS
    )
    return Me(user=user.user, scopes=scopes, timezone=str(settings.timezone), limits=limits)


@routes.get("/me/export", responses={200: {"content": {"application/x-ndjson": {"schema": BYTES}}}})
def export_own_data() -> Response:
    """Download all of the caller's data, as lines of JSON. Each has a `type` and its `data`."""
    line = partial(_line, view())
    headers = {"Content-Disposition": 'attachment; filename="my-data.jsonl"', "X-Accel-Buffering": "no"}
    return Response(map(line, service().own_data.export(caller())), mimetype="application/x-ndjson", headers=headers)


@routes.delete("/me", responses={204: None})
@costly
def delete_own_data() -> Response:
    """Delete all of the caller's sessions, files and memories."""
    service().own_data.delete(caller())
    return Response(status=204)


def _line(its_view: TurnView, record: OwnRecord) -> str:
    """A record in the form that the other routes give it, so that it shows no more than they do."""
    match record:
        case sessions.Session():
            kind, data = "session", Session.model_validate(record).model_dump(mode="json")
        case turns.Turn():
            kind, data = "turn", Turn.model_validate(its_view.turn(record)).model_dump(mode="json")
        case WrittenSummary():
            kind, data = "summary", Summary.model_validate(record).model_dump(mode="json")
        case memories.Memory():
            kind, data = "memory", Memory.model_validate(record).model_dump(mode="json")
        case (file, content):
            kind, data = "file", File.model_validate(file).model_dump(mode="json")
            data["content"] = b64encode(content).decode()
        case _:
            kind, data = (
                "usage",
                {"day": record.key, "prompt_tokens": record.prompt_tokens, "reply_tokens": record.reply_tokens},
            )
    return json.dumps({"type": kind, "data": data}, ensure_ascii=False) + "\n"
