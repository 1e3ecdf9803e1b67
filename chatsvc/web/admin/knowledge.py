"""Routes for knowledge collections. Changes need `admin`."""

from datetime import datetime

from flask import Response
from pydantic import Field

from chatsvc.domain.knowledge import Article, ArticleId, CollectionName
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.validation import SourceUrl, Text, Title
from chatsvc.web.admin.routes import admin_blueprint
from chatsvc.web.context import caller, json_response, service
from chatsvc.web.inputs import Body, Paged, Parameters
from chatsvc.web.native.schema import Schema

routes = admin_blueprint("knowledge")


class CollectionPath(Parameters):
    """A path that names a collection."""

    name: CollectionName


class DocumentPath(CollectionPath):
    """A path that names a document. Its ID may have slashes."""

    document_id: ArticleId


class DocumentQuery(Paged):
    """The query for a page of documents."""

    cursor: ArticleId | None = None
    """The `next_cursor` of the page before."""


class NewKnowledgeDocument(Body):
    """A document for a collection."""

    text: Text
    """Plain text or Markdown."""
    title: Title = ""
    url: SourceUrl | None = None
    """Where citations link to."""


class KnowledgeCollection(Schema):
    """A collection, with the number of its documents and the profiles that answer from it."""

    name: str
    documents: int
    profiles: list[str]
    updated_at: datetime


class KnowledgeCollectionList(Schema):
    """All the collections."""

    items: list[KnowledgeCollection]


class _DocumentHead(Schema):
    id: str
    title: str
    url: str | None
    warnings: list[str] = Field(description="Where the reading of its file was incomplete or a guess.")


class KnowledgeDocument(_DocumentHead):
    """A document of a collection."""

    text: str


class ListedKnowledgeDocument(_DocumentHead):
    """A document of a collection, without its text."""

    updated_at: datetime


class KnowledgeDocumentPage(Schema):
    """A page of a collection's documents."""

    items: list[ListedKnowledgeDocument]
    next_cursor: str | None


@routes.get("/knowledge", responses={200: KnowledgeCollectionList})
def list_collections() -> Response:
    """List the knowledge collections."""
    knowledge = service().knowledge
    items = [vars(it) | {"profiles": knowledge.profiles_with(it.name)} for it in knowledge.collections(caller())]
    return json_response(KnowledgeCollectionList.model_validate({"items": items}))


@routes.get("/knowledge/<name>/documents", responses={200: KnowledgeDocumentPage})
def list_documents(path: CollectionPath, query: DocumentQuery) -> Response:
    """List a collection's documents, by ID."""
    page = service().knowledge.page(caller(), path.name, PageRequest(query.limit, query.cursor))
    return json_response(KnowledgeDocumentPage.model_validate(page))


@routes.get("/knowledge/<name>/documents/<anything:document_id>", responses={200: KnowledgeDocument})
def read_document(path: DocumentPath) -> Response:
    """Read a document of a collection."""
    article = service().knowledge.get(caller(), path.name, path.document_id)
    return json_response(KnowledgeDocument.model_validate(article))


@routes.put("/knowledge/<name>/documents/<anything:document_id>", responses={200: KnowledgeDocument})
def put_document(path: DocumentPath, body: NewKnowledgeDocument) -> Response:
    """Add or replace a document. The collection is made if there is none."""
    article = service().knowledge.put(caller(), path.name, Article(path.document_id, body.title, body.text, body.url))
    return json_response(KnowledgeDocument.model_validate(article))


@routes.delete("/knowledge/<name>/documents/<anything:document_id>", responses={204: None})
def delete_document(path: DocumentPath) -> Response:
    """Delete a document. Past turns keep what they were given from it."""
    service().knowledge.delete(caller(), path.name, path.document_id)
    return Response(status=204)
