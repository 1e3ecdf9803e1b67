"""What staff can do with collections, for the routes and the commands alike."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from chatsvc.concurrency import Cancellation
from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import InvalidRequest, ModelError, NotFound
from chatsvc.domain.knowledge import Article, Collection, ListedArticle
from chatsvc.domain.paging import Page, PageRequest
from chatsvc.domain.text import require_length
from chatsvc.knowledge.sync import FolderSync, Outcome
from chatsvc.logs import audit, log
from chatsvc.memory.embeddings import Payer, embed_passages
from chatsvc.models.embedding import EmbeddingModel
from chatsvc.settings import Settings
from chatsvc.storage.stores import Stores

ARTICLES_PER_STEP = 32


@dataclass(frozen=True)
class KnowledgeService:
    """`reviewer` reads. `admin` also writes, and each change has an audit line."""

    stores: Stores
    settings: Settings
    models: Mapping[str, EmbeddingModel]

    def collections(self, caller: Caller) -> list[Collection]:
        """All of them, by name."""
        caller.require(Scope.REVIEWER, "Reading knowledge")
        return self.stores.articles.collections()

    def profiles_with(self, name: str) -> list[str]:
        """The profiles that answer from a collection."""
        return [key for key, profile in self.settings.profiles.items() if name in profile.knowledge]

    def page(self, caller: Caller, name: str, request: PageRequest) -> Page[ListedArticle]:
        """A page of a collection's articles. Raises NotFound."""
        caller.require(Scope.REVIEWER, "Reading knowledge")
        self.stores.articles.require(name)
        return self.stores.articles.page(name, request)

    def get(self, caller: Caller, name: str, article_id: str) -> Article:
        """Raises NotFound."""
        caller.require(Scope.REVIEWER, "Reading knowledge")
        return self.stores.articles.get(name, article_id)[0]

    def put(self, caller: Caller, name: str, article: Article) -> Article:
        """Add or replace an article. If its vectors cannot be made it is still stored, and the answer has a warning."""
        self._authorise_change(caller, "put_document", collection=name, document=article.id)
        require_length("text", article.text, self.settings.limits.document_chars)
        if not article.text.strip():
            raise InvalidRequest("text: it is empty.")
        if not self._is_stored(name, article):
            self.stores.articles.put(name, article)
        try:
            sum(self.embed(caller, name, article.id))
        except ModelError as error:
            log.warning("document_left_without_vectors", collection=name, cause=error.message)
            return replace(
                article, warnings=("The embedding model failed. Until it is put again, only words find it.",)
            )
        return article

    def delete(self, caller: Caller, name: str, article_id: str) -> None:
        """Raises NotFound."""
        self._authorise_change(caller, "delete_document", collection=name, document=article_id)
        self.stores.articles.delete(name, article_id)

    def remove(self, caller: Caller, name: str) -> None:
        """Delete a collection. Raises NotFound."""
        self._authorise_change(caller, "remove_collection", collection=name)
        self.stores.articles.remove(name)

    def sync(self, caller: Caller, sync: FolderSync) -> Iterator[Outcome]:
        """Run a sync."""
        self._authorise_change(caller, "sync_collection", collection=sync.name)
        return sync.run()

    def sync_in_process(self, name: str, folder: Path, url_prefix: str | None) -> dict[str, str]:
        """Sync and embed for the host application, and return the cause for each file that could not be read."""
        caller = Caller("python", frozenset([Scope.ADMIN]))
        run = FolderSync(self.stores.articles, self.settings.limits, name, folder, url_prefix)
        causes = {it.id: it.notes[0] for it in self.sync(caller, run) if it.result == "unreadable"}
        sum(self.embed(caller, name))
        return causes

    def embed(self, caller: Caller, name: str, article_id: str | None = None) -> Iterator[int]:
        """Make the vectors that a collection or one article lacks, and yield the number of articles of each step.

        Raises ModelError, and keeps what it has made.
        """
        for key, profile in {self.settings.profiles[it].embedding_model: it for it in self.profiles_with(name)}.items():
            if model := self.models.get(key or ""):
                missing = self.stores.chunks.unembedded(name, model.name, article_id)
                for start in range(0, len(missing), ARTICLES_PER_STEP):
                    keys = missing[start : start + ARTICLES_PER_STEP]
                    self._embed(Payer(caller.user, None, profile), model, name, keys)
                    yield len(keys)

    def _embed(self, payer: Payer, model: EmbeddingModel, name: str, keys: list[int]) -> None:
        texts, vectors = self.stores.chunks.texts(keys), defaultdict[int, bytes](bytes)
        cancellation = Cancellation(model.settings.timeout_seconds)
        rows = embed_passages(self.stores.ledger, payer, model, [text for _, text in texts], cancellation)
        for (key, _), row in zip(texts, rows, strict=True):
            vectors[key] += row
        self.stores.chunks.add_vectors(name, model.name, vectors)

    def _is_stored(self, name: str, article: Article) -> bool:
        with suppress(NotFound):
            return self.stores.articles.get(name, article.id)[0] == article
        return False

    def _authorise_change(self, caller: Caller, action: str, **fields: str) -> None:
        caller.require(Scope.ADMIN, "Changing knowledge")
        audit.info("audit", action=action, actor=caller.user, **fields)
