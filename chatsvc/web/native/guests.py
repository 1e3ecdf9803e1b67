"""Routes for anonymous users."""

from datetime import datetime

from flask import Response, request

from chatsvc.logs import log
from chatsvc.web.authentication import bearer_token
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.inputs import Body
from chatsvc.web.native.schema import Schema

routes = blueprint("access", "/api/v1")
open_routes = blueprint("access", "/api/v1", needs_token=False)


class GuestToken(Schema):
    """A token for an anonymous user."""

    token: str
    user: str
    expires_at: datetime


class GuestClaim(Body):
    """The token of the guest whose sessions are to be transferred."""

    guest_token: str


class Claimed(Schema):
    """How many sessions were transferred."""

    sessions: int


@open_routes.post("/guests", responses={201: GuestToken, 200: GuestToken})
def admit_guest() -> Response:
    """Get a token for a new anonymous user, or renew the guest token that is sent."""
    current = bearer_token()
    if not (current or service().settings.trusted_proxies) and "X-Forwarded-For" in request.headers:
        log.warning("guests_share_one_address", advice="A proxy forwarded this request. Set trusted_proxies.")
    return json_response(
        GuestToken.model_validate(service().guests.issue_token(request.remote_addr or "", current)),
        200 if current else 201,
    )


@routes.post("/guests/claim", responses={200: Claimed})
def claim_guest(body: GuestClaim) -> Response:
    """Make a guest's sessions the caller's."""
    return json_response(Claimed(sessions=service().guests.transfer_sessions(caller(), body.guest_token)))
