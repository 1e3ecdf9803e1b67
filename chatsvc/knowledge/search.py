"""Finds the documents of a profile's collections that a message, or the model itself, is looking for."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, zip_longest
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from chatsvc.concurrency import Cancellation
from chatsvc.domain.errors import NotFound
from chatsvc.domain.hooks import Document
from chatsvc.domain.requests import TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import repair_text
from chatsvc.domain.tools import Invocation, Output
from chatsvc.knowledge.index import ChunkIndex, LiveIndex
from chatsvc.memory.embeddings import Payer, QueryEmbedder
from chatsvc.memory.query import FOLLOW_UP_REACH, Query, is_short, read_query
from chatsvc.models.embedding import EmbeddingModel
from chatsvc.prompts.inputs import HistoryTurn
from chatsvc.settings.schema import ProfileSettings
from chatsvc.storage.chunks import FoundChunk
from chatsvc.storage.stores import Stores

MAX_CHUNKS = 5
# A chunk that scores below this share of the best one is more likely to distract than to help.
MIN_SHARE_OF_BEST = 0.4
# The query that reads the chunks also says whether a collection has changed. If so, the search starts again.
MAX_TRIES = 3
# An ID with one of these in it could not be cited, or not together with others.
_ESCAPES = {ord(it): quote(it) for it in "[]【】,;，；、"}


class KnowledgeSearch:
    """Profiles with the same collections and embedding model share an index."""

    def __init__(
        self,
        stores: Stores,
        profiles: Mapping[str, ProfileSettings],
        models: Mapping[str, EmbeddingModel],
        embedder: QueryEmbedder,
    ) -> None:
        self._stores = stores
        self._profiles = profiles
        self._models = models
        self._embedder = embedder
        self._indexes: dict[tuple[frozenset[str], str | None], LiveIndex] = {}

    def for_turn(self, user: str, session: Session | None, profile: str, request: TurnRequest) -> list[Document]:
        """The documents for a new message, best first. One such as "and for laptops?" is read with those before it."""
        payer, message = Payer(user, session.key if session else None, profile), request.message
        earlier = self._earlier(session, request) if is_short(message) else []
        query = read_query(message, earlier, may_be_fragment=True)
        return self.search(payer, query) if query else []

    def run_tool(self, invocation: Invocation, cancellation: Cancellation) -> Output:
        """Run a call of `search_knowledge`."""
        if not (query := read_query(repair_text(invocation.call.arguments["query"]))):
            return Output("query: it has no word to look for. Give more specific words.", is_error=True)
        try:
            session = self._stores.sessions.get_owned(invocation.user, invocation.session_id)
        except NotFound as error:
            return Output(error.message, is_error=True)
        found = self.search(Payer.of(session), query)
        return Output({"context": list(map(vars, found))} if found else "Nothing was found. Other words may find it.")

    def search(self, payer: Payer, query: Query) -> list[Document]:
        """Search the collections of the payer's profile. There is a document for each article or page that is found."""
        profile = self._profiles[payer.profile]
        model, names = self._models.get(profile.embedding_model or ""), frozenset(profile.knowledge)
        if not (live := self._indexes.get((names, profile.embedding_model))):
            live = LiveIndex(self._stores.chunks, [*names], model.name if model else None)
            live = self._indexes.setdefault((names, profile.embedding_model), live)
        index, meaning, is_embedded = live.get(), None, False
        for is_retry in range(MAX_TRIES):
            if model and index.vectors and not is_embedded:
                meaning, is_embedded = (
                    self._embedder.embed(payer, model, query.text, profile.embedding_wait_seconds),
                    True,
                )
            wanted = _best(index, query, meaning)
            versions, chunks = self._stores.chunks.read([*names], wanted)
            found = {(it.article_key, it.number): it for it in chunks}
            if (is_retry or versions == index.versions) and len(found) == len(wanted) and index.is_whole:
                break
            index = live.get(stale=index)
        return _documents((found[it] for it in wanted if it in found), names_collection=len(names) > 1)

    def _earlier(self, session: Session | None, request: TurnRequest) -> list[HistoryTurn]:
        messages = [turn.message for turn in request.sent_history]
        if session and not request.sent_history:
            last = min(request.replaces - 1, session.turn_count) if request.replaces else session.turn_count
            messages = [*self._stores.turns.last_messages(session, FOLLOW_UP_REACH, last), *messages]
        return [HistoryTurn(0, message, "") for message in messages[-FOLLOW_UP_REACH:] if message]


def _best(index: ChunkIndex, query: Query, meaning: NDArray[np.float32] | None) -> list[tuple[int, int]]:
    """What looks like a follow-up may be a change of subject, so the best match of its own words is given too."""
    best = index.best(query.words, meaning, MIN_SHARE_OF_BEST, MAX_CHUNKS)
    own_words = {word: weight for word, weight in query.words.items() if weight == 1}
    alone = index.best(own_words, None, MIN_SHARE_OF_BEST, 2) if query.is_follow_up and own_words else []
    return list(islice(dict.fromkeys(it for pair in zip_longest(best, alone) for it in pair if it), MAX_CHUNKS))


def _documents(found: Iterable[FoundChunk], *, names_collection: bool) -> list[Document]:
    pages: dict[tuple[int, int | None], list[FoundChunk]] = {}
    for chunk in found:
        pages.setdefault((chunk.article_key, chunk.page), []).append(chunk)
    return [_document(sorted(chunks), names_collection) for chunks in pages.values()]


def _document(chunks: Sequence[FoundChunk], names_collection: bool) -> Document:
    first = chunks[0]
    at_page = f"#page={first.page}" if first.page else ""
    name = f"{first.collection}/{first.id}" if names_collection else first.id
    url = first.url + at_page if first.url and first.url.lower().endswith(".pdf") else first.url
    text = "\n[…]\n".join(it.text for it in chunks)
    return Document(name.translate(_ESCAPES) + at_page, text, first.title, url, first.page)
