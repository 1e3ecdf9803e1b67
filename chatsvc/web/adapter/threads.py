"""For protocols whose clients name their own chats and messages. The record is the history, and not what they send."""

import re
from dataclasses import replace

from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.lifecycle import is_in_prompts
from chatsvc.domain.paging import Page, PageRequest
from chatsvc.domain.parts import files_of
from chatsvc.domain.requests import ExistingSession, NewSession, TurnRequest
from chatsvc.domain.sessions import SESSION_ID, Session
from chatsvc.domain.text import repair_text
from chatsvc.domain.tools import Approval
from chatsvc.domain.turns import Failure, Turn
from chatsvc.domain.validation import MAX_COMMENT_CHARS, Name
from chatsvc.turns.stream import TurnHandle
from chatsvc.web.adapter.answers import Answer
from chatsvc.web.context import caller, profile_or_default, service, view
from chatsvc.web.inputs import Paged, Parameters, accepted_languages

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
        session = service().sessions.create(
            caller(), profile, language=next(accepted_languages(), None), client_id=thread_id
        )
    return service().pipeline.start(caller(), replace(request, target=ExistingSession(session.id)))


def latest_turns(thread_id: str, query: Paged) -> Page[Turn]:
    """A page of the conversation as its user sees it, oldest first. Its cursor leads to earlier turns."""
    if not (session := find_session(thread_id)):
        return Page([], None)
    page = service().turns.page(caller(), session.id, PageRequest(query.limit, query.cursor, descending=True))
    running = service().sessions.get(caller(), session.id).running_turn
    replaces = running and service().turns.get(caller(), session.id, running).replaces
    being_replaced = range(replaces, running) if running and replaces else ()
    current = (it for it in page.items[::-1] if it.number not in being_replaced)
    shown = (
        it if it.usable or not it.finished_at else it.with_content(tuple(files_of(it.content)))
        for it in current
        if is_in_prompts(it) or not it.finished_at
    )
    return Page(list(map(view().turn, shown)), page.next_cursor)


def approval_in(call_id: str, sent: object) -> Approval:
    """The decision that a client has sent as `{approved, reason?}`."""
    match sent:
        case {"approved": bool(approved), **others}:
            return Approval(call_id, approved, repair_text(str(others.get("reason") or ""))[:MAX_COMMENT_CHARS] or None)
    raise InvalidRequest('A decision should be {"approved": true} or {"approved": false}.')


def problem_of(turn: Turn) -> Failure | None:
    """What a stream shows as an error: the turn's own, or the known reason why it has no answer."""
    is_unanswered = turn.status != "waiting" and turn.why_unanswered and turn.notice
    return turn.error or (Failure(turn.why_unanswered or "", turn.notice or "") if is_unanswered else None)


def metadata_of(turn: Turn, **others: object) -> dict[str, object]:
    """What a stream ends with. All but the turn's place is left out if it is empty."""
    seldom = {"handedOver": turn.handed_over, "omitted": Answer(turn).omitted, **others}
    return {"turn": turn.number, "sessionId": turn.session_id} | {name: it for name, it in seldom.items() if it}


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
