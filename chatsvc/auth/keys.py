"""API keys: long-lived credentials for backends and chat UIs, which can act for any of their own users."""

import re
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass

from chatsvc.auth.tokens import MAX_USER_CHARS, is_valid_user
from chatsvc.domain.callers import ApiKey, Caller
from chatsvc.domain.errors import InvalidRequest, NotFound, Unauthorized
from chatsvc.domain.text import digest
from chatsvc.storage.api_keys import ApiKeyStore
from chatsvc.storage.sql.database import Conflict

KEY_PREFIX = "csk_"
OWN_USER_PREFIX = "key:"
# A client that sends one of these serves several people.
_CHAT_UI_HEADERS = ("X-OpenWebUI-User-Id", "X-OpenWebUI-User-Jwt", "X-User-Id")
# What a template or a program leaves where it had no value. It is the same for everyone.
_PLACEHOLDER = re.compile(
    r"""\{(?![0-9A-Fa-f-]{36}\}) | %7[Bb] | \$\( | <% | %[A-Za-z_]{3,}% | %\(\w+\)s | \[[A-Z_]{2,}\]
    | (^|[:_/@(-]) (\$[A-Za-z_]\w* | %s | undefined | None | null) ($|[:/@)])
    | ^(<[^<>@]*> | \[object\ Object\] | "" | '' | NULL | none | nil | NaN) $""",
    re.VERBOSE,
)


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

    def verify(self, key: str, read_header: Callable[[str], str | None], *, needs_user: bool = True) -> Caller:
        """The user that a request with this key acts for. Raises Unauthorized.

        A request that `needs_user` is refused wherever several people might otherwise share one history.
        """
        if not (found := self.store.find(digest(key))) or found.revoked_at:
            raise Unauthorized("The API key has been revoked." if found else "The API key is not known.")
        user = _named_user(found, read_header) if needs_user else None
        return Caller(user or OWN_USER_PREFIX + found.name, frozenset(found.scopes))


def _named_user(key: ApiKey, read_header: Callable[[str], str | None]) -> str | None:
    if not (header := key.user_header):
        if sent := next((name for name in _CHAT_UI_HEADERS if read_header(name)), None):
            raise Unauthorized(
                f"{sent}: this key has no user header, so all of the client's users would be one. "
                "Make a key with --user-header."
            )
        return None
    if (user := read_header(header)) is None:
        raise Unauthorized(f"{header}: the header is missing, and this key acts only for the user that it names.")
    if not is_valid_user(user) or not user.strip():
        raise Unauthorized(f"{header}: it should name a user, in 1 to {MAX_USER_CHARS} characters.")
    if _PLACEHOLDER.search(user):
        raise Unauthorized(f"{header}: it holds a placeholder that the client did not fill in, and not a user.")
    return user
