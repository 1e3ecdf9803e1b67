"""Fetches an identity provider's public keys."""

import threading
import time
from typing import Any

import jwt

from chatsvc.domain.errors import Overloaded
from chatsvc.logs import log

FRESH_SECONDS = 300
# Anyone can send a token with an unknown key ID, so the fetches that this causes are limited.
MIN_SECONDS_BETWEEN_FETCHES = 2
TIMEOUT_SECONDS = 3


class ProviderKeys:
    """A cache of the keys at a JWKS URL. Those last fetched keep working while the provider is down."""

    def __init__(self, url: str) -> None:
        self._client = jwt.PyJWKClient(url, cache_jwk_set=False, timeout=TIMEOUT_SECONDS)
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = self._tried_at = float("-inf")
        self._fetching = threading.Lock()

    def key(self, key_id: Any) -> jwt.PyJWK:
        """The key with this ID. Raises InvalidKeyError if there is none, or Overloaded if the provider is down."""
        known = self._find(key_id)
        # A caller whose key is known does not wait for another's fetch.
        stale = time.monotonic() - self._fetched_at > FRESH_SECONDS
        if (stale or not known) and self._fetching.acquire(blocking=not known):
            try:
                self._fetch()
            finally:
                self._fetching.release()
        if found := self._find(key_id):
            return found
        if self._fetched_at < self._tried_at:
            # Not a 401, which would make a frontend sign its user out.
            raise Overloaded("The identity provider cannot be reached to check this token's key.", retry_after=5)
        raise jwt.InvalidKeyError("the identity provider has no such key")

    def count_keys(self) -> int:
        """Fetch the keys, and return how many can verify a token."""
        self._fetch()
        return len(self._keys)

    def _find(self, key_id: Any) -> jwt.PyJWK | None:
        return next((key for key in self._keys if key.key_id == key_id), None)

    def _fetch(self) -> None:
        if time.monotonic() - self._tried_at < MIN_SECONDS_BETWEEN_FETCHES:
            return
        try:
            keys = self._client.get_jwk_set().keys
        except (jwt.PyJWTError, OSError, ValueError) as error:
            log.warning("identity_provider_unavailable", cause=type(error).__name__)
            self._tried_at = time.monotonic()
            return
        # A symmetric key in a public document would let anyone sign.
        self._keys = [key for key in keys if key.key_type != "oct" and key.public_key_use in ("sig", None)]
        self._fetched_at = self._tried_at = time.monotonic()
