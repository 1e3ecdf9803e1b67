"""Issues and verifies JWTs."""

import hmac
import os
import secrets
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

import jwt

from chatsvc.auth.provider import ProviderKeys
from chatsvc.domain.callers import Caller, claim_at
from chatsvc.domain.errors import InvalidRequest, SetupError, Unauthorized
from chatsvc.domain.text import require_storable
from chatsvc.settings import Settings

MAX_USER_CHARS = 255
MIN_SECRET_BYTES = 32
# Another machine's clock may be a little ahead when it issues a token. This does not apply to expiry.
SKEW_SECONDS = 60
_REQUIRED = ["exp", "sub"]


class Tokens:
    """Signs tokens with the service's secret, and verifies those and an identity provider's."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        own = settings.secret.get_secret_value() if settings.secret else _generated_secret(settings.private_data_dir())
        self._secrets = [own, *(secret.get_secret_value() for secret in settings.previous_secrets)]
        self._provider = ProviderKeys(settings.jwks_url) if settings.jwks_url else None
        # Unlike a provider's keys, the secrets do not change while we run. `verify` still checks expiry each time.
        self._decode_own = lru_cache(maxsize=1024)(self._decode_with_secrets)

    @property
    def secret_is_weak(self) -> bool:
        """Whether any of the secrets is short enough to be guessed."""
        return any(len(secret.encode()) < MIN_SECRET_BYTES for secret in self._secrets)

    def require_strong_secrets(self) -> None:
        """Raise SetupError if one is weak. That is for a service that others can reach."""
        if self.secret_is_weak:
            raise SetupError(f"A secret shorter than {MIN_SECRET_BYTES} characters is allowed only on loopback.")

    def issue(
        self, user: str, scopes: Iterable[str] = (), lifetime: timedelta = timedelta(days=1), **claims: Any
    ) -> str:
        """Sign a token for `user`, with these scopes and any further JWT claims."""
        if not is_valid_user(user):
            raise InvalidRequest(f"user: it should be 1 to {MAX_USER_CHARS} characters of text.")
        own = {"sub": user, "exp": int(time.time() + lifetime.total_seconds()), "scope": " ".join(scopes)}
        return jwt.encode(claims | {name: value for name, value in own.items() if value}, self._secrets[0], "HS256")

    def verify(self, token: str) -> Caller:
        """The caller that a token identifies. Raises Unauthorized, saying what is wrong with the token."""
        try:
            claims = self._decode(token)
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError) as error:
            cause = str(error) if isinstance(error, jwt.PyJWTError) else "it is malformed"
            raise Unauthorized(f"The token is not valid: {cause.rstrip('.')}.") from None
        if int(claims["exp"]) <= time.time():
            raise Unauthorized("The token is not valid: it has expired.")
        if not is_valid_user(claims["sub"]):
            raise Unauthorized(f"The token is not valid: `sub` should be 1 to {MAX_USER_CHARS} characters of text.")
        return Caller(claims["sub"], frozenset(self._scopes(claims)), claims)

    def keyed_digest(self, text: str) -> str:
        """A digest that only someone with the secret can make."""
        return hmac.digest(self._secrets[0].encode(), f"digest {text}".encode(), "sha256").hex()[:32]

    def _decode(self, token: str) -> dict[str, Any]:
        if not self._provider or (header := jwt.get_unverified_header(token)).get("alg") == "HS256":
            return self._decode_own(token)
        settings, key = self._settings, self._provider.key(header.get("kid"))
        options: Any = {"require": _REQUIRED, "verify_aud": False}
        claims = jwt.decode(token, key, [key.algorithm_name], options, issuer=settings.issuer, leeway=SKEW_SECONDS)
        named = claim_at(claims, settings.audience_claim)
        if settings.audience not in (named if isinstance(named, list) else [named]):
            raise jwt.InvalidAudienceError(f"its `{settings.audience_claim}` does not match the `audience` setting")
        return claims

    def _scopes(self, claims: dict[str, Any]) -> list[str]:
        """A provider may let users ask for any `scope`, even if it signs with a secret that it shares with us."""
        settings, prefix = self._settings, self._settings.scope_prefix
        if not settings.issuer or claims.get("iss") != settings.issuer:
            return _words(claims.get("scope"))
        granted = [word for path in (settings.scope_claim or "").split() for word in _words(claim_at(claims, path))]
        return [it.removeprefix(prefix) for it in granted if it.startswith(prefix)]

    def _decode_with_secrets(self, token: str) -> dict[str, Any]:
        # A token that names an audience must name ours. For one that names none, the secret is proof enough.
        for secret in self._secrets:
            with suppress(jwt.InvalidSignatureError):
                claims = jwt.decode(
                    token, secret, ["HS256"], {"require": _REQUIRED, "verify_aud": False}, leeway=SKEW_SECONDS
                )
                return self._check_audience(claims)
        raise jwt.InvalidSignatureError("Signature verification failed")

    def _check_audience(self, claims: dict[str, Any]) -> dict[str, Any]:
        named = claims.get("aud")
        if named and self._settings.audience not in (named if isinstance(named, list) else [named]):
            raise jwt.InvalidAudienceError("it names an audience other than the `audience` setting")
        return claims


def is_valid_user(name: str) -> bool:
    """Whether `name` can be stored as the name of a user."""
    try:
        return 0 < len(require_storable(name)) <= MAX_USER_CHARS
    except ValueError:
        return False


def _words(value: object) -> list[str]:
    return value.split() if isinstance(value, str) else [*map(str, value)] if isinstance(value, list) else []


def _generated_secret(data_dir: Path) -> str:
    file = data_dir / "secret"
    try:
        if not file.exists():
            # Linking fails if the file exists, so processes that start together agree, and none reads half a secret.
            with tempfile.NamedTemporaryFile("w", dir=data_dir) as draft, suppress(FileExistsError):
                draft.write(secrets.token_urlsafe(48))
                draft.flush()
                os.fsync(draft.fileno())
                os.link(draft.name, file)
        secret = file.read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise SetupError(f"Cannot use {file}: {error.strerror}. Fix that, or set `secret`.") from None
    if not secret:
        raise SetupError(f"{file} is empty. Delete it to have a new secret made.")
    return secret
