"""The store for knowledge collections.

What an article says never changes under its key. A new one is stored unpublished, and one transaction then publishes
any number of them and changes the collection's version.
"""

import json
import secrets
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively, pause
from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import NotFound
from chatsvc.domain.knowledge import Article, Collection, ListedArticle
from chatsvc.domain.paging import Page, PageRequest
from chatsvc.storage.search.chunks import chunks_of
from chatsvc.storage.search.passages import pack_chunks
from chatsvc.storage.sql.database import SEARCH_SECONDS, Conflict, Database
from chatsvc.storage.sql.schema import UtcDateTime, articles, chunks, collections
from chatsvc.storage.sql.statements import Statement, given_rows

DELETE_BATCH = 200

# This is the first write of every change, so its row lock puts the changes of one collection in order.
_NEW_VERSION = Statement(
    """INSERT INTO collections (name, version, updated_at) VALUES (:name, :version, :now)
    ON CONFLICT (name) DO UPDATE SET version = excluded.version, updated_at = excluded.updated_at""",
    now=UtcDateTime,
)
_PUBLISH_ONLY = Statement(
    """UPDATE articles SET is_published = NOT is_published
    WHERE collection = :name AND is_published <> (key IN (SELECT article FROM {given}))""",
    {"article": "bigint"},
)


class StoredFile(NamedTuple):
    """An article as a sync knows it. One that is not published was left by a sync that was cut short."""

    key: int
    id: str
    is_published: bool
    file_stamp: str | None
    file_digest: str | None


