"""Serves the pages. None of them loads anything from another origin, apart from the operator's logo."""

import json
from importlib.resources import files
from typing import cast
from urllib.parse import urlsplit

from flask import Blueprint, Response, current_app, make_response, render_template, request, send_from_directory
from flask_openapi import OpenAPI

from chatsvc.domain.callers import Caller, new_guest_name
from chatsvc.settings.branding import BrandingSettings
from chatsvc.web.authentication import is_listed
from chatsvc.web.context import json_response, service
from chatsvc.web.native.me import describe_caller
from chatsvc.web.native.profiles import profiles_for

routes = Blueprint("pages", __name__)

_SWAGGER = str(files("flask_openapi_swagger") / "templates" / "swagger")
PAGE_LANGUAGES = ("en", "zh-CN")
WIDGET_CACHE_SECONDS = 300


@routes.get("/")
def chat_page() -> Response:
    """Serve the chat page."""
    return _page("chat", service().settings.branding)


@routes.get("/admin")
def console_page() -> Response:
    """Serve the console."""
    return _page("console", BrandingSettings())


@routes.get("/docs")
def docs_page() -> Response:
    """Serve the API's reference."""
    return current_app.send_static_file("docs.html")


@routes.get("/widget")
def widget_page() -> Response:
    """Serve the chat page for a frame in a page of `origin`, or else of the service's own."""
    settings, origin = service().settings, request.args.get("origin")
    if origin is not None and not is_listed(origin, settings.cors_origins):
        response = make_response(render_template("wrong_origin.html", origin=origin[:200]), 403)
        return _with_policy(response, ancestors=None)
    widget = {"origin": origin, "guest": _new_guest() if settings.guests.enabled else None}
    return _page("chat", settings.branding, f"'self' {origin or ''}".strip(), widget=widget)


@routes.get("/static/widget.js")
def widget_script() -> Response:
    """Serve the widget's script, which has the branding in it so that it needs no second request."""
    branding = json.dumps(service().settings.branding.model_dump(include={"name", "color"}))
    source = (files("chatsvc.web") / "static" / "widget.js").read_text(encoding="utf-8")
    response = Response(source.replace("BRANDING = {}", f"BRANDING = {branding}"), mimetype="text/javascript")
    response.cache_control.max_age = WIDGET_CACHE_SECONDS
    response.add_etag()
    response.make_conditional(request)
    return response


@routes.after_app_request
def _add_security_headers(response: Response) -> Response:
    """All HTML gets a Content-Security-Policy, even that under /static."""
    is_bare = response.mimetype == "text/html" and "Content-Security-Policy" not in response.headers
    return _with_policy(response) if is_bare else response


def _page(name: str, branding: BrandingSettings, ancestors: str = "'none'", **others: object) -> Response:
    html = render_template("page.html", name=name, settings={"branding": branding.model_dump(), **others})
    logo = urlsplit(branding.logo or "")
    return _with_policy(make_response(html), ancestors, f" {logo.scheme}://{logo.netloc}" if logo.scheme else "")


def _new_guest() -> dict[str, object]:
    """What the API would tell any guest, so that the widget need not make one before the visitor writes."""
    guest = Caller(new_guest_name(), claims={"guest": True})
    profiles = {language: profiles_for(guest, [language]).model_dump() for language in PAGE_LANGUAGES}
    return {"me": describe_caller(guest).model_dump(mode="json"), "profiles": profiles}


def _with_policy(response: Response, ancestors: str | None = "'none'", images: str = "") -> Response:
    policy = (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        f"img-src 'self' data: blob:{images}; base-uri 'none'; form-action 'none'"
        + (f"; frame-ancestors {ancestors}" if ancestors else "")
    )
    response.headers.update({"Content-Security-Policy": policy, "Referrer-Policy": "no-referrer"})
    return response


@routes.get("/static/swagger/<path:name>")
def swagger_asset(name: str) -> Response:
    """Serve a file of Swagger UI from its installed package."""
    return send_from_directory(_SWAGGER, name)


@routes.get("/openapi.json")
def openapi_document() -> Response:
    """Serve the OpenAPI document."""
    return json_response(cast(OpenAPI, current_app).api_doc)
