"""What a session remembers: its window and summary, from Redis or else from SQL, and recall of the rest."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from zoneinfo import ZoneInfo

from chatsvc import metrics
from chatsvc.chat.profiles import Profile
from chatsvc.domain import Session, Turn
from chatsvc.prompts.assembly import Assembler, History, Prompt
from chatsvc.prompts.frame import Exchange, Parts, Passage
from chatsvc.prompts.ranking import Matches, query_terms, rank_passages
from chatsvc.storage.stores import Stores

# These bound a recall's work, whatever the session's length.
LISTED_TURNS_PER_TERM = 200
TURNS_READ = 40
CHARACTERS_READ = 50_000
# The best few turns are read even if they are long.
FIRST_TURNS, FIRST_TURNS_CHARACTERS = 9, 300_000


class Memory:
    def __init__(self, stores: Stores, timezone: ZoneInfo) -> None:
        self._stores = stores
        self._timezone = timezone

    def prompt(
        self, session: Session, profile: Profile, assembler: Assembler, question: Parts, replaces: int | None = None
    ) -> tuple[History, Prompt]:
        """The prompt for the session's next turn, and the history that it was made from."""
        history = self._before(session, profile, replaces) if replaces else self._current(session, profile)
        end = replaces or session.turn_count + 1

        def recall(window_start: int | None) -> list[Passage]:
            nothing_left = history.start == 1 and window_start == (history.turns[0].number if history.turns else None)
            return [] if nothing_left else self.recall(session, profile, question.message, window_start or end)

        return history, assembler.assemble(question, history, recall)

    def after(self, history: History, prompt: Prompt, turn: Turn, newest: Exchange | None) -> History:
        """The history once `turn` has ended. `newest` is that turn, unless it is to stay out of prompts."""
        window = prompt.parts.window
        if len(window) < len(history.turns):
            history = replace(history, start=window[0].number if window else turn.number)
        return replace(history, turns=[*window, newest] if newest else window)

    def keep_hot(self, session: Session, profile: Profile, version: str, history: History) -> None:
        self._stores.hot.put(session.id, f"{version}/{profile.stamp}", history)

    def hot(self, session: Session, profile: Profile, version: str) -> History | None:
        return self._stores.hot.get(session.id, f"{version}/{profile.stamp}")

    def turns(
        self, session: Session, profile: Profile, first: int, last: int, *, backwards: bool = False
    ) -> Iterator[Exchange]:
        """The turns that prompts may hold, each with a count by the profile's tokenizer."""
        for stored in self._stores.history.walk(session, first, last, backwards=backwards):
            turn = stored.exchange
            if not profile.is_refusal(turn.reply):
                yield turn if stored.counted_by == profile.counter_name else profile.counted(turn)

    def is_opening(self, session: Session, profile: Profile, replaces: int | None) -> bool:
        """Whether the next message is the one that the profile's task applies to."""
        last = replaces - 1 if replaces else session.turn_count
        return bool(profile.settings.task) and not any(self.turns(session, profile, 1, min(last, session.turn_count)))

    def recall(self, session: Session, profile: Profile, message: str, before: int) -> list[Passage]:
        """Passages of this session's turns below number `before` that match `message`, best first."""
        if not (terms := query_terms(message)):
            return []
        postings = self._stores.history.postings(session, terms, LISTED_TURNS_PER_TERM)
        matches = Matches(postings, session.turn_count, LISTED_TURNS_PER_TERM)
        best = matches.best_turns(before, TURNS_READ)
        wanted = list(dict.fromkeys(near for n in best for near in (n, n + 1, n - 1) if 0 < near < before))
        found = {it.exchange.number: it for it in self._stores.history.usable(session, wanted)} if wanted else {}
        found = {number: it for number, it in found.items() if not profile.is_refusal(it.exchange.reply)}
        if found.keys().isdisjoint(best):
            return []
        candidates, characters = list[tuple[Exchange, date]](), 0
        for stored in (found[number] for number in wanted if number in found):
            if characters < (FIRST_TURNS_CHARACTERS if len(candidates) < FIRST_TURNS else CHARACTERS_READ):
                candidates.append((stored.exchange, stored.created_at.astimezone(self._timezone).date()))
                characters += len(stored.exchange.message) + len(stored.exchange.reply)
        return rank_passages(candidates, matches.weights())

    def _current(self, session: Session, profile: Profile) -> History:
        history = self.hot(session, profile, session.version)
        metrics.hot_reads.labels("hit" if history else "miss").inc()
        return history or self._load(session, profile, session.window_start, session.turn_count + 1)

    def _before(self, session: Session, profile: Profile, number: int) -> History:
        """An edit starts from the window that the turn it replaces had."""
        recipes = self._stores.history.recipes(session, number)
        start = recipes[0].window[0][0] if recipes and recipes[0].window else 1
        return self._load(session, profile, start, number)

    def _load(self, session: Session, profile: Profile, start: int, end: int) -> History:
        """Reads back only until the budget is passed: the window then jumps, and older turns cannot be in it."""
        turns, tokens = [], 0
        for turn in self.turns(session, profile, start, end - 1, backwards=True):
            turns.append(turn)
            if (tokens := tokens + turn.tokens) > profile.model.context_tokens:
                break
        summary = self._stores.history.summary(session, end) if profile.summary_model and end > 1 else None
        return History(start, turns[::-1], summary)