class ArticleStore:
    """Writes and lists articles."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock

    def collections(self) -> list[Collection]:
        """All of them, by name."""
        count = sa.select(sa.func.count()).where(_published_in(collections.c.name)).scalar_subquery()
        query = sa.select(collections.c.name, count, collections.c.updated_at).order_by(collections.c.name)
        with self._database.snapshot() as connection:
            return [Collection(*row) for row in connection.execute(query)]

    def require(self, name: str) -> None:
        """Raise NotFound unless there is such a collection."""
        with self._database.read() as connection:
            if not connection.scalar(sa.select(collections.c.name).filter_by(name=name)):
                raise NotFound(f"There is no collection called '{name}'.")

    def page(self, name: str, request: PageRequest) -> Page[ListedArticle]:
        """A page of a collection's articles, by ID. The cursor is the last ID of the page before."""
        query = sa.select(*articles.c["id", "title", "url", "warnings", "updated_at"]).where(_published_in(name))
        query = query.where(articles.c.id > (request.cursor or "")).order_by(articles.c.id).limit(request.limit + 1)
        with self._database.read() as connection:
            items = [ListedArticle(**_with_warnings(row)) for row in connection.execute(query)]
        return Page(items[: request.limit], items[-2].id if len(items) > request.limit else None)

    def get(self, name: str, article_id: str) -> tuple[Article, datetime]:
        """An article, and when it was stored. Raises NotFound."""
        query = sa.select(*articles.c["id", "title", "text", "url", "warnings", "updated_at"])
        with self._database.read() as connection:
            if not (row := connection.execute(query.where(_published_in(name), articles.c.id == article_id)).first()):
                raise NotFound("There is no such document.")
        fields = _with_warnings(row)
        updated_at = fields.pop("updated_at")
        return Article(**fields), updated_at

    def put(self, name: str, article: Article, updated_at: datetime | None = None) -> None:
        """Add an article or replace the one with its ID. The collection is made if there is none."""
        row, pieces = self._rows(name, article, is_published=True, updated_at=updated_at or self._clock())
        with self._database.write(SEARCH_SECONDS) as connection:
            self._new_version(connection, name)
            connection.execute(sa.delete(articles).where(_published_in(name), articles.c.id == article.id))
            _insert(connection, row, pieces)

    def delete(self, name: str, article_id: str) -> None:
        """Raises NotFound."""
        with self._database.write(SEARCH_SECONDS) as connection:
            self._new_version(connection, name)
            if not connection.execute(sa.delete(articles).filter_by(collection=name, id=article_id)).rowcount:
                raise NotFound("There is no such document.")

    def remove(self, name: str) -> None:
        """Delete a collection. Raises NotFound."""
        self.require(name)
        self.publish(name, [])
        with self._database.write() as connection:
            is_empty = ~sa.exists().where(_published_in(name))
            connection.execute(sa.delete(collections).where(collections.c.name == name, is_empty))

    def files(self, name: str) -> list[StoredFile]:
        """All that is stored under a collection's name."""
        query = sa.select(*articles.c[StoredFile._fields]).filter_by(collection=name)
        with self._database.snapshot() as connection:
            return list(map(StoredFile._make, connection.execute(query)))

    def stage(self, name: str, article: Article, file_stamp: str, file_digest: str) -> int:
        """Store an article that no reader sees yet, and return its key."""
        row, pieces = self._rows(
            name, article, is_published=False, updated_at=self._clock(), file_stamp=file_stamp, file_digest=file_digest
        )
        with self._database.write(SEARCH_SECONDS) as connection:
            _insert(connection, row, pieces)
        return int(row["key"])

    def restamp(self, key: int, file_stamp: str) -> None:
        """Record that an article's file was touched, and has the same bytes."""
        with self._database.write() as connection:
            connection.execute(sa.update(articles).filter_by(key=key).values(file_stamp=file_stamp))

    def publish(self, name: str, keys: Sequence[int]) -> None:
        """Make these the collection's articles at one stroke. Raises Conflict if another writer has deleted any."""
        with self._database.write(SEARCH_SECONDS) as connection:
            self._new_version(connection, name)
            _PUBLISH_ONLY.bind(name=name, rows=given_rows({"article": it} for it in keys)).execute(connection)
            if connection.scalar(sa.select(sa.func.count()).where(_published_in(name))) != len(keys):
                raise Conflict
        self._delete_unpublished(name)

    def iter_all(self) -> Iterator[tuple[str, Article, datetime]]:
        """Yield every article with its collection's name and its time, holding no connection in between."""
        for collection in self.collections():
            for file in cooperatively(sorted(it.id for it in self.files(collection.name) if it.is_published)):
                try:
                    yield collection.name, *self.get(collection.name, file)
                except NotFound:  # it was deleted meanwhile
                    continue

    def _delete_unpublished(self, name: str) -> None:
        unpublished = (articles.c.collection == name) & ~articles.c.is_published
        batch = sa.select(articles.c.key).where(unpublished).limit(DELETE_BATCH).correlate(None)
        while True:
            with self._database.write(SEARCH_SECONDS) as connection:
                if not connection.execute(sa.delete(articles).where(unpublished, articles.c.key.in_(batch))).rowcount:
                    return
            pause()

    def _new_version(self, connection: sa.Connection, name: str) -> None:
        _NEW_VERSION.bind(name=name, version=secrets.token_hex(8), now=self._clock()).execute(connection)

    def _rows(self, name: str, article: Article, **more: object) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """This is slow, so do it outside any transaction. A key is random, so that none is ever used again."""
        key, pieces = (
            secrets.randbits(63),
            chunks_of(article.text, is_table=article.id.lower().endswith((".csv", ".tsv"))),
        )
        passages = pack_chunks(article.title, [it.text for it in pieces])
        own = {"key": key, "collection": name, "passages": passages, "warnings": json.dumps(article.warnings)}
        numbered = [{"article_key": key, "number": number, **it._asdict()} for number, it in enumerate(pieces)]
        return vars(article) | own | more, numbered


def _published_in(name: str | sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    return (articles.c.collection == name) & articles.c.is_published


def _with_warnings(row: Any) -> dict[str, Any]:
    return {**row._asdict(), "warnings": tuple(json.loads(row.warnings))}


def _insert(connection: sa.Connection, row: dict[str, Any], pieces: Iterable[dict[str, Any]]) -> None:
    connection.execute(sa.insert(articles), row)
    if pieces:
        connection.execute(sa.insert(chunks), list(pieces))
