"""Finds the passages of earlier turns that match a new message, by their words."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import date
from zoneinfo import ZoneInfo

from chatsvc.domain.sessions import Session
from chatsvc.memory.ranking import TermMatches, query_terms, rank_passages
from chatsvc.profiles import Profile
from chatsvc.prompts.inputs import HistoryTurn, Passage
from chatsvc.prompts.refusals import blank_refusals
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

    def search(self, session: Session, profile: Profile, message: str, before: int, end: int) -> list[Passage]:
        """Passages that match `message`, best first, from the session's turns below number `before`.

        How common a term is, is judged over all the turns below `end`, which is the number of the turn being answered.
        """
        if not (terms := query_terms(message)):
            return []
        postings = self._history.postings(session, terms, end, MAX_TURNS_PER_TERM)
        matches = TermMatches(postings.turns_by_term, postings.turn_count, MAX_TURNS_PER_TERM)
        best = matches.best_turns(before, MAX_MATCHING_TURNS)
        # The turns on either side of a match often hold the answer in other words.
        wanted = list(dict.fromkeys(near for n in best for near in (n, n + 1, n - 1) if 0 < near < before))
        stored = self._history.get_turns(session, wanted) if wanted else []
        found = {it.turn.number: it for it in stored}
        if found.keys().isdisjoint(best):
            return []
        candidates = self._within_limits(found[n] for n in wanted if n in found)
        if not (patterns := profile.refusal_patterns):
            return rank_passages(candidates, matches.weights())
        # Refusals are blanked and not removed, because a passage is stored as offsets into the original text.
        blanked = [(replace(turn, reply=blank_refusals(turn.reply, patterns)), day) for turn, day in candidates]
        passages = rank_passages(blanked, matches.weights())
        return [it for it in passages if it.text == getattr(found[it.number].turn, it.side)[it.start : it.end]]

    def _within_limits(self, best_first: Iterable[StoredTurn]) -> list[tuple[HistoryTurn, date]]:
        kept, characters = list[tuple[HistoryTurn, date]](), 0
        for stored in best_first:
            if characters < (BEST_TURNS_MAX_CHARACTERS if len(kept) < BEST_TURNS else MAX_CHARACTERS):
                kept.append((stored.turn, stored.created_at.astimezone(self._timezone).date()))
                characters += len(stored.turn.message) + len(stored.turn.reply) + len(stored.turn.tools)
        return kept
