"""Finds out who is calling: from a token, an API key, or the sign-in of the application that chatsvc is mounted in."""

from flask import request

from chatsvc.app import Service
from chatsvc.auth.keys import KEY_PREFIX
from chatsvc.auth.tokens import MAX_USER_CHARS, is_valid_user
from chatsvc.domain.callers import HOST_CALLER, Caller
from chatsvc.domain.errors import Forbidden, Unauthorized


def bearer_token() -> str | None:
    """The token in the request's Authorization header, if there is one."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def authenticate(service: Service) -> Caller:
    """The current request's caller. A valid token wins over the host's sign-in. Raises Unauthorized or Forbidden."""
    from_host: Caller | None = request.environ.get(HOST_CALLER)
    try:
        return _from_token(service)
    except Unauthorized:
        if not from_host:  # otherwise, the token may be one of the host's own
            raise
    if not is_valid_user(from_host.user):
        raise Unauthorized(f"The application's name for its user should be 1 to {MAX_USER_CHARS} characters of text.")
    if request.method not in ("GET", "HEAD") and _is_from_other_origin(service.settings.cors_origins):
        raise Forbidden("A page of another origin needs a token, or its origin in the setting cors_origins.")
    return from_host


def is_listed(origin: str, origins: list[str]) -> bool:
    """Whether the setting names this very origin. A `*` names none."""
    return origin != "*" and origin.lower() in (it.lower().rstrip("/") for it in origins)


def _from_token(service: Service) -> Caller:
    if not (token := bearer_token()):
        raise Unauthorized("Send a token in the header `Authorization: Bearer TOKEN`.")
    if not token.startswith(KEY_PREFIX):
        return service.tokens.verify(token)
    # A chat UI lists the models on its own account, as when it checks the connection.
    return service.api_keys.verify(token, _header_text, needs_user=not request.path.startswith("/v1/models"))


def _is_from_other_origin(trusted: list[str]) -> bool:
    """A browser sends the host's cookies with any page's request, so those alone do not show that the user meant it."""
    origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site")
    if origin and is_listed(origin, trusted):
        return False
    if site:
        return site not in ("same-origin", "none")
    return bool(origin) and (origin or "").partition("://")[2].lower() != request.host.lower()


def _header_text(name: str) -> str | None:
    """WSGI reads a header's bytes as Latin-1. Those that are not UTF-8 become text that names no valid user."""
    value = request.headers.get(name)
    return value and value.encode("latin-1").decode(errors="surrogateescape")
