"""Finds the passages of earlier turns that match a new message, or a search that the model makes."""

from dataclasses import dataclass

from chatsvc.domain.sessions import Session
from chatsvc.memory.corpus import Corpus
from chatsvc.memory.embeddings import Payer, QueryEmbedder
from chatsvc.memory.index_cache import IndexCache
from chatsvc.memory.query import Query
from chatsvc.memory.ranking import Ranking
from chatsvc.profiles import Profile
from chatsvc.prompts.inputs import Digest, Passage


@dataclass(frozen=True)
class Matches:
    """What one query matches. The text is read last, when it is known how much room there is."""

    ranking: Ranking
    corpus: Corpus

    def tokens_wanted(self, before: int) -> int:
        """About what all the good passages outside the window would take, or 0 if the best match is in the window."""
        return self.ranking.total_tokens(before) if self.ranking.is_best_before(before) else 0

    def read(self, before: int, room: int, digest: Digest | None = None) -> list[Passage]:
        """Somewhat more passages than fit into `room` tokens, best first, from outside a window that begins here.

        None of them is in `digest`.
        """
        held, own_key = digest.passages if digest else (), self.corpus.session.key
        # Those of this session are known before they are read, so that they do not count towards what is read.
        own = {(it.number, it.side != "message", it.start) for it in held if not it.session_id}
        hits = (
            hit
            for hit in self.ranking.best(before)
            if hit.session_key != own_key or (hit.number, hit.side, hit.start) not in own
        )
        texts = {it.text for it in held}
        return [it for _, it in self.corpus.read(hits, room) if it.text not in texts]


@dataclass(frozen=True)
class Recall:
    """Searches a session, or all of its user's, by words and by meaning."""

    indexes: IndexCache
    embedder: QueryEmbedder

    def search(self, session: Session, profile: Profile, query: Query, end: int) -> Matches:
        """Match `query` against what was said before this session's turn number `end`."""
        model, seconds = profile.embedding_model, profile.settings.embedding_wait_seconds
        meaning = self.embedder.embed(Payer.of(session), model, query.text, seconds) if model and query.text else None
        corpus = Corpus.of(self.indexes, session, profile, 0 if meaning is None else len(meaning))
        return Matches(Ranking.of(corpus.index, session.key, end, query, meaning), corpus)
