"""Serves chatsvc's own Flask application from one view of the host's.

So the host's request hooks run first, as for any view, while chatsvc's error handlers, hooks and settings stay within
its own application.
"""

import io
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any
from wsgiref.types import WSGIApplication

from flask import Blueprint, Response, request
from werkzeug.datastructures import CombinedMultiDict
from werkzeug.test import encode_multipart
from werkzeug.wsgi import ClosingIterator

from chatsvc.concurrency import has_real_threads
from chatsvc.domain.callers import HOST_CALLER, Caller

_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
# A host's server waits for its requests before it stops, and does not tell us. Listeners reconnect where they were.
_LISTENER, LISTENER_SECONDS = re.compile(r"api/v1/(admin/)?(inbox|sessions/[^/]+)/events"), 5


@dataclass(frozen=True)
class User:
    """What a `user_loader` returns for someone who has scopes, or claims for a profile's system text."""

    name: str
    scopes: Collection[str] = ()
    claims: Mapping[str, Any] = field(default_factory=dict)


def mount(application: WSGIApplication, load_user: Callable[[], User | str | None]) -> Blueprint:
    """The blueprint that passes every request under its prefix to the application."""
    blueprint = Blueprint("chatsvc", __name__)

    @blueprint.route("/", methods=_METHODS, provide_automatic_options=False)
    @blueprint.route("/<path:path>", methods=_METHODS, provide_automatic_options=False)
    def serve(path: str = "") -> Response:
        environ: dict[str, Any] = request.environ | {HOST_CALLER: _as_caller(load_user())}
        # WSGI has a path's bytes as Latin-1. The prefix is what precedes as many segments as `path` has.
        prefix, *own = environ["PATH_INFO"].rsplit("/", path.count("/") + 1)
        environ |= {"SCRIPT_NAME": environ.get("SCRIPT_NAME", "") + prefix, "PATH_INFO": "/" + "/".join(own)}
        if "stream" in vars(request):  # one of the host's hooks has read the body
            content_type, body = _body_again()
            environ |= {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body)), "CONTENT_TYPE": content_type}
        response = Response.from_app(application, environ)
        assert isinstance(response, Response)
        if _LISTENER.fullmatch(path) and response.mimetype == "text/event-stream" and has_real_threads():
            response.response = _for_a_while(response.response)
        return response

    return blueprint


def _for_a_while(events: Iterable[Any]) -> Iterator[Any]:
    ends_at = time.monotonic() + LISTENER_SECONDS
    with closing(ClosingIterator(events)) as stream:
        for event in stream:
            yield event
            if time.monotonic() > ends_at:
                return


def _body_again() -> tuple[str, bytes]:
    """The request's content type and body. Of a form that has been parsed, Flask keeps only the fields."""
    if (body := request.get_data()) or not request.files:
        return request.content_type or "", body
    for _, file in request.files.items(multi=True):
        file.stream.seek(0)
    boundary, body = encode_multipart(CombinedMultiDict[str, Any]([request.form, request.files]))
    return f"multipart/form-data; boundary={boundary}", body


def _as_caller(user: User | str | None) -> Caller | None:
    if isinstance(user, User):
        return Caller(user.name, frozenset(user.scopes), user.claims)
    if not isinstance(user, str | None):
        raise TypeError(f"A user_loader should return a str, a User or None, and not {type(user).__name__}.")
    return None if user is None else Caller(user)
