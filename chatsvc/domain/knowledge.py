"""Knowledge collections: the operator's documents, which every user of a profile may read."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from chatsvc.domain.text import require_storable
from chatsvc.domain.validation import SourceUrl, Text, Title

# Together with a page, these fit the ID of a source.
CollectionName = Annotated[str, Field(pattern=r"^[\w-]+$", max_length=32)]
ArticleId = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$", max_length=200), AfterValidator(require_storable)]


@dataclass(frozen=True)
class Article:
    """A document of a collection. `warnings` say where the reading of its file was incomplete or a guess."""

    id: ArticleId
    title: Title
    text: Text
    url: SourceUrl | None = None
    warnings: tuple[Text, ...] = ()


@dataclass(frozen=True)
class ListedArticle:
    """An article without its text."""

    id: str
    title: str
    url: str | None
    warnings: tuple[str, ...]
    updated_at: datetime


@dataclass(frozen=True)
class Collection:
    """A collection, with the number of its documents."""

    name: str
    documents: int
    updated_at: datetime


class Chunk(NamedTuple):
    """A piece of an article, which is ranked and quoted as a whole."""

    page: int | None
    text: str
