"""The route that lists profiles."""

from collections.abc import Sequence

from flask import Response

from chatsvc.domain.callers import Caller
from chatsvc.domain.languages import in_language
from chatsvc.domain.validation import Language
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.inputs import Parameters, accepted_languages
from chatsvc.web.native.schema import Schema

routes = blueprint("access", "/api/v1", name="profiles")


class Profile(Schema):
    """A profile, as users who choose one see it."""

    name: str
    description: str
    greeting: str | None
    """In the language of the query or of `Accept-Language`, if it has that."""
    handover: bool
    """Whether a frontend should offer a person."""


class ProfilePage(Schema):
    """All the profiles on offer. There is never a second page."""

    items: list[Profile]
    next_cursor: str | None = None


class ProfileQuery(Parameters):
    """The query for the profiles."""

    language: Language | None = None
    """A tag such as `zh-CN`."""


@routes.get("/profiles", responses={200: ProfilePage})
def list_profiles(query: ProfileQuery) -> Response:
    """List the profiles on offer to the caller."""
    return json_response(profiles_for(caller(), [*filter(None, [query.language]), *accepted_languages()]))


def profiles_for(user: Caller, languages: Sequence[str]) -> ProfilePage:
    """The profiles on offer to someone, with their greetings in the first of these languages that they have."""
    wanted = [*languages, service().settings.language]
    items = [
        Profile(
            name=it.name,
            description=it.settings.description,
            greeting=in_language(it.settings.greeting, wanted) if it.settings.greeting else None,
            handover=it.settings.offers_handover,
        )
        for it in service().profiles.offered_to(user)
    ]
    return ProfilePage(items=items)
