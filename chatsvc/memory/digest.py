"""Chooses the digest: the user's own words, and those of staff, from the turns outside the window."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from chatsvc.domain.quotes import ERASED
from chatsvc.domain.sessions import Session
from chatsvc.memory.corpus import Corpus
from chatsvc.memory.index import Hit
from chatsvc.memory.index_cache import IndexCache
from chatsvc.profiles import Profile
from chatsvc.prompts.digest import DigestWriter
from chatsvc.prompts.inputs import Digest, HistoryTurn
from chatsvc.storage.quotes import QuoteStore


@dataclass(frozen=True)
class Digests:
    """The same turns and sizes give the same digest, so losing a hot copy changes it only if other sessions have."""

    indexes: IndexCache
    quotes: QuoteStore

    def choose(
        self, session: Session, profile: Profile, writer: DigestWriter, before: int, window: Sequence[HistoryTurn]
    ) -> Digest:
        """The digest for a window that begins at turn number `before`. Of equals, the newer passage is preferred."""
        corpus = Corpus.of(self.indexes, session, profile)
        index = corpus.index
        among = np.flatnonzero(index.before(session.key, before) & (index.importance > -np.inf))
        times = index.turns["time"][index.turn_of[among]]
        best = among[np.lexsort((-among, index.places[among], times, index.importance[among]))[::-1]]
        _, firsts = np.unique(index.fingerprints[best], return_index=True)
        found = corpus.read(index.hits(best[np.sort(firsts)]), writer.room)
        copied = {turn.message for turn in window}  # a fork's window has copies of another session's turns
        ranked = [(_when(hit), it) for hit, it in found if not (it.session_id and it.text in copied)]
        return writer.choose(ranked, before)

    def with_other_sessions(self, session: Session, writer: DigestWriter, digest: Digest) -> Digest:
        """A hot copy's digest, with the text of those of its passages of other sessions that may still be quoted."""
        if not digest.references:
            return digest
        left = self.quotes.read(session.user, digest.references, only_current=True)
        texts = (left.text(it) for it in digest.references)
        passages = [it._replace(text=next(texts)) if it.session_id else it for it in digest.passages]
        if len(kept := [it for it in passages if it.text != ERASED or not it.session_id]) == len(passages):
            return replace(digest, passages=passages, text=writer.format.digest_text(passages))
        return writer.write(replace(digest, passages=passages).with_only(kept))


def _when(hit: Hit) -> tuple[int, ...]:
    return hit.time, hit.session_key, hit.number, hit.side, hit.start
