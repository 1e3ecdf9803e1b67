"""For protocols whose clients name their own chats and messages. The record is the history, and not what they send."""

import re
from dataclasses import replace

from chatsvc.domain.paging import Page, PageRequest
from chatsvc.domain.requests import ExistingSession, NewSession, TurnRequest
from chatsvc.domain.sessions import SESSION_ID, Session
from chatsvc.domain.turns import Turn
from chatsvc.domain.validation import Name
from chatsvc.turns.stream import TurnHandle
from chatsvc.web.context import caller, profile_or_default, service, view
from chatsvc.web.inputs import Paged, Parameters

_OUR_FILE = re.compile(r".*/api/v1/files/(file_[0-9a-f]{32})/content")


class ThreadPath(Parameters):
    """A path that names a chat."""

    session_id: Name
    """A session's ID, or the client's own for the chat."""


def find_session(thread_id: str) -> Session | None:
    """An ID that looks like a session's must be one. Any other may have no session yet."""
    sessions = service().sessions
    if SESSION_ID.fullmatch(thread_id):
        return sessions.get(caller(), thread_id)
    return sessions.find_by_client_id(caller(), thread_id)


def start_turn(thread_id: str, session: Session | None, profile: str | None, request: TurnRequest) -> TurnHandle:
    """Take a turn in the thread's session. If there is none yet, make it with this profile."""
    if not session:
        profile = profile_or_default(profile)
        service().pipeline.check(caller(), replace(request, target=NewSession(profile)))  # a refusal stores nothing
        session = service().sessions.create(caller(), profile, client_id=thread_id)
    return service().pipeline.start(caller(), replace(request, target=ExistingSession(session.id)))


def latest_turns(thread_id: str, query: Paged) -> Page[Turn]:
    """A page of the conversation as its user sees it, oldest first. Its cursor leads to earlier turns."""
    if not (session := find_session(thread_id)):
        return Page([], None)
    page = service().turns.page(caller(), session.id, PageRequest(query.limit, query.cursor, descending=True))
    running = service().sessions.get(caller(), session.id).running_turn
    replaces = running and service().turns.get(caller(), session.id, running).replaces
    being_replaced = range(replaces, running) if running and replaces else ()
    shown = (it for it in page.items[::-1] if (it.usable or not it.finished_at) and it.number not in being_replaced)
    return Page(list(map(view().turn, shown)), page.next_cursor)


def reply_id(turn: Turn) -> str:
    """The ID of the assistant's message, with which all IDs that the service gives within the turn begin."""
    return f"turn-{turn.number}"


def message_id(turn: Turn) -> str:
    """The ID of the user's message."""
    return turn.message_id or f"{reply_id(turn)}-user"


def turn_number(given_id: str | None) -> int | None:
    """The number of the turn, if this is an ID that the service gave."""
    found = re.fullmatch(r"turn-([0-9]{1,9})(-.+)?", given_id or "")
    return int(found[1]) if found else None


def own_file_id(url: object) -> str | None:
    """A reloaded message names its files by their addresses here, and may be sent back so."""
    found = _OUR_FILE.fullmatch(str(url)[:1000])
    return found[1] if found else None
