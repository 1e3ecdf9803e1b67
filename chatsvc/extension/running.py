"""A started `ChatSvc`: its service and its Flask application, and turns that are taken with no HTTP."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from chatsvc.app import Service
from chatsvc.auth.tokens import MAX_USER_CHARS, is_valid_user
from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.events import Delta
from chatsvc.domain.paging import iter_pages
from chatsvc.domain.requests import ExistingSession, NewSession, TurnRequest
from chatsvc.domain.turns import Turn as StoredTurn
from chatsvc.domain.validation import describe_errors
from chatsvc.turns.stream import TurnHandle
from chatsvc.web.application import create_app
from chatsvc.web.inputs import Idempotent
from chatsvc.web.native import sessions
from chatsvc.web.native.schemas import Session, Turn
from chatsvc.web.native.turn_inputs import NewTurn, Resume

M = TypeVar("M", bound=BaseModel)


class ReplyStream:
    """A reply that is being written. Iterate over it for the pieces of its text. It goes on even if nobody does."""

    def __init__(self, running: "Running", handle: TurnHandle) -> None:
        self._running = running
        self._handle = handle

    @property
    def session_id(self) -> str:
        """The session that the message was stored in."""
        return self._handle.turn.session_id

    def __iter__(self) -> Iterator[str]:
        yield from (event.text for event in self._handle.events() if isinstance(event, Delta))
        self.wait()

    def wait(self) -> Turn:
        """The turn, once it has ended or is waiting. Raises ChatError if it fails."""
        (turn := self._handle.wait()).raise_if_failed()
        return self._running.shown(turn)

    def cancel(self) -> Turn:
        """Stop the reply, and keep what there is of it."""
        return self._running.shown(self._handle.cancel())


class Running:
    """Arguments are checked as the routes check their bodies. `ChatSvc` describes the methods."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.application = create_app(service)

    def create_session(self, user: str, fields: Mapping[str, Any]) -> Session:
        """See `ChatSvc.create_session`."""
        return Session.model_validate(_checked(sessions.NewSession, fields).create(self.service, _backend(user)))

    def send(self, user: str, session_id: str | None, profile: str, key: str | None, fields: Mapping[str, Any]) -> Turn:
        """See `ChatSvc.send`."""
        return self.shown(self.service.pipeline.run(_backend(user), _request(session_id, profile, key, fields)))

    def stream(
        self, user: str, session_id: str | None, profile: str, key: str | None, fields: Mapping[str, Any]
    ) -> ReplyStream:
        """See `ChatSvc.stream`."""
        return ReplyStream(
            self, self.service.pipeline.start(_backend(user), _request(session_id, profile, key, fields))
        )

    def decide(self, user: str, turn: Turn, approvals: list[dict[str, Any]], staff_member: str | None) -> Turn:
        """See `ChatSvc.decide`."""
        answers = _checked(Resume, {"approvals": approvals}).to_answers(None)
        session = self.service.sessions.get(_backend(user), turn.session_id)
        if staff_member:
            staff = Caller(_backend(staff_member).user, frozenset([Scope.AGENT]))
            return ReplyStream(self, self.service.handovers.decide(staff, session.id, turn.number, answers)).wait()
        return ReplyStream(self, self.service.pipeline.resume(_backend(user), session.id, turn.number, answers)).wait()

    def turns(self, user: str, session_id: str) -> list[Turn]:
        """See `ChatSvc.turns`."""
        pages = iter_pages(partial(self.service.turns.page, _backend(user), session_id), 200)
        return [self.shown(turn) for page in pages for turn in page]

    def shown(self, turn: StoredTurn) -> Turn:
        """A turn as its user may see it."""
        return Turn.model_validate(self.service.view(Caller(turn.user)).turn(turn))


def _backend(user: str) -> Caller:
    """The host's code is trusted as a token with the `developer` scope is."""
    if not (isinstance(user, str) and is_valid_user(user)):
        raise InvalidRequest(f"user: it should be 1 to {MAX_USER_CHARS} characters of text.")
    return Caller(user, frozenset([Scope.DEVELOPER]), is_local=True)


def _request(session_id: str | None, profile: str, key: str | None, fields: Mapping[str, Any]) -> TurnRequest:
    body, key = _checked(NewTurn, fields), _checked(Idempotent, {"Idempotency-Key": key}).idempotency_key
    target = NewSession(profile) if session_id is None else ExistingSession(session_id)
    return body.to_request(target, if_busy=body.if_busy, idempotency_key=key)


def _checked(model: type[M], fields: Mapping[str, Any]) -> M:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise InvalidRequest(describe_errors(error)) from None
