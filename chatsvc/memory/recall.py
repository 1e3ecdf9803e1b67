"""Finds the passages of earlier turns that match a new message, by their words."""

from collections.abc import Iterable
from datetime import date
from zoneinfo import ZoneInfo

from chatsvc.domain.sessions import Session
from chatsvc.memory.ranking import TermMatches, query_terms, rank_passages
from chatsvc.profiles import Profile
from chatsvc.prompts.inputs import HistoryTurn, Passage
from chatsvc.storage.history import StoredTurn
from chatsvc.storage.stores import Stores

# These bound the work of one search, however long the session is.
MAX_TURNS_PER_TERM = 200
MAX_MATCHING_TURNS = 40
MAX_CHARACTERS = 50_000
# The best few turns are ranked even if they are long.
BEST_TURNS, BEST_TURNS_MAX_CHARACTERS = 9, 300_000


class KeywordRetriever:
    """Looks a message's terms up in the search index, and ranks the passages of the turns that it finds."""

    def __init__(self, stores: Stores, timezone: ZoneInfo) -> None:
        self._history = stores.history
        self._timezone = timezone

    def search(self, session: Session, profile: Profile, message: str, before: int) -> list[Passage]:
        """Passages that match `message`, best first, from the session's turns below number `before`."""
        if not (terms := query_terms(message)):
            return []
        postings = self._history.postings(session, terms, MAX_TURNS_PER_TERM)
        matches = TermMatches(postings, session.turn_count, MAX_TURNS_PER_TERM)
        best = matches.best_turns(before, MAX_MATCHING_TURNS)
        # The turns on either side of a match often hold the answer in other words.
        wanted = list(dict.fromkeys(near for n in best for near in (n, n + 1, n - 1) if 0 < near < before))
        stored = self._history.get_turns(session, wanted) if wanted else []
        found = {it.turn.number: it for it in stored if not profile.is_refusal(it.turn.reply)}
        if found.keys().isdisjoint(best):
            return []
        return rank_passages(self._within_limits(found[n] for n in wanted if n in found), matches.weights())

    def _within_limits(self, best_first: Iterable[StoredTurn]) -> list[tuple[HistoryTurn, date]]:
        kept, characters = list[tuple[HistoryTurn, date]](), 0
        for stored in best_first:
            if characters < (BEST_TURNS_MAX_CHARACTERS if len(kept) < BEST_TURNS else MAX_CHARACTERS):
                kept.append((stored.turn, stored.created_at.astimezone(self._timezone).date()))
                characters += len(stored.turn.message) + len(stored.turn.reply)
        return kept
