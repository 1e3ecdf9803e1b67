"""The earlier turns that a session may quote, and the reading of their passages."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache, partial
from itertools import pairwise

from chatsvc.concurrency import cooperatively
from chatsvc.domain.quotes import SIDES
from chatsvc.domain.sessions import Session
from chatsvc.memory.index import Hit, PassageIndex
from chatsvc.memory.index_cache import IndexCache, Scope
from chatsvc.profiles import Profile
from chatsvc.prompts.inputs import Passage
from chatsvc.prompts.refusals import blank_refusals
from chatsvc.storage.recall import RecallStore, TurnId

# More is read than fits, since sizes are estimated, and a short passage may fit where a better one did not.
SURPLUS_SHARE, MAX_SURPLUS = 0.3, 600
# It bounds the text that one read brings, where replies are very long.
MAX_REPLIES_READ = 80
# Repeated passages take no room, so after reading those there is another try.
MAX_READS = 3


@dataclass(frozen=True)
class Corpus:
    """An index only suggests passages. Their text comes from SQL, which decides what may still be quoted."""

    index: PassageIndex
    session: Session
    refusal_patterns: Sequence[str]
    store: RecallStore
    on_stale: Callable[[], None]

    @classmethod
    def of(cls, indexes: IndexCache, session: Session, profile: Profile, dimensions: int = 0) -> "Corpus":
        """All within the profile's `recall_scope`. For `dimensions`, see `IndexCache.get`."""
        model, is_own = profile.embedding_model, profile.settings.recall_scope == "session"
        scope = Scope(session.user, session.key if is_own else None, model.name if model else None, profile.quotes_from)
        index = indexes.get(scope, session, dimensions)
        index = index.until(session.as_of, session.key) if session.as_of else index
        return cls(index, session, profile.refusal_patterns, indexes.store, partial(indexes.forget, scope))

    def read(self, hits: Iterator[Hit], room: int) -> list[tuple[Hit, Passage]]:
        """Somewhat more of the first of `hits` than fit into `room` tokens. Of passages that are alike, it has one."""
        surplus = min(SURPLUS_SHARE * room, MAX_SURPLUS)
        found, seen, left = list[tuple[Hit, Passage]](), set[tuple[str, str]](), room + surplus
        for _ in range(MAX_READS):
            batch = list(_up_to(left, hits))
            for hit, passage in self._with_text(batch):
                if (passage.side, passage.text) not in seen:
                    seen.add((passage.side, passage.text))
                    found.append((hit, passage))
                    left -= hit.tokens
            if not batch or left <= surplus:
                break
        return found

    def _with_text(self, hits: Sequence[Hit]) -> Iterable[tuple[Hit, Passage]]:
        with_replies = {(hit.session_key, hit.number) for hit in hits if hit.side}
        message_chars: dict[TurnId, int] = {}
        for hit in hits:
            if (turn_id := (hit.session_key, hit.number)) not in with_replies:
                message_chars[turn_id] = max(hit.end, message_chars.get(turn_id, 0))
        turns = self.store.quotable(self.session.user, [*with_replies, *message_chars], message_chars)
        # Refusals are blanked and not removed, because a passage is stored as offsets into the original text.
        blanked = cache(lambda reply: blank_refusals(reply, self.refusal_patterns))
        tools_of = cache(lambda turn_id: turns[turn_id].turn.tools)
        for hit in cooperatively(hits):
            turn_id, side, start, end = (hit.session_key, hit.number), SIDES[hit.side], hit.start, hit.end
            if not (stored := turns.get(turn_id)) or stored.revision != hit.revision:
                self.on_stale()
                continue
            text = tools_of(turn_id) if side == "tools" else getattr(stored.turn, side)
            if side == "reply" and self.refusal_patterns and not stored.turn.is_by_staff:
                start, end = _longest_unchanged(text, blanked(text), start, end)
            if text[start:end].strip():
                session_id = None if hit.session_key == self.session.key else stored.session_id
                yield hit, Passage(hit.number, side, start, end, date.fromordinal(hit.day), text[start:end], session_id)


def _up_to(tokens: float, hits: Iterable[Hit]) -> Iterable[Hit]:
    replies = set()
    for hit in hits:
        yield hit
        if hit.side:
            replies.add((hit.session_key, hit.number))
        if (tokens := tokens - hit.tokens) <= 0 or len(replies) == MAX_REPLIES_READ:
            return


def _longest_unchanged(text: str, blanked: str, start: int, end: int) -> tuple[int, int]:
    """The longest stretch between `start` and `end` in which nothing was blanked."""
    if text[start:end] == blanked[start:end]:
        return start, end
    cuts = [start - 1, *(at for at in range(start, end) if text[at] != blanked[at]), end]
    first, last = max(pairwise(cuts), key=lambda pair: pair[1] - pair[0])
    return last - len(text[first + 1 : last].lstrip()), last
