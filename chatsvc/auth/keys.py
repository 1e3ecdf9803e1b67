"""API keys: long-lived credentials for backends and chat UIs, which can act for any of their own users."""

import re
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass

from chatsvc.auth.tokens import MAX_USER_CHARS, is_valid_user
from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import InvalidRequest, NotFound, Unauthorized
from chatsvc.domain.text import digest
from chatsvc.storage.api_keys import ApiKeyStore
from chatsvc.storage.sql.database import Conflict

KEY_PREFIX = "csk_"
OWN_USER_PREFIX = "key:"


@dataclass(frozen=True)
class ApiKeys:
    """Creates, revokes and verifies keys. Each request reads its key from SQL, so a revocation holds at once."""

    store: ApiKeyStore

    def create(self, name: str, scopes: Collection[str], user_header: str | None) -> str:
        """Make a key and return it. It is random enough that a fast hash keeps it safe."""
        if not re.fullmatch(r"[\w.-]{1,64}", name):
            raise InvalidRequest("A key's name should be 1 to 64 letters, digits, dots, dashes or underscores.")
        if user_header is not None and not re.fullmatch(r"(?i)(?!authorization$)[a-z0-9-]{1,64}", user_header):
            raise InvalidRequest("The user's header should be a name of letters, digits and dashes, as X-User-Id is.")
        key = KEY_PREFIX + secrets.token_hex(24)
        try:
            self.store.add(name, digest(key), sorted(set(scopes)), user_header)
        except Conflict:
            raise InvalidRequest(f"There is a key called '{name}' already. Revoke it, or use another name.") from None
        return key

    def revoke(self, name: str) -> None:
        """Make a key stop working. The sessions that were made with it stay."""
        if not (is_valid_user(name) and self.store.revoke(name)):
            raise NotFound(f"There is no key called {name!r}.")

    def verify(self, key: str, read_header: Callable[[str], str | None]) -> Caller:
        """The user that a request with this key acts for. Raises Unauthorized."""
        if not (found := self.store.find(digest(key))) or found.revoked_at:
            raise Unauthorized("The API key has been revoked." if found else "The API key is not known.")
        user = read_header(found.user_header) if found.user_header else None
        # An empty header is a fault in the client. Taking it for none would give all its users one shared history.
        if user is not None and not is_valid_user(user):
            raise Unauthorized(f"{found.user_header}: it should name a user, in 1 to {MAX_USER_CHARS} characters.")
        return Caller(user or OWN_USER_PREFIX + found.name, frozenset(found.scopes))
