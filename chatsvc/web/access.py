"""Routes that a frontend needs before its first session: profiles and guests."""

from datetime import datetime

from flask import Response, request

from chatsvc.web.context import answer, bearer_token, blueprint, caller, service
from chatsvc.web.inputs import Body
from chatsvc.web.shapes import Shape

routes = blueprint("access", "/api/v1")
open_routes = blueprint("access", "/api/v1", needs_token=False)


class Profile(Shape):
    name: str
    description: str
    greeting: str | None


class ProfilePage(Shape):
    items: list[Profile]
    next_cursor: str | None = None


class GuestToken(Shape):
    token: str
    user: str
    expires_at: datetime


class GuestClaim(Body):
    guest_token: str


class Claimed(Shape):
    sessions: int


@routes.get("/profiles", responses={200: ProfilePage})
def list_profiles() -> Response:
    """List the profiles on offer to the caller."""
    items = [
        Profile(name=it.name, description=it.settings.description, greeting=it.settings.greeting)
        for it in service().profiles.offered_to(caller())
    ]
    return answer(ProfilePage(items=items))


@open_routes.post("/guests", responses={201: GuestToken, 200: GuestToken})
def admit_guest() -> Response:
    """Get a token for a new anonymous user, or renew the guest token that is sent."""
    current = bearer_token()
    return answer(GuestToken.of(service().guests.admit(request.remote_addr or "", current)), 200 if current else 201)


@routes.post("/guests/claim", responses={200: Claimed})
def claim_guest(body: GuestClaim) -> Response:
    """Make a guest's sessions the caller's."""
    return answer(Claimed(sessions=service().guests.claim(caller(), body.guest_token)))
