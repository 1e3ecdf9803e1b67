"""The store for API keys. It holds a digest of each, from which the key cannot be recovered."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from chatsvc.domain.callers import ApiKey
from chatsvc.domain.clock import Clock
from chatsvc.storage.sql.database import Conflict, Database
from chatsvc.storage.sql.schema import api_keys

_BY_DIGEST = sa.select(api_keys).where(api_keys.c.digest == sa.bindparam("digest"))
_is_revoked = api_keys.c.revoked_at.is_not(None)


class ApiKeyStore:
    """Adds, finds and revokes keys."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock

    def add(self, name: str, digest: str, scopes: Collection[str], user_header: str | None) -> None:
        """Store a key, in place of any revoked one with its name. Raises Conflict if the name is in use."""
        values = {"name": name, "digest": digest, "scopes": " ".join(scopes), "user_header": user_header}
        try:
            with self._database.write() as connection:
                connection.execute(sa.delete(api_keys).filter_by(name=name).where(_is_revoked))
                connection.execute(sa.insert(api_keys).values(**values, created_at=self._clock()))
        except sa.exc.IntegrityError:
            raise Conflict from None

    def find(self, digest: str) -> ApiKey | None:
        """The key with this digest, even if it is revoked."""
        with self._database.read() as connection:
            row = connection.execute(_BY_DIGEST, {"digest": digest}).first()
        return _api_key(row) if row else None

    def all(self) -> list[ApiKey]:
        """Every key, by name."""
        with self._database.read() as connection:
            return list(map(_api_key, connection.execute(sa.select(api_keys).order_by(api_keys.c.name))))

    def revoke(self, name: str) -> bool:
        """Revoke a key, unless it is revoked already. Returns False if there is none with this name."""
        when = sa.case(
            (_is_revoked, api_keys.c.revoked_at), else_=sa.literal(self._clock(), api_keys.c.revoked_at.type)
        )
        with self._database.write() as connection:
            return bool(connection.execute(sa.update(api_keys).filter_by(name=name).values(revoked_at=when)).rowcount)


def _api_key(row: Any) -> ApiKey:
    return ApiKey(row.name, tuple(row.scopes.split()), row.user_header, row.created_at, row.revoked_at)
