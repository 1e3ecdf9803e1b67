"""Routes for a user's sessions."""

from typing import Annotated

from flask import Response, url_for
from pydantic import Field

from chatsvc.app import Service
from chatsvc.domain import sessions
from chatsvc.domain.callers import Caller
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.text import digest
from chatsvc.domain.turns import MAX_TURN_NUMBER, PastTurn
from chatsvc.domain.validation import Comment, Instant, Language, Metadata, Name, Query, Text, Title
from chatsvc.sessions.supplied_turns import MAX_IMPORTED_TURNS
from chatsvc.web.context import blueprint, caller, json_response, service, view
from chatsvc.web.inputs import Body, Idempotent, Paged, SessionPath, accepted_languages
from chatsvc.web.native.schemas import Session, SessionPage
from chatsvc.web.native.session_events import LIVE_EVENTS, Listening, stream_session

routes = blueprint("sessions", "/api/v1/sessions")


class SessionChange(Body):
    """The fields to change. Those left out stay as they are."""

    title: Title | None = None
    metadata: Metadata | None = None
    """Any JSON object, for the frontend's own use. It is replaced whole."""
    backend_metadata: Metadata | None = None
    """The same, for what the user must not be able to change. Needs `developer`. Hooks and tools are sent it."""
    language: Language | None = None
    """A tag such as `zh-CN`, for notices where the user's messages do not tell. A new session has `Accept-Language`."""


class NewSession(SessionChange):
    """A session to create."""

    profile: Name | None = None

    def create(self, chatsvc: Service, owner: Caller, key: str | None = None) -> sessions.Session:
        """Create it, unless that was done under this idempotency key."""
        profile = self.profile or chatsvc.profiles.default_for(owner)
        return chatsvc.sessions.create(
            owner,
            profile,
            self.title,
            self.metadata,
            backend_metadata=self.backend_metadata,
            language=self.language,
            client_id=key and f"key {digest(key)}",
        )


class Handover(Body):
    """A request for a human."""

    reason: Comment | None = None
    """Shown to staff."""


class Contact(Body):
    """How staff can reach the user. Null takes it back."""

    contact: Annotated[Text, Field(max_length=500)] | None
    """Any text, such as an email address."""


class SessionSearch(Paged):
    """The query for a page of the caller's sessions."""

    q: Query | None = None
    """Words that a title, or one turn, must all hold."""
    profile: Annotated[Text, Field(max_length=255)] | None = None
    """A profile's name."""


class Fork(Body):
    """How much of a session to copy."""

    through: int | None = Field(None, ge=0, le=MAX_TURN_NUMBER)
    """The last turn to keep. Unset: all of them."""


class ImportedTurn(Body):
    """A turn that took place elsewhere."""

    message: Text
    reply: Text
    created_at: Instant | None = Field(None, strict=False)


class Import(Body):
    """Turns to add to a session."""

    turns: list[ImportedTurn] = Field(fail_fast=True, max_length=MAX_IMPORTED_TURNS)


@routes.post("", responses={201: Session})
def create_session(header: Idempotent, body: NewSession) -> Response:
    """Create a session."""
    session = body.model_copy(update={"language": body.language or next(accepted_languages(), None)}).create(
        service(), caller(), header.idempotency_key
    )
    response = json_response(Session.model_validate(session), 201)
    response.location = url_for(".get_session", session_id=session.id)
    return response


@routes.get("", responses={200: SessionPage})
def list_sessions(query: SessionSearch) -> Response:
    """List or search the caller's sessions, latest activity first."""
    request = PageRequest(query.limit, query.cursor, descending=True)
    return json_response(SessionPage.model_validate(service().sessions.page(caller(), query.q, query.profile, request)))


@routes.get("/<session_id>", responses={200: Session})
def get_session(path: SessionPath) -> Response:
    """Read a session."""
    return json_response(Session.model_validate(service().sessions.get(caller(), path.session_id)))


@routes.patch("/<session_id>", responses={200: Session})
def update_session(path: SessionPath, body: SessionChange) -> Response:
    """Rename a session, or replace its metadata."""
    session = service().sessions.update(
        caller(), path.session_id, body.title, body.metadata, body.backend_metadata, body.language
    )
    return json_response(Session.model_validate(session))


@routes.delete("/<session_id>", responses={204: None})
def delete_session(path: SessionPath) -> Response:
    """Delete a session, and stop its running turn."""
    service().sessions.delete(caller(), path.session_id)
    return Response(status=204)


@routes.post("/<session_id>/close", responses={200: Session})
def close_session(path: SessionPath) -> Response:
    """Archive a session. Its next message makes it active again."""
    return json_response(Session.model_validate(service().sessions.close(caller(), path.session_id)))


@routes.get("/<session_id>/events", responses={200: LIVE_EVENTS})
def listen_to_session(path: SessionPath, header: Listening) -> Response:
    """Everything that happens in a session, such as other tabs' turns and messages from staff."""
    session = service().sessions.get(caller(), path.session_id)
    return stream_session(session, header, view().turn)


@routes.post("/<session_id>/handover", responses={200: Session})
def request_handover(path: SessionPath, body: Handover) -> Response:
    """Ask for a human. Any running reply is stopped, and no model answers until staff hand back or the wait is over."""
    session = service().handovers.request(caller(), path.session_id, body.reason or None)
    return json_response(Session.model_validate(session))


@routes.delete("/<session_id>/handover", responses={200: Session})
def withdraw_handover(path: SessionPath) -> Response:
    """Go back to the model, unless a human has taken the session."""
    return json_response(Session.model_validate(service().handovers.withdraw(caller(), path.session_id)))


@routes.put("/<session_id>/contact", responses={200: Session})
def leave_contact(path: SessionPath, body: Contact) -> Response:
    """Leave a way to reach the user, for staff alone."""
    session = service().handovers.leave_contact(caller(), path.session_id, (body.contact or "").strip() or None)
    return json_response(Session.model_validate(session))


@routes.post("/<session_id>/fork", responses={201: Session})
def fork_session(path: SessionPath, body: Fork) -> Response:
    """Copy a session's current turns into a new session."""
    return json_response(Session.model_validate(service().sessions.fork(caller(), path.session_id, body.through)), 201)


@routes.post("/<session_id>/import", responses={200: Session})
def import_turns(path: SessionPath, body: Import) -> Response:
    """Append turns that took place elsewhere, with no model call. The caller must be allowed `history`."""
    history = [PastTurn(turn.message, turn.reply, turn.created_at) for turn in body.turns]
    return json_response(Session.model_validate(service().sessions.import_turns(caller(), path.session_id, history)))
