"""What a search of knowledge collections reads: their versions, their articles' keywords and vectors, and chunks."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively
from chatsvc.storage.sql.database import Conflict, Database
from chatsvc.storage.sql.schema import article_vectors, articles, chunks, collections
from chatsvc.storage.sql.statements import Statement, given_rows

_CHUNKS = Statement(
    """SELECT name, version, found.* FROM collections LEFT JOIN (
        SELECT key, number, collection, id, title, url, page, chunks.text FROM {given} CROSS JOIN chunks
        CROSS JOIN articles WHERE article_key = given.article AND number = given.chunk AND key = given.article
    ) AS found ON collection = name""",
    {"article": "bigint", "chunk": "int"},
)
_ADD_VECTORS = Statement(
    """INSERT INTO article_vectors (article_key, model, data) SELECT key, :model, :data FROM articles WHERE key = :key
    ON CONFLICT DO NOTHING"""
)
_NEW_VERSION = Statement("UPDATE collections SET version = :version WHERE name = :name")


class FoundChunk(NamedTuple):
    """A chunk, with what is known of its article."""

    article_key: int
    number: int
    collection: str
    id: str
    title: str
    url: str | None
    page: int | None
    text: str


class Contents(NamedTuple):
    """Some collections as of one moment."""

    versions: dict[str, str]
    embedded: dict[int, bool]  # whether each article has vectors, by its key


class ChunkStore:
    """Each model's vectors are kept apart, under its name."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def contents(self, names: Sequence[str], model: str | None) -> Contents:
        """The articles that these collections have now."""
        versions = sa.select(collections.c.name, collections.c.version).where(collections.c.name.in_(names))
        keys = sa.select(articles.c.key, _has_vectors(model) if model else sa.false())
        keys = keys.where(articles.c.collection.in_(names), articles.c.is_published)
        with self._database.snapshot() as connection:
            return Contents(*(dict(cooperatively(connection.execute(it).all())) for it in (versions, keys)))

    def passages(self, keys: Sequence[int]) -> dict[int, bytes]:
        """The packed keywords of those of these articles that are still stored."""
        return self._by_key(sa.select(articles.c.key, articles.c.passages).where(articles.c.key.in_(keys)))

    def vectors(self, keys: Sequence[int], model: str) -> dict[int, bytes]:
        """The vectors of those of these articles that have any."""
        query = sa.select(article_vectors.c.article_key, article_vectors.c.data).filter_by(model=model)
        return self._by_key(query.where(article_vectors.c.article_key.in_(keys)))

    def read(self, names: Sequence[str], wanted: Iterable[tuple[int, int]]) -> tuple[dict[str, str], list[FoundChunk]]:
        """The versions of these collections, and the chunks that are given by their articles' keys and numbers."""
        given = given_rows({"article": key, "chunk": number} for key, number in wanted)
        rows = [row for row in self._database.fetch(_CHUNKS.bind(rows=given)) if row.name in names]
        return {row.name: row.version for row in rows}, [FoundChunk(*row[2:]) for row in rows if row.key is not None]

    def unembedded(self, name: str, model: str, article_id: str | None = None) -> list[int]:
        """The keys of a collection's articles that have no vectors, or of the one with this ID."""
        query = sa.select(articles.c.key).filter_by(collection=name, is_published=True).where(~_has_vectors(model))
        with self._database.snapshot() as connection:
            return list(connection.scalars(query.filter_by(id=article_id) if article_id else query))

    def texts(self, keys: Sequence[int]) -> list[tuple[int, str]]:
        """Each chunk of these articles in order, under its article's title, with that article's key."""
        query = sa.select(articles.c.key, articles.c.title + "\n" + chunks.c.text).join_from(articles, chunks)
        with self._database.read() as connection:
            rows = connection.execute(query.where(articles.c.key.in_(keys)).order_by(*chunks.primary_key))
            return [(key, text) for key, text in rows]

    def add_vectors(self, name: str, model: str, by_key: Mapping[int, bytes]) -> None:
        """Store the vectors of a collection's articles. If one is being deleted, the others may stay without."""
        added = [_ADD_VECTORS.bind(key=key, model=model, data=data) for key, data in by_key.items()]
        with suppress(Conflict):
            self._database.execute_batch([_NEW_VERSION.bind(name=name, version=secrets.token_hex(8)), *added])

    def _by_key(self, query: sa.Select[int, bytes]) -> dict[int, bytes]:
        with self._database.read() as connection:
            return dict(connection.execute(query).all())


def _has_vectors(model: str) -> sa.Exists:
    return sa.exists().where(article_vectors.c.article_key == articles.c.key, article_vectors.c.model == model)
