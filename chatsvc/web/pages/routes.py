"""Serves the pages. None of them loads anything from another origin."""

from importlib.resources import files
from typing import cast

from flask import Blueprint, Response, current_app, send_from_directory
from flask_openapi import OpenAPI

from chatsvc.web.context import json_response

routes = Blueprint("pages", __name__)

_SWAGGER = str(files("flask_openapi_swagger") / "templates" / "swagger")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


@routes.get("/", defaults={"name": "chat"})
@routes.get("/admin", defaults={"name": "admin"})
@routes.get("/docs", defaults={"name": "docs"})
def page(name: str) -> Response:
    """Serve a page's HTML."""
    return current_app.send_static_file(f"{name}.html")


@routes.after_app_request
def _add_security_headers(response: Response) -> Response:
    """Add the Content-Security-Policy to all HTML, since the pages can be reached under /static too."""
    if response.mimetype == "text/html":
        response.headers.update({"Content-Security-Policy": _POLICY, "Referrer-Policy": "no-referrer"})
    return response


@routes.get("/static/swagger/<path:name>")
def swagger_asset(name: str) -> Response:
    """Serve a file of Swagger UI from its installed package."""
    return send_from_directory(_SWAGGER, name)


@routes.get("/openapi.json")
def openapi_document() -> Response:
    """Serve the OpenAPI document."""
    return json_response(cast(OpenAPI, current_app).api_doc)
