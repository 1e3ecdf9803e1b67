"""Who is making a request, and what they may do."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any

from chatsvc.domain.errors import Forbidden

# The key in the WSGI environment under which a host application passes its signed-in user, as a Caller.
HOST_CALLER = "chatsvc.caller"

_GUEST_NAME = re.compile("guest-[0-9a-f]{24}")


class Scope(StrEnum):
    """A permission that a token can carry. `agent` includes `reviewer`, and `admin` includes all the others."""

    DEVELOPER = "developer"
    REVIEWER = "reviewer"
    AGENT = "agent"
    ADMIN = "admin"
    METRICS = "metrics"


@dataclass(frozen=True)
class ApiKey:
    """An API key, without its secret."""

    name: str
    scopes: tuple[str, ...]
    user_header: str | None
    created_at: datetime
    revoked_at: datetime | None


@dataclass(frozen=True)
class Caller:
    """The user behind a verified token or API key, with its scopes and any JWT claims."""

    user: str
    scopes: frozenset[str] = frozenset()
    claims: Mapping[str, Any] = field(default_factory=dict, repr=False)
    is_local: bool = False  # it is the operator's own code or terminal, which has no token

    @property
    def is_guest(self) -> bool:
        """Whether the token is one that `POST /guests` gave out."""
        return self.claims.get("guest") is True and is_guest_name(self.user)

    def has_claim(self, path: str, allowed: Sequence[object]) -> bool:
        """Whether the claim at `path` is one of these values, or is a list that has one of them."""
        value = claim_at(self.claims, path)
        held = value if isinstance(value, list) else [value]
        return any(type(it) is type(wanted) and it == wanted for it in held for wanted in allowed)

    def has_scope(self, scope: Scope) -> bool:
        """Whether the caller holds `scope`, directly or through one that includes it."""
        is_included = Scope.ADMIN in self.scopes or (scope == Scope.REVIEWER and Scope.AGENT in self.scopes)
        return scope in self.scopes or is_included

    def require(self, scope: Scope, action: str) -> None:
        """Raise Forbidden, naming `action`, unless the caller holds `scope`."""
        if not self.has_scope(scope):
            raise Forbidden(f"{action} needs a token with the '{scope}' scope.")


def new_guest_name() -> str:
    """A user name that nobody has."""
    return f"guest-{secrets.token_hex(12)}"


def is_guest_name(user: str) -> bool:
    """Whether it comes from `new_guest_name`. A site may well have a user such as `guest-relations`."""
    return bool(_GUEST_NAME.fullmatch(user))


def claim_at(claims: object, path: str) -> object:
    """The value at a path such as `realm_access.roles`. A name may itself hold dots, as one that is a URL does."""
    if not isinstance(claims, Mapping):
        return None
    if path in claims:
        return claims[path]
    return next((claim_at(claims[name], path[len(name) + 1 :]) for name in claims if path.startswith(f"{name}.")), None)
