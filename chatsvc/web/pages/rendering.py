"""The route through which the pages have replies rendered as HTML."""

from flask import Response
from pydantic import Field

from chatsvc.domain.text import require_length
from chatsvc.domain.validation import Text
from chatsvc.web.context import blueprint, costly, json_response
from chatsvc.web.inputs import Body
from chatsvc.web.native.schema import Schema
from chatsvc.web.pages.markdown import HtmlBlock, render_markdown

routes = blueprint("pages", "/api/v1", name="markdown")

MAX_TEXTS = 200
MAX_CHARS = 200_000


class MarkdownTexts(Body):
    """Texts to render, of at most 200,000 characters together."""

    texts: list[Text] = Field(fail_fast=True, max_length=MAX_TEXTS)


class RenderedTexts(Schema):
    """The blocks of each text, or null for a text that is too expensive to render."""

    items: list[list[HtmlBlock] | None]


@routes.post("/markdown", responses={200: RenderedTexts})
@costly
def render_texts(body: MarkdownTexts) -> Response:
    """Render Markdown as HTML that is safe to show. Nothing is stored."""
    require_length("texts", "".join(body.texts), MAX_CHARS)
    return json_response(RenderedTexts(items=render_markdown(body.texts)))
