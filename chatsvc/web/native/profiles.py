"""The route that lists profiles."""

from flask import Response

from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.native.schema import Schema

routes = blueprint("access", "/api/v1", name="profiles")


class Profile(Schema):
    """A profile, as users who choose one see it."""

    name: str
    description: str
    greeting: str | None


class ProfilePage(Schema):
    """All the profiles on offer. There is never a second page."""

    items: list[Profile]
    next_cursor: str | None = None


@routes.get("/profiles", responses={200: ProfilePage})
def list_profiles() -> Response:
    """List the profiles on offer to the caller."""
    items = [
        Profile(name=it.name, description=it.settings.description, greeting=it.settings.greeting)
        for it in service().profiles.offered_to(caller())
    ]
    return json_response(ProfilePage(items=items))
