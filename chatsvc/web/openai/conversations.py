"""`/v1/conversations`. A conversation is a session, under the same ID."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Literal

from flask import Response
from pydantic import Field

from chatsvc.domain.callers import Scope
from chatsvc.domain.errors import InvalidRequest, NotFound
from chatsvc.domain.messages import pair_into_turns, read_messages
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import PastTurn
from chatsvc.domain.validation import Metadata, Name
from chatsvc.storage.sql.paging import cursor_after
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.inputs import Body, Parameters, SessionPath
from chatsvc.web.openai.items import Item, item_list, items_of, turn_number
from chatsvc.web.openai.requests import OBJECT

routes = blueprint("OpenAI conversations", "/v1/conversations")


class ConversationChange(Body):
    """A conversation's new metadata."""

    metadata: Metadata | None = None


class NewConversation(ConversationChange):
    """A conversation to create."""

    items: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    model: Name = "default"
    """The profile. The first response may name another."""


class NewItems(Body):
    """Items to add to a conversation."""

    items: list[dict[str, Any]] = Field(fail_fast=True, min_length=1)


class ItemQuery(Parameters):
    """The query for a page of items."""

    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None


class ItemPath(SessionPath):
    """A path that names an item."""

    item_id: str


@routes.post("", responses={200: OBJECT})
def create_conversation(body: NewConversation) -> Response:
    """Create a conversation. Items need `developer`."""
    history = _history(body.items) if body.items else []
    return _conversation(service().sessions.create(caller(), body.model, None, body.metadata, history))


@routes.get("/<session_id>", responses={200: OBJECT})
def get_conversation(path: SessionPath) -> Response:
    """Read a conversation."""
    return _conversation(service().sessions.get(caller(), path.session_id))


@routes.post("/<session_id>", responses={200: OBJECT})
def update_conversation(path: SessionPath, body: ConversationChange) -> Response:
    """Replace a conversation's metadata."""
    return _conversation(service().sessions.update(caller(), path.session_id, None, body.metadata))


@routes.delete("/<session_id>", responses={200: OBJECT})
def delete_conversation(path: SessionPath) -> Response:
    """Delete a conversation with its items."""
    service().sessions.delete(caller(), path.session_id)
    return json_response({"id": path.session_id, "object": "conversation.deleted", "deleted": True})


@routes.post("/<session_id>/items", responses={200: OBJECT})
def create_items(path: SessionPath, body: NewItems) -> Response:
    """Append whole turns. Needs `developer`."""
    history = _history(body.items)
    session = service().sessions.import_turns(caller(), path.session_id, history)
    added = PageRequest(len(history), cursor_after(session.turn_count - len(history)))
    turns = service().turns.page(caller(), session.id, added).items
    return json_response(item_list([item for turn in turns for item in items_of(turn)]))


@routes.get("/<session_id>/items", responses={200: OBJECT})
def list_items(path: SessionPath, query: ItemQuery) -> Response:
    """List a conversation's items, newest first by default."""
    items = list(islice(_items(path.session_id, query), query.limit + 1))
    return json_response(item_list(items[: query.limit], has_more=len(items) > query.limit))


@routes.get("/<session_id>/items/<item_id>", responses={200: OBJECT})
def get_item(path: ItemPath) -> Response:
    """Read one item."""
    turn = service().turns.get(caller(), path.session_id, turn_number(path.session_id, path.item_id))
    if not (item := next((item for item in items_of(turn) if item["id"] == path.item_id), None)):
        raise NotFound("There is no such item.")
    return json_response(item)


@routes.delete("/<session_id>/items/<item_id>")
def delete_item(path: ItemPath) -> Response:
    """Always refused: a transcript is never rewritten."""
    service().sessions.get(caller(), path.session_id)
    raise InvalidRequest(
        "Single items cannot be deleted. Branch with previous_response_id, or delete the conversation."
    )


def _history(items: list[dict[str, Any]]) -> list[PastTurn]:
    caller().require(Scope.DEVELOPER, "Supplying history")
    try:
        return pair_into_turns(read_messages(items))
    except ValueError as error:
        raise InvalidRequest(f"items: {error}.") from None


def _items(session_id: str, query: ItemQuery) -> Iterator[Item]:
    step, cursor = -1 if query.order == "desc" else 1, None
    if query.after:
        turn = service().turns.get(caller(), session_id, turn_number(session_id, query.after))
        yield from (item for item in items_of(turn)[::step][1:] if item["id"] != query.after)
        cursor = cursor_after(turn.number)
    while True:
        page = service().turns.page(caller(), session_id, PageRequest(query.limit, cursor, step < 0))
        yield from (item for turn in page.items for item in items_of(turn)[::step])
        if not (cursor := page.next_cursor):
            return


def _conversation(session: Session) -> Response:
    created = int(session.created_at.timestamp())
    return json_response(
        {"id": session.id, "object": "conversation", "created_at": created, "metadata": session.metadata}
    )
