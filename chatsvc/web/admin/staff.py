"""Routes with which staff take part in users' sessions. They need `agent`, apart from those that only listen."""

from typing import Self

from flask import Response
from pydantic import Field, model_validator

from chatsvc.domain.files import MAX_ATTACHMENTS
from chatsvc.domain.sessions import Handler
from chatsvc.domain.tools import MAX_TOOLS
from chatsvc.domain.validation import Comment, Metadata, Name, Text
from chatsvc.web import openapi, sse
from chatsvc.web.admin.routes import admin_blueprint
from chatsvc.web.admin.schemas import ArchivedSession, ArchivedTurn, Inbox, InboxEvent, Note, NoteList
from chatsvc.web.context import caller, json_response, service
from chatsvc.web.inputs import Body, Idempotent, SessionPath, TurnPath
from chatsvc.web.native.session_events import LIVE_EVENTS, Listening, stream_session
from chatsvc.web.native.turn_inputs import CallApproval, Resume

routes = admin_blueprint("staff")


class StaffChange(Body):
    """Who is to have a session, and whether its case is open. Or else, its backend's metadata."""

    handler: Handler | None = None
    assignee: Name | None = None
    """With `human`, who takes the session. Left out: the caller. Null: nobody, so that it waits for staff."""
    needs_follow_up: bool | None = None
    """False closes its case. True keeps it in the inbox, even once it is handed back."""
    force: bool = False
    """Go ahead even if another member of staff has it."""
    backend_metadata: Metadata | None = None
    """It is replaced whole. Needs `admin`."""
    profile: Name | None = None
    """The profile of its next turns. Needs `admin`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.handler is None and self.needs_follow_up is None) == (
            self.backend_metadata is None and not self.profile
        ):
            raise ValueError("give either backend_metadata, profile or both, or else handler, needs_follow_up or both")
        if self.assignee and self.handler != "human":
            raise ValueError("assignee: it goes only with the handler 'human'")
        return self


class StaffMessage(Body):
    """A message to the user."""

    text: Text = ""
    attachments: list[Name] = Field([], max_length=MAX_ATTACHMENTS)
    """The IDs of files that the caller has uploaded. The user gets copies."""
    force: bool = False
    """Write even if another member of staff has the session. They keep it."""


class StaffApprovals(Body):
    """Decisions on the calls that await staff."""

    approvals: list[CallApproval] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)
    force: bool = False
    """Decide even if another member of staff has the session."""


class NewNote(Body):
    """A note for colleagues."""

    text: Comment


@routes.patch("/sessions/<session_id>", responses={200: ArchivedSession})
def change_session(path: SessionPath, body: StaffChange) -> Response:
    """Take a session over, hand it back, close its case, or change its profile."""
    desk, session_id, force = service().handovers, path.session_id, body.force
    if body.backend_metadata is not None:
        session = service().archive.set_backend_metadata(caller(), session_id, body.backend_metadata)
    if body.profile:
        session = service().archive.set_profile(caller(), session_id, body.profile)
    if body.needs_follow_up is not None:
        session = desk.set_case(caller(), session_id, is_open=body.needs_follow_up, force=force)
    if body.handler == "bot":
        session = desk.hand_back(caller(), session_id, force=force)
    elif body.handler:
        assignee = body.assignee if "assignee" in body.model_fields_set else caller().user
        session = desk.assign(caller(), session_id, assignee, force=force)
    return json_response(ArchivedSession.model_validate(session))


@routes.post("/sessions/<session_id>/messages", responses={201: ArchivedTurn})
def write_message(path: SessionPath, header: Idempotent, body: StaffMessage) -> Response:
    """Write to the user. If nobody has the session, the caller takes it."""
    turn = service().handovers.write(
        caller(), path.session_id, body.text, body.attachments, header.idempotency_key, force=body.force
    )
    return json_response(ArchivedTurn.model_validate(turn), 201)


@routes.post("/sessions/<session_id>/turns/<int:number>/resume", responses={200: ArchivedTurn})
def decide_calls(path: TurnPath, header: Idempotent, body: StaffApprovals) -> Response:
    """Approve or deny the calls that await staff. It answers with the turn that has the outcome."""
    answers = Resume(approvals=body.approvals).to_answers(header.idempotency_key)
    turn = service().handovers.decide(caller(), path.session_id, path.number, answers, force=body.force).wait()
    turn.raise_if_failed()
    return json_response(ArchivedTurn.model_validate(turn))


@routes.get("/sessions/<session_id>/notes", responses={200: NoteList})
def list_notes(path: SessionPath) -> Response:
    """Read what staff have noted about a session."""
    return json_response(NoteList.model_validate({"items": service().archive.notes(caller(), path.session_id)}))


@routes.post("/sessions/<session_id>/notes", responses={201: Note})
def add_note(path: SessionPath, body: NewNote) -> Response:
    """Add a note that neither the user nor the model sees."""
    return json_response(Note.model_validate(service().handovers.add_note(caller(), path.session_id, body.text)), 201)


@routes.get("/sessions/<session_id>/events", responses={200: LIVE_EVENTS})
def listen_to_any_session(path: SessionPath, header: Listening) -> Response:
    """Everything that happens in any session."""
    return stream_session(service().archive.session_to_listen_to(caller(), path.session_id), header, lambda turn: turn)


@routes.get("/inbox/events", responses={200: openapi.stream_of(InboxEvent)})
def listen_to_inbox() -> Response:
    """The sessions that need staff, now and after each change."""
    return sse.stream(
        sse.event(Inbox.model_validate(inbox).model_dump(mode="json"), "inbox") if inbox else sse.HEARTBEAT
        for inbox in service().inbox.watch(caller())
    )
