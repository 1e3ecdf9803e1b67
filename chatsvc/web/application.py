"""Puts the Flask application together."""

import re
import secrets
import time
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

import structlog
from flask import Response, g, request
from flask_cors import CORS
from flask_openapi import OpenAPI
from werkzeug.middleware.proxy_fix import ProxyFix
from werkzeug.routing import BaseConverter

from chatsvc import tracing
from chatsvc.app import Service
from chatsvc.logs import log
from chatsvc.web import errors, health, openapi
from chatsvc.web.admin import importing, knowledge, replays, staff, webhooks
from chatsvc.web.admin import routes as admin
from chatsvc.web.ag_ui import routes as ag_ui
from chatsvc.web.ai_sdk import routes as ai_sdk
from chatsvc.web.inputs import JsonRequest
from chatsvc.web.native import files, guests, me, memories, profiles, sessions, turns
from chatsvc.web.native.schemas import Error
from chatsvc.web.openai import chat, conversations, responses
from chatsvc.web.openai import files as openai_files
from chatsvc.web.pages import rendering
from chatsvc.web.pages import routes as pages

_API_MODULES = (
    sessions,
    turns,
    files,
    profiles,
    me,
    memories,
    guests,
    admin,
    importing,
    knowledge,
    replays,
    staff,
    webhooks,
    ai_sdk,
    ag_ui,
    chat,
    conversations,
    responses,
    openai_files,
    rendering,
    health,
)
_REQUEST_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_PROBES = ("/healthz", "/readyz")


class _AnyText(BaseConverter):
    """Matches the rest of a path, even if it starts with a slash or holds a line break."""

    regex = r"[\s\S]+"
    part_isolating = False


def create_app(service: Service) -> OpenAPI:
    """The WSGI application that serves all of the routes and pages of `service`."""
    settings = service.settings
    app = OpenAPI(
        __name__,
        info={"title": "chatsvc", "version": version("chatsvc")},
        security_schemes={"token": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT or API key"}},
        validation_error_model=Error,
        validation_error_callback=errors.handle_validation_error,
        doc_ui=False,
    )
    app.openapi_version = "3.1.0"
    app.request_class = JsonRequest
    app.url_map.merge_slashes = False
    app.url_map.converters["anything"] = _AnyText
    app.config["MAX_CONTENT_LENGTH"] = settings.limits.request_bytes
    app.extensions["chatsvc"] = service
    app.before_request(_before_request)
    app.after_request(_after_request)
    app.teardown_request(lambda _: g.get("scope", ExitStack()).close())
    app.register_error_handler(Exception, errors.handle_exception)
    for module in _API_MODULES:
        openapi.register(app, module.routes)
    app.register_api(guests.open_routes)
    app.register_api(health.open_routes)
    openapi.add_models(app)
    app.register_blueprint(pages.routes)
    if settings.cors_origins:
        _allow_origins(app, settings.cors_origins)
    if settings.trusted_proxies:
        app.wsgi_app = ProxyFix(app.wsgi_app, x_for=settings.trusted_proxies, x_prefix=1)  # type: ignore[method-assign]
    return app


def _allow_origins(app: OpenAPI, origins: list[str]) -> None:
    # Given a string, flask-cors guesses whether it is a pattern, and takes `http://[::1]` for one.
    exact: list[Any] = [it if it == "*" else re.compile(re.escape(it.rstrip("/")) + r"\Z", re.I) for it in origins]
    exposed = ["Content-Disposition", "Retry-After", "X-Request-Id", "X-Session-Id", "X-Should-Retry"]
    CORS(app, origins=exact, expose_headers=[*exposed, ai_sdk.PROTOCOL_HEADER], max_age=600, always_send=False)


def _before_request() -> None:
    given = request.headers.get("X-Request-Id", "")
    g.request_id = given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
    g.began = time.monotonic()
    g.scope = scope = ExitStack()  # the thread may go on to serve a host application's requests
    scope.enter_context(structlog.contextvars.bound_contextvars(request_id=g.request_id))
    if "HTTP_TRACEPARENT" in request.environ:
        scope.enter_context(tracing.continuing({name.lower(): value for name, value in request.headers}))


def _after_request(response: Response) -> Response:
    response.headers["X-Request-Id"] = g.request_id
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers.setdefault("Cache-Control", "no-store")
    if request.path not in _PROBES:
        # Log the route and not the URL, whose query string may hold what someone searched for.
        route = request.url_rule and request.url_rule.rule
        took = round(1000 * (time.monotonic() - g.began), 1)
        log.info("request", method=request.method, route=route, status=response.status_code, duration_ms=took)
    return response
