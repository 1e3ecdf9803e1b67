"""What every view uses: the service, the caller, and helpers for blueprints and responses."""

import json
from collections.abc import Mapping
from typing import Any

from flask import Response, current_app, g, request
from flask_openapi import APIBlueprint
from pydantic import BaseModel

from chatsvc.app import Service
from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import Unauthorized
from chatsvc.web.native.schemas import Error


def service() -> Service:
    """The service behind the current Flask application."""
    found: Service = current_app.extensions["chatsvc"]
    return found


def caller() -> Caller:
    """The authenticated caller of the current request."""
    found: Caller = g.caller
    return found


def bearer_token() -> str | None:
    """The token in the request's Authorization header, if there is one."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def blueprint(tag: str, prefix: str, *, name: str | None = None, needs_token: bool = True) -> APIBlueprint:
    """A group of routes under one OpenAPI tag. Its callers are authenticated before their input is read."""
    routes = APIBlueprint(
        (name or tag.replace(" ", "_")) + ("" if needs_token else "_open"),
        __name__,
        url_prefix=prefix,
        abp_tags=[{"name": tag}],
        abp_security=[{"token": []}] if needs_token else None,
        abp_responses={422: Error, "default": Error},
        operation_id_callback=lambda name, path, method: name,
    )
    if needs_token:
        routes.before_request(_authenticate)
    return routes


def json_response(body: BaseModel | Mapping[str, Any], status: int = 200) -> Response:
    """A response with `body` as JSON."""
    text = body.model_dump_json() if isinstance(body, BaseModel) else json.dumps(body, ensure_ascii=False)
    return Response(text, status, mimetype="application/json")


def _authenticate() -> None:
    if request.method == "OPTIONS":  # a browser's preflight carries no token, and reaches no view
        return
    if not (token := bearer_token()):
        raise Unauthorized("Send a token in the header `Authorization: Bearer TOKEN`.")
    g.caller = service().tokens.verify(token)
