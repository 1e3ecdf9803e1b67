"""Puts the Flask application together."""

import re
import secrets
import time
from importlib.metadata import version
from typing import Any

import structlog
from flask import Response, g, request
from flask_cors import CORS
from flask_openapi import OpenAPI
from werkzeug.middleware.proxy_fix import ProxyFix

from chatsvc.app import Service
from chatsvc.logs import log
from chatsvc.web import access, admin, ai_sdk, failures, health, pages, sessions, turns
from chatsvc.web.bodies import JsonRequest
from chatsvc.web.openai import chat, conversations, responses
from chatsvc.web.shapes import Error

_ROUTES = (sessions, turns, access, admin, ai_sdk, chat, conversations, responses, health)
_REQUEST_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_PROBES = ("/healthz", "/readyz")


def create_app(service: Service) -> OpenAPI:
    settings = service.settings
    app = OpenAPI(
        __name__,
        info={"title": "chatsvc", "version": version("chatsvc")},
        security_schemes={"token": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"}},
        validation_error_model=Error,
        validation_error_callback=failures.from_validation,
        doc_ui=False,
    )
    app.openapi_version = "3.1.0"
    app.request_class = JsonRequest
    app.url_map.merge_slashes = False
    app.config["MAX_CONTENT_LENGTH"] = settings.limits.request_bytes
    app.extensions["chatsvc"] = service
    app.before_request(_begin)
    app.after_request(_end)
    app.register_error_handler(Exception, failures.from_exception)
    for module in _ROUTES:
        app.register_api(module.routes)
    app.register_api(access.open_routes)
    app.register_api(health.open_routes)
    app.register_blueprint(pages.routes)
    if settings.cors_origins:
        _allow_origins(app, settings.cors_origins)
    if settings.trusted_proxies:
        app.wsgi_app = ProxyFix(app.wsgi_app, x_for=settings.trusted_proxies)  # type: ignore[method-assign]
    return app


def _allow_origins(app: OpenAPI, origins: list[str]) -> None:
    # Given a string, flask-cors guesses whether it is a pattern, and takes `http://[::1]` for one.
    exact: list[Any] = [it if it == "*" else re.compile(re.escape(it.rstrip("/")) + r"\Z", re.I) for it in origins]
    exposed = ["Content-Disposition", "Retry-After", "X-Request-Id", "X-Session-Id", "X-Should-Retry"]
    CORS(app, origins=exact, expose_headers=[*exposed, ai_sdk.PROTOCOL_HEADER], max_age=600, always_send=False)


def _begin() -> None:
    given = request.headers.get("X-Request-Id", "")
    g.request_id = given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
    g.began = time.monotonic()
    structlog.contextvars.bind_contextvars(request_id=g.request_id)


def _end(response: Response) -> Response:
    response.headers["X-Request-Id"] = g.request_id
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers.setdefault("Cache-Control", "no-store")
    if request.path not in _PROBES:
        # The route, not the URL: a query string holds what someone searched for.
        route = request.url_rule and request.url_rule.rule
        took = round(1000 * (time.monotonic() - g.began), 1)
        log.info("request", method=request.method, route=route, status=response.status_code, duration_ms=took)
    return response
