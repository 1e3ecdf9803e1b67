"""Finds the passages of earlier turns that match a new message, and reads their text."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise

from chatsvc.concurrency import cooperatively
from chatsvc.domain.sessions import Session
from chatsvc.memory.embeddings import QueryEmbedder
from chatsvc.memory.index_cache import IndexCache, Scope
from chatsvc.memory.query import Query
from chatsvc.memory.ranking import Hit, Ranking
from chatsvc.profiles import Profile
from chatsvc.prompts.inputs import SIDES, Passage
from chatsvc.prompts.refusals import blank_refusals
from chatsvc.storage.recall import QuotableTurn, RecallStore

# More is read than fits, since sizes are estimated, and a short passage may fit where a better one did not.
SURPLUS = 1.3
# It bounds the text that one read brings, where turns are very long.
MAX_TURNS_READ = 80
# Repeated passages take no room, so after reading those there is another try.
MAX_READS = 3


@dataclass(frozen=True)
class Matches:
    """What one message matches. The text is read last, when it is known how much room there is."""

    ranking: Ranking
    session: Session
    refusal_patterns: Sequence[str]
    store: RecallStore
    on_stale: Callable[[], None]

    def tokens_wanted(self, before: int) -> int:
        """About what all the good passages outside the window would take, or 0 if the best match is in the window."""
        return self.ranking.total_tokens(before) if self.ranking.is_best_before(before) else 0

    def read(self, before: int, room: int) -> list[Passage]:
        """Somewhat more passages than fit into `room` tokens, best first, from outside a window that begins here."""
        hits, found, left = self.ranking.best(before), dict[tuple[str, str], Passage](), SURPLUS * room
        for _ in range(MAX_READS):
            batch = list(_up_to(left, hits))
            for hit, passage in self._with_text(batch):
                if found.setdefault((passage.side, passage.text), passage) is passage:
                    left -= hit.tokens
            if not batch or left <= (SURPLUS - 1) * room:
                break
        return list(found.values())

    def _with_text(self, hits: Sequence[Hit]) -> Iterable[tuple[Hit, Passage]]:
        turns = self.store.quotable(self.session.user, {(hit.session_key, hit.number) for hit in hits})
        # Refusals are blanked and not removed, because a passage is stored as offsets into the original text.
        blanked = cache(lambda reply: blank_refusals(reply, self.refusal_patterns))
        text_of = cache(lambda turn_id, side: str(getattr(turns[turn_id].turn, side)))
        for hit in cooperatively(hits):
            turn_id, side, start, end = (hit.session_key, hit.number), SIDES[hit.side], hit.start, hit.end
            stored: QuotableTurn | None = turns.get(turn_id)
            if not stored or stored.revision != hit.revision:
                self.on_stale()
                continue
            text = text_of(turn_id, side)
            if side == "reply" and self.refusal_patterns:
                start, end = _longest_unchanged(text, blanked(text), start, end)
            if text[start:end].strip():
                session_id = None if hit.session_key == self.session.key else stored.session_id
                yield hit, Passage(hit.number, side, start, end, hit.day, text[start:end], session_id)


@dataclass(frozen=True)
class Recall:
    """Searches a session, or all of its user's, by words and by meaning."""

    store: RecallStore
    indexes: IndexCache
    embedder: QueryEmbedder

    def search(self, session: Session, profile: Profile, query: Query, end: int) -> Matches:
        """Match `query` against what was said before this session's turn number `end`."""
        model, is_own = profile.embedding_model, profile.settings.recall_scope == "session"
        scope = Scope(session.user, session.key if is_own else None, model.name if model else None)
        meaning = (
            self.embedder.embed(session, model, query.text, profile.settings.embedding_wait_seconds) if model else None
        )
        index = self.indexes.get(scope, session, 0 if meaning is None else len(meaning))
        ranking = Ranking.of(index, session.key, end, query, meaning)
        return Matches(ranking, session, profile.refusal_patterns, self.store, partial(self.indexes.forget, scope))


def _up_to(tokens: float, hits: Iterable[Hit]) -> Iterable[Hit]:
    turns = set()
    for hit in hits:
        yield hit
        turns.add((hit.session_key, hit.number))
        if (tokens := tokens - hit.tokens) <= 0 or len(turns) == MAX_TURNS_READ:
            return


def _longest_unchanged(text: str, blanked: str, start: int, end: int) -> tuple[int, int]:
    """The longest stretch between `start` and `end` in which nothing was blanked."""
    if text[start:end] == blanked[start:end]:
        return start, end
    cuts = [start - 1, *(at for at in range(start, end) if text[at] != blanked[at]), end]
    first, last = max(pairwise(cuts), key=lambda pair: pair[1] - pair[0])
    return last - len(text[first + 1 : last].lstrip()), last
