"""Routes for a user's saved memories."""

from datetime import datetime

from flask import Response

from chatsvc.domain.validation import Text
from chatsvc.web.context import blueprint, caller, costly, json_response, service
from chatsvc.web.inputs import Body, Parameters
from chatsvc.web.native.schema import Schema

routes = blueprint("memories", "/api/v1/memories")


class Memory(Schema):
    """A note that goes into the user's prompts."""

    id: str
    text: str
    session_id: str | None
    """The session in which the model saved it. It is null once the user has written or edited it."""
    turn: int | None
    created_at: datetime
    updated_at: datetime


class MemoryList(Schema):
    """All of a user's memories. They are few, so there is never a second page."""

    items: list[Memory]
    next_cursor: None = None


class MemoryText(Body):
    """What to remember."""

    text: Text


class MemoryPath(Parameters):
    """A path that names a memory."""

    memory_id: str


@routes.get("", responses={200: MemoryList})
def list_memories() -> Response:
    """List the caller's saved memories, oldest first."""
    return json_response(MemoryList.model_validate({"items": service().memories.of(caller())}))


@routes.post("", responses={201: Memory})
def create_memory(body: MemoryText) -> Response:
    """Save a memory. If one has this text already, that one is returned."""
    return json_response(Memory.model_validate(service().memories.add(caller(), body.text)), 201)


@routes.patch("/<memory_id>", responses={200: Memory})
@costly
def update_memory(path: MemoryPath, body: MemoryText) -> Response:
    """Change a memory's text."""
    return json_response(Memory.model_validate(service().memories.change(caller(), path.memory_id, body.text)))


@routes.delete("/<memory_id>", responses={204: None})
@costly
def delete_memory(path: MemoryPath) -> Response:
    """Delete a memory. The prompts that held it show it as erased, and the turns that said it are not quoted again."""
    service().memories.delete(caller(), path.memory_id)
    return Response(status=204)
