"""Loads a session's window and summary, from its hot copy in Redis or else from SQL."""

from collections.abc import Iterator
from dataclasses import replace

from chatsvc import metrics
from chatsvc.concurrency import cooperatively
from chatsvc.domain.lifecycle import IS_IN_PROMPTS
from chatsvc.domain.sessions import Session, Summary
from chatsvc.domain.turns import Omitted
from chatsvc.profiles import Profile
from chatsvc.prompts.inputs import History, HistoryTurn, PromptStart
from chatsvc.prompts.manifest import window_start_of
from chatsvc.storage.history import CacheTokenChange
from chatsvc.storage.stores import Stores

# Turns that were trimmed come back once the profile has this many times the room, so that half of it holds no fewer.
REGROW_FACTOR = 2


class WindowLoader:
    """Reads the history for a session's next prompt, and keeps the hot copy up to date."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores

    def load(self, session: Session, profile: Profile, last: int, replaces: int | None = None) -> History:
        """The history up to turn number `last`, or the history for a turn that replaces number `replaces`."""
        if replaces:
            # An edit starts from the window that the replaced turn had.
            start = window_start_of(self._stores.history.manifests(session, replaces))
            return self._load_from_sql(session, profile, start, replaces)
        history = self._stores.hot_copies.get(session.id, _stamp(session, profile, session.cache_token))
        history = None if history and history.start > 1 and _has_grown(profile, history.previous) else history
        metrics.hot_reads.labels("hit" if history else "miss").inc()
        return history or self._load_from_sql(session, profile, session.window_start, last + 1)

    def load_last(self, session: Session, profile: Profile, count: int, end: int) -> History:
        """The history whose window is the last `count` turns below number `end`, wherever the window now begins."""
        history = self._load_from_sql(session, profile, 1, end, count + 1)
        if len(history.turns) <= count:
            return replace(history, summary=None)
        return replace(history.with_last(history.turns[1:]), start=history.turns[1].number)

    def load_past(self, session: Session, profile: Profile, start: int, end: int, summarised: int) -> History:
        """The history with the turns from `start` to before `end`, and no summary that goes beyond `summarised`."""
        history = self._load_from_sql(session, profile, start, end)
        summary = self._stores.history.latest_summary(session, summarised + 1) if profile.summary_model else None
        return replace(
            history.with_last([it for it in history.turns if it.number >= start]), start=start, summary=summary
        )

    def keep(self, session: Session, profile: Profile, token: str, before: History | None, after: History) -> None:
        """Cache the history that a turn has left, under this cache token. `before` is the one that it began with."""
        self._stores.hot_copies.put(session.id, _stamp(session, profile, token), after, before)

    def keep_summary(self, session: Session, profile: Profile, change: CacheTokenChange, summary: Summary) -> None:
        """Put a new summary into the hot copy, if that was up to date."""
        if history := self._stores.hot_copies.get(session.id, _stamp(session, profile, change.old)):
            self.keep(session, profile, change.new, history, replace(history, summary=summary))

    def iter_turns(
        self, session: Session, profile: Profile, first: int, last: int, *, backwards: bool = False
    ) -> Iterator[HistoryTurn]:
        """Yield the turns in a range of numbers that prompts may hold, counted by the profile's tokenizer."""
        for stored in cooperatively(
            self._stores.history.iter_turns(session, first, last, backwards=backwards, which=IS_IN_PROMPTS)
        ):
            yield profile.prepare(stored.turn, is_counted=stored.counted_by == profile.counter_name)

    def is_first(self, session: Session, message: str, replaces: int | None) -> bool:
        """Whether the model would see no other message before this one."""
        last = min(replaces - 1, session.turn_count) if replaces else session.turn_count
        earlier = self._stores.history.iter_turns(session, 1, last, which=IS_IN_PROMPTS)
        return all(it.turn.is_unanswered and it.turn.message == message for it in earlier)

    def _load_from_sql(
        self, session: Session, profile: Profile, start: int, end: int, limit: int | None = None
    ) -> History:
        store = self._stores.history
        summary = store.latest_summary(session, end) if profile.summary_model and end > 1 else None
        previous = store.previous_prompt(session, end) if end > 1 else None
        first = start = 1 if _has_grown(profile, previous) else start
        if profile.waits_for_summary and previous and previous.first_turn:
            first = min(start, max(previous.first_turn, summary.through + 1 if summary else 1))
        # Read backwards, and only until the model's window is full. Older turns would be trimmed anyway.
        turns, tokens, has_more = [], 0, first > 1
        for turn in self.iter_turns(session, profile, first, end - 1, backwards=True):
            turns.append(profile.abridge(turn) if previous and turn.number <= previous.abridged_through else turn)
            tokens += profile.abridge(turns[-1]).tokens if turn.content else turn.tokens
            if tokens > profile.model.context_tokens or len(turns) == limit:
                has_more = True
                break
        earlier = store.all_before(session, turns[-1].number if turns else min(first, end)) if has_more else Omitted()
        return History(start, turns[::-1], summary, earlier, previous)


def _stamp(session: Session, profile: Profile, cache_token: str) -> str:
    """A turn that ran while another was forgotten leaves a new token, and a digest that may quote that other."""
    return f"{cache_token}/{session.rewrites}/{profile.history_digest}"


def _has_grown(profile: Profile, previous: PromptStart | None) -> bool:
    """Whether the session's window was trimmed for a much smaller model, or under smaller sizes."""
    return bool(previous and profile.sizes.history >= REGROW_FACTOR * max(previous.history_tokens, 1))
