"""The route that says who the caller is."""

from flask import Response

from chatsvc.domain.callers import Scope
from chatsvc.web.context import blueprint, caller, json_response
from chatsvc.web.native.schema import Schema

routes = blueprint("access", "/api/v1", name="me")


class Me(Schema):
    """The caller, as the service reads their token."""

    user: str
    scopes: list[Scope]


@routes.get("/me", responses={200: Me})
def get_me() -> Response:
    """Read the caller's name and scopes."""
    return json_response(Me(user=caller().user, scopes=[scope for scope in Scope if caller().has_scope(scope)]))
