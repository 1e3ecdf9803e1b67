"""Routes with which staff take part in users' sessions. They need `agent`, apart from those that only listen."""

from typing import Self

from flask import Response
from pydantic import Field, model_validator

from chatsvc.domain.sessions import Handler
from chatsvc.domain.tools import MAX_TOOLS
from chatsvc.domain.validation import Metadata, Name, Text
from chatsvc.web import openapi, sse
from chatsvc.web.admin.routes import admin_blueprint
from chatsvc.web.admin.schemas import ArchivedSession, ArchivedTurn, Inbox, InboxEvent
from chatsvc.web.context import caller, json_response, service
from chatsvc.web.inputs import Body, Idempotent, SessionPath, TurnPath
from chatsvc.web.native.session_events import LIVE_EVENTS, Listening, stream_session
from chatsvc.web.native.turn_inputs import CallApproval, Resume

routes = admin_blueprint("staff")


class StaffChange(Body):
    """Who is to have a session. Or else, its backend's metadata."""

    handler: Handler | None = None
    assignee: Name | None = None
    """With `human`, who takes the session. Left out: the caller. Null: nobody, so that it waits for staff."""
    force: bool = False
    """Go ahead even if another member of staff has it."""
    backend_metadata: Metadata | None = None
    """It is replaced whole. Needs `admin`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.handler is None) == (self.backend_metadata is None):
            raise ValueError("give either handler or backend_metadata")
        if self.assignee and self.handler != "human":
            raise ValueError("assignee: it goes only with the handler 'human'")
        return self


class StaffMessage(Body):
    """A message to the user."""

    text: Text
    force: bool = False
    """Write even if another member of staff has the session. They keep it."""


class StaffApprovals(Body):
    """Decisions on the calls that await staff."""

    approvals: list[CallApproval] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


@routes.patch("/sessions/<session_id>", responses={200: ArchivedSession})
def change_session(path: SessionPath, body: StaffChange) -> Response:
    """Take a session over, or hand it back."""
    if body.backend_metadata is not None:
        session = service().archive.set_backend_metadata(caller(), path.session_id, body.backend_metadata)
    elif body.handler == "bot":
        session = service().handovers.hand_back(caller(), path.session_id, force=body.force)
    else:
        assignee = body.assignee if "assignee" in body.model_fields_set else caller().user
        session = service().handovers.assign(caller(), path.session_id, assignee, force=body.force)
    return json_response(ArchivedSession.model_validate(session))


@routes.post("/sessions/<session_id>/messages", responses={201: ArchivedTurn})
def write_message(path: SessionPath, header: Idempotent, body: StaffMessage) -> Response:
    """Write to the user. If nobody has the session, the caller takes it."""
    turn = service().handovers.write(caller(), path.session_id, body.text, header.idempotency_key, force=body.force)
    return json_response(ArchivedTurn.model_validate(turn), 201)


@routes.post("/sessions/<session_id>/turns/<int:number>/resume", responses={200: ArchivedTurn})
def decide_calls(path: TurnPath, header: Idempotent, body: StaffApprovals) -> Response:
    """Approve or deny the calls that await staff. It answers when the turn has ended or waits again."""
    answers = Resume(approvals=body.approvals).to_answers(header.idempotency_key)
    turn = service().handovers.decide(caller(), path.session_id, path.number, answers).wait()
    turn.raise_if_failed()
    return json_response(ArchivedTurn.model_validate(turn))


@routes.get("/sessions/<session_id>/events", responses={200: LIVE_EVENTS})
def listen_to_any_session(path: SessionPath, header: Listening) -> Response:
    """Everything that happens in any session."""
    return stream_session(service().archive.session_to_listen_to(caller(), path.session_id), header, lambda _: True)


@routes.get("/inbox/events", responses={200: openapi.stream_of(InboxEvent)})
def listen_to_inbox() -> Response:
    """The sessions that need staff, now and after each change."""
    return sse.stream(
        sse.event(Inbox.model_validate(inbox).model_dump(mode="json"), "inbox") if inbox else sse.HEARTBEAT
        for inbox in service().inbox.watch(caller())
    )
