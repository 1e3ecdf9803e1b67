"""`/v1/conversations`. A conversation is a session, under the same ID."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Literal

from flask import Response
from pydantic import Field

from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.sent_messages import SentMessage
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.domain.validation import Metadata, Name
from chatsvc.storage.sql.paging import cursor_after
from chatsvc.web.adapter.files import RequestFiles
from chatsvc.web.adapter.requests import parse_messages, parse_transcript
from chatsvc.web.context import blueprint, caller, json_response, profile_or_default, service
from chatsvc.web.inputs import Body, Parameters, SessionPath
from chatsvc.web.openai import ids
from chatsvc.web.openai.item_schemas import ConversationItem, Item, ItemList
from chatsvc.web.openai.items import item_list, items_of, with_references_resolved, without_item
from chatsvc.web.openai.requests import Items
from chatsvc.web.openai.schemas import Conversation, Deletion
from chatsvc.web.retries import openai_attempt

routes = blueprint("OpenAI conversations", "/v1/conversations")


class ConversationChange(Body):
    """A conversation's new metadata."""

    metadata: Metadata | None = None


class NewConversation(ConversationChange):
    """A conversation to create."""

    items: Items | None = None
    model: Name | None = None
    """The profile. The first response may name another."""


class NewItems(Body):
    """Items to add to a conversation."""

    items: Items = Field(min_length=1)


class ItemQuery(Parameters):
    """The query for a page of items."""

    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None


class ItemPath(SessionPath):
    """A path that names an item."""

    item_id: str


@routes.post("", responses={200: Conversation})
def create_conversation(body: NewConversation) -> Response:
    """Create a conversation. For the assistant's items, the caller must be allowed `history`."""
    transcript = parse_transcript("items", _messages(body.items or []), RequestFiles())
    if transcript.results:
        raise InvalidRequest("items: a function_call_output should follow its function_call.")
    profile = profile_or_default(body.model)
    return _conversation(
        service().sessions.create_conversation(caller(), profile, body.metadata, transcript.turns, openai_attempt())
    )


@routes.get("/<session_id>", responses={200: Conversation})
def get_conversation(path: SessionPath) -> Response:
    """Read a conversation."""
    return _conversation(service().sessions.get(caller(), path.session_id))


@routes.post("/<session_id>", responses={200: Conversation})
def update_conversation(path: SessionPath, body: ConversationChange) -> Response:
    """Replace a conversation's metadata."""
    return _conversation(service().sessions.update(caller(), path.session_id, None, body.metadata))


@routes.delete("/<session_id>", responses={200: Deletion})
def delete_conversation(path: SessionPath) -> Response:
    """Delete a conversation with its items."""
    service().sessions.delete(caller(), path.session_id)
    return json_response(Deletion(id=path.session_id, object="conversation.deleted"))


@routes.post("/<session_id>/items", responses={200: ItemList})
def create_items(path: SessionPath, body: NewItems) -> Response:
    """Append items. For the assistant's, the caller must be allowed `history`, unless they are on record."""
    messages = _messages(body.items)
    added = service().editor.add(caller(), path.session_id, messages, RequestFiles().attach, openai_attempt())
    old = {item.id for item in items_of(added.before)} if added.before else set()
    items = [item for turn in added.turns for item in items_of(turn) if item.id not in old]
    return json_response(item_list(items[-len(messages) :] if added.is_retry else items))


@routes.get("/<session_id>/items", responses={200: ItemList})
def list_items(path: SessionPath, query: ItemQuery) -> Response:
    """List a conversation's items, newest first by default."""
    items = list(islice(_items(path.session_id, query), query.limit + 1))
    return json_response(item_list(items[: query.limit], has_more=len(items) > query.limit))


@routes.get("/<session_id>/items/<item_id>", responses={200: ConversationItem})
def get_item(path: ItemPath) -> Response:
    """Read one item."""
    number, item_id = _place(path)
    turn = service().turns.get(caller(), path.session_id, number)
    if not (item := next((item for item in _listed_items(turn) if item.id == item_id), None)):
        raise ids.no_such_item()
    return json_response(item)


@routes.delete("/<session_id>/items/<item_id>", responses={200: Conversation})
def delete_item(path: ItemPath) -> Response:
    """Erase one item, with the summaries and stored prompts that may quote it."""
    number, item_id = _place(path)
    without = partial(without_item, item_id=item_id)
    return _conversation(service().eraser.erase_item(caller(), path.session_id, number, without))


def _place(path: ItemPath) -> tuple[int, str]:
    """An item's turn and ID. A message that was added and answered later has moved to the turn that answered it."""
    turn = service().turns.get(caller(), path.session_id, _turn_number(path.session_id, path.item_id))
    if turn.imported and turn.superseded_by and path.item_id == ids.message_item_id(turn):
        answered = service().turns.get(caller(), path.session_id, turn.superseded_by)
        if (answered.replaces, answered.subject) == (turn.number, turn.subject):
            return answered.number, ids.message_item_id(answered)
    return turn.number, path.item_id


def _messages(items: Items) -> list[SentMessage]:
    messages = parse_messages("items", with_references_resolved(items))
    if any(message.role == "system" for message in messages):
        raise InvalidRequest("items: a conversation keeps no system or developer message; send it as instructions.")
    return messages


def _turn_number(session_id: str, item_id: str) -> int:
    its_session, number = ids.parse_item_id(item_id)
    if its_session != session_id:
        raise ids.no_such_item()
    return number


def _listed_items(turn: Turn) -> list[Item]:
    """A turn that later prompts leave out, such as a failed one, has none."""
    return items_of(turn) if turn.usable or turn.status == "waiting" else []


def _items(session_id: str, query: ItemQuery) -> Iterator[Item]:
    step, cursor = -1 if query.order == "desc" else 1, None
    if query.after:
        turn = service().turns.get(caller(), session_id, _turn_number(session_id, query.after))
        items = _listed_items(turn)[::step]
        # If that item has been deleted, as by a loop that deletes what it lists, the rest of its turn follows.
        yield from items[next((index + 1 for index, item in enumerate(items) if item.id == query.after), 0) :]
        cursor = cursor_after(turn.number)
    while True:
        page = service().turns.page(caller(), session_id, PageRequest(query.limit, cursor, step < 0))
        yield from (item for turn in page.items for item in _listed_items(turn)[::step])
        if not (cursor := page.next_cursor):
            return


def _conversation(session: Session) -> Response:
    created = int(session.created_at.timestamp())
    return json_response(Conversation(id=session.id, created_at=created, metadata=session.metadata))
