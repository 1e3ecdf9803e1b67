"""The hot copy of each active session: its window and summary as one Redis value, under a TTL that use extends."""

from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from chatsvc.prompts.inputs import History
from chatsvc.storage.redis.client import RedisClient, session_key


@dataclass(frozen=True)
class _HotCopy:
    stamp: str
    history: History


_HOT_COPY = TypeAdapter(_HotCopy)


class HotCopyStore:
    """Reads and writes hot copies. Each carries a stamp, and one with an unexpected stamp is stale."""

    def __init__(self, redis: RedisClient, ttl_seconds: int) -> None:
        self._redis = redis
        self._ttl_seconds = ttl_seconds

    def get(self, session_id: str, stamp: str) -> History | None:
        """The session's history, or None if the copy is missing, damaged or stale."""
        key = session_key(session_id, "history")
        # GETEX would do both, but needs Redis 6.2.
        value = self._redis.call(
            lambda redis: redis.pipeline(transaction=False).get(key).expire(key, self._ttl_seconds).execute()[0]
        )
        try:
            copy = _HOT_COPY.validate_json(value) if value else None
        except ValidationError:
            return None
        return copy.history if copy and copy.stamp == stamp else None

    def put(self, session_id: str, stamp: str, history: History) -> None:
        """Replace the session's hot copy."""
        value = _HOT_COPY.dump_json(_HotCopy(stamp, history))
        self._redis.call(lambda redis: redis.set(session_key(session_id, "history"), value, ex=self._ttl_seconds))

    def delete(self, session_id: str) -> int:
        """Delete all of a session's keys, and return how many there were."""
        keys = [session_key(session_id, name) for name in ("history", "parts")]
        return self._redis.call(lambda redis: redis.delete(*keys)) or 0
