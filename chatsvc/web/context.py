"""What every view uses: the service, the caller, and helpers for blueprints and responses."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any, ParamSpec

from flask import Response, current_app, g, request
from flask_openapi import APIBlueprint
from pydantic import BaseModel
from pydantic_core import to_json

from chatsvc.app import Service
from chatsvc.concurrency import cooperatively
from chatsvc.domain.callers import Caller
from chatsvc.turns.view import TurnView
from chatsvc.web.authentication import authenticate
from chatsvc.web.native.schemas import Error

P = ParamSpec("P")
PIECE_BYTES = 2**20


def service() -> Service:
    """The service behind the current Flask application."""
    found: Service = current_app.extensions["chatsvc"]
    return found


def caller() -> Caller:
    """The authenticated caller of the current request."""
    found: Caller = g.caller
    return found


def view() -> TurnView:
    """Shows turns to the current request's caller."""
    return service().view(caller())


def profile_or_default(name: str | None) -> str:
    """The profile that the current request names, or else the one that its caller gets."""
    return name or service().profiles.default_for(caller())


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
    if isinstance(body, BaseModel) and type(body).model_fields.keys() == {"items", "next_cursor"}:
        return Response(list(_page_in_pieces(body)), status, mimetype="application/json")
    text = body.model_dump_json() if isinstance(body, BaseModel) else json.dumps(body, ensure_ascii=False)
    return Response(text, status, mimetype="application/json")


def costly(route: Callable[P, Response]) -> Callable[P, Response]:
    """Have a view wait for one of the caller's places for costly requests."""

    @wraps(route)
    def limited(*arguments: P.args, **options: P.kwargs) -> Response:
        with service().limiter.slot(caller().user):
            return route(*arguments, **options)

    return limited


def _page_in_pieces(page: Any) -> Iterator[bytes]:
    """A page of long turns can be tens of megabytes, which is too much to encode without a pause."""
    piece = bytearray(b'{"items":[')
    for index, item in enumerate(cooperatively(page.items)):
        piece += b"," * bool(index) + to_json(item)
        if len(piece) > PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece) + b'],"next_cursor":' + to_json(page.next_cursor) + b"}"


def _authenticate() -> None:
    if request.method != "OPTIONS":  # a browser's preflight carries no token, and reaches no view
        g.caller = authenticate(service())
