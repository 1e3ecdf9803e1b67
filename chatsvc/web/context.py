"""What every view works with: the service, the caller, and the ways to answer."""

import json
from collections.abc import Mapping
from typing import Any

from flask import Response, current_app, g, request
from flask_openapi import APIBlueprint
from pydantic import BaseModel

from chatsvc.app import Service
from chatsvc.domain import Caller
from chatsvc.errors import Unauthorized
from chatsvc.web.shapes import Error


def service() -> Service:
    found: Service = current_app.extensions["chatsvc"]
    return found


def caller() -> Caller:
    found: Caller = g.caller
    return found


def bearer_token() -> str | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def blueprint(tag: str, prefix: str, *, needs_token: bool = True) -> APIBlueprint:
    """Routes whose caller is authenticated before their input is looked at."""
    routes = APIBlueprint(
        tag.replace(" ", "_") + ("" if needs_token else "_open"),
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


def answer(body: BaseModel | Mapping[str, Any], status: int = 200) -> Response:
    text = body.model_dump_json() if isinstance(body, BaseModel) else json.dumps(body, ensure_ascii=False)
    return Response(text, status, mimetype="application/json")


def _authenticate() -> None:
    if request.method == "OPTIONS":  # a browser's preflight carries no token, and reaches no view
        return
    if not (token := bearer_token()):
        raise Unauthorized("Send a token in the header `Authorization: Bearer TOKEN`.")
    g.caller = service().tokens.verify(token)
