"""What Redis holds. Every key has a TTL, and a session's keys share one Cluster hash tag."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from chatsvc.prompts.assembly import History
from chatsvc.storage.redis_link import RedisLink

RELAY_SECONDS = 30
RENEW_NOW = "renew"


@dataclass(frozen=True)
class _Copy:
    stamp: str
    history: History


_COPY = TypeAdapter(_Copy)


def _key(session_id: str, name: str) -> str:
    return f"chatsvc:{{{session_id}}}:{name}"


class HotTier:
    """Each active session's history, as one value under a sliding TTL."""

    def __init__(self, link: RedisLink, ttl_seconds: int) -> None:
        self._link = link
        self._ttl_seconds = ttl_seconds

    def get(self, session_id: str, stamp: str) -> History | None:
        """A copy with any other stamp is stale, and counts as none."""
        value = self._link.call(lambda redis: redis.getex(_key(session_id, "history"), ex=self._ttl_seconds))
        try:
            copy = _COPY.validate_json(value) if value else None
        except ValidationError:
            return None
        return copy.history if copy and copy.stamp == stamp else None

    def put(self, session_id: str, stamp: str, history: History) -> None:
        value = _COPY.dump_json(_Copy(stamp, history))
        self._link.call(lambda redis: redis.set(_key(session_id, "history"), value, ex=self._ttl_seconds))

    def drop(self, session_id: str) -> int:
        """Returns how many keys went."""
        keys = [_key(session_id, name) for name in ("history", "reply", "summariser")]
        return self._link.call(lambda redis: redis.delete(*keys)) or 0

    def hold_summary(self, session_id: str, worker: str, seconds: int) -> bool:
        """Takes or extends the right to summarise a session. It only spares work, so without Redis it is granted."""
        key = _key(session_id, "summariser")
        self._link.call(lambda redis: redis.set(key, worker, nx=True, ex=seconds))
        if self._link.call(lambda redis: redis.get(key)) not in (None, worker.encode()):
            return False
        self._link.call(lambda redis: redis.expire(key, seconds))
        return True

    def release_summary(self, session_id: str) -> None:
        self._link.call(lambda redis: redis.delete(_key(session_id, "summariser")))


class Relay:
    """Carries live replies between workers, and only those that someone on another worker is waiting for."""

    def __init__(self, link: RedisLink) -> None:
        self._link = link

    def signal(self, worker: str, note: str) -> None:
        inbox = f"chatsvc:worker:{worker}"
        # One transaction, or a crash in between would leave a key without a TTL.
        self._link.call(lambda redis: redis.pipeline(True).sadd(inbox, note).expire(inbox, RELAY_SECONDS).execute())

    def nudge(self, worker: str) -> None:
        """Has a worker renew its leases now, and so learn of a turn that was cancelled or erased."""
        self.signal(worker, RENEW_NOW)

    def signals(self, worker: str) -> list[str]:
        return [note.decode() for note in self._link.call(lambda r: r.spop(f"chatsvc:worker:{worker}", 10_000)) or ()]

    def publish(self, worker: str, replies: Iterable[tuple[str, int, str, bool]]) -> None:
        """Each reply is a session ID, a turn number, the text so far, and whether the turn has ended."""

        def send(redis: Any) -> None:
            batch = redis.pipeline(False)
            for session_id, number, text, ended in replies:
                batch.set(_key(session_id, "reply"), f"{worker} {number} {ended:d}{text}", ex=RELAY_SECONDS)
            batch.execute()

        self._link.call(send)

    def read(self, worker: str, session_id: str, number: int) -> tuple[str, bool]:
        """The text so far, and whether the turn has ended. Nothing is known where the text is empty."""
        value: bytes = self._link.call(lambda redis: redis.get(_key(session_id, "reply"))) or b""
        label = f"{worker} {number} ".encode()
        if not value.startswith(label):
            return "", False
        return value[len(label) + 1 :].decode(), value[len(label) :].startswith(b"1")
