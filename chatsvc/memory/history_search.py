"""The built-in tool `search_history`."""

from dataclasses import dataclass, replace
from datetime import date

from chatsvc.concurrency import Cancellation
from chatsvc.domain.errors import InvalidRequest, NotFound
from chatsvc.domain.text import repair_text
from chatsvc.domain.tools import Invocation, Output
from chatsvc.memory.query import Query, read_query
from chatsvc.memory.recall import Recall
from chatsvc.profiles import Profiles
from chatsvc.storage.sessions import SessionStore

# What the date and the speaker add to each passage.
PASSAGE_OVERHEAD = 24
_ANY_WORDS = Query("", {}, frozenset(), frozenset(), is_direct_question=False)


@dataclass(frozen=True)
class HistorySearch:
    """Searches what recall does, for the owner of the turn that makes the call."""

    sessions: SessionStore
    profiles: Profiles
    recall: Recall

    def run(self, invocation: Invocation, cancellation: Cancellation) -> Output:
        """Run a call. The result only refers to its passages, so erasing them leaves no copy in this turn."""
        try:
            query = _query(*map(invocation.call.arguments.get, ("query", "since", "until")))
            session = self.sessions.get_owned(invocation.user, invocation.session_id)
        except (InvalidRequest, NotFound) as error:
            return Output(error.message, is_error=True)
        profile = self.profiles.get(session.profile)
        assert profile  # its turn is running
        room, count = profile.sizes.search, profile.model.chat_format.counter.count
        matches, found = self.recall.search(session, profile, query, invocation.turn), []
        for passage in matches.read(invocation.turn, room):
            if (cost := PASSAGE_OVERHEAD + count(passage.text)) <= room:
                found.append(passage._replace(session_id=passage.session_id or session.id))
                room -= cost
        if not found:
            return Output("Nothing was found. Other words or dates may find it.")
        found.sort(key=lambda it: (it.day, it.session_id, it.number, it.side, it.start))
        note = f"Passages found: {len(found)}. Their text is given only in the turn that searched."
        return Output(note, quotes=tuple(it.reference for it in found))


def _query(query: str | None, since: str | None, until: str | None) -> Query:
    words = read_query(repair_text(query or ""))
    if not (words or since or until):
        raise InvalidRequest("query: it has no word to look for. Give more specific words, or a date.")
    first, last = _day("since", since, date.min), _day("until", until, date.max)
    if first > last:
        raise InvalidRequest("since: it is later than until.")
    return replace(words or _ANY_WORDS, days=(first, last))


def _day(name: str, text: str | None, default: date) -> date:
    try:
        return date.fromisoformat(text.partition("T")[0]) if text else default
    except ValueError:
        raise InvalidRequest(f"{name}: it should be a date such as 2026-03-31.") from None
