"""The connection to Redis, or to an in-process substitute if none is configured."""

import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from chatsvc import metrics
from chatsvc.domain.errors import SetupError
from chatsvc.domain.text import without_secrets
from chatsvc.logs import log
from chatsvc.settings import Settings

T = TypeVar("T")

TIMEOUT_SECONDS = 0.5
SKIP_SECONDS = 3
CONNECTIONS = 50


def session_key(session_id: str, name: str) -> str:
    """The name of one of a session's keys. The braces are a hash tag, which keeps them on one Cluster node."""
    return f"chatsvc:{{{session_id}}}:{name}"


class RedisClient:
    """Runs Redis commands. A failure is logged and reads as a miss, and Redis is then skipped for a few seconds."""

    def __init__(self, settings: Settings) -> None:
        self._url = settings.redis_url.get_secret_value() if settings.redis_url else None
        self._cluster = settings.redis_cluster
        self._client: Any = None
        self._skip_until = 0.0
        self.address = "in process"
        if self._url:
            try:
                redis.connection.parse_url(self._url)  # type: ignore[no-untyped-call]
            except ValueError:
                raise SetupError("redis_url is not a URL such as redis://host:6379/0.") from None
            parts = urlsplit(self._url)
            if (
                "@" in parts.path + parts.fragment + parts.query.partition("=")[0]
                and "@" not in parts.netloc
                and parts.netloc
            ):
                raise SetupError(
                    "redis_url is not a valid URL. Encode any / ? or # in its password as %2F, %3F or %23."
                )
            self.address = without_secrets(self._url)

    def call(self, command: Callable[[Any], T]) -> T | None:
        """Call `command` with the redis-py client and return its result, or None if Redis is down."""
        if time.monotonic() < self._skip_until:
            return None
        try:
            self._client = self._client or self._connect()
            return command(self._client)
        except (redis.RedisError, redis.exceptions.RedisClusterException, OSError) as error:
            self._skip_until = time.monotonic() + SKIP_SECONDS
            if isinstance(error, redis.ReadOnlyError):  # after a failover, its connections are to the old primary
                self._client = None
            metrics.redis_failures.inc()
            log.warning("redis_unavailable", cause=type(error).__name__)
            return None

    def pipeline(self, *commands: tuple[Any, ...]) -> list[Any] | None:
        """Send commands in one round trip, and return their answers, or None if Redis is down."""

        def send(client: Any) -> list[Any]:
            pipeline = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            answers: list[Any] = pipeline.execute()
            return answers

        return self.call(send)

    def ping(self) -> bool:
        """Whether Redis answers."""
        return bool(self.call(lambda client: client.ping()))

    def expire_keys(self) -> None:
        """Free the expired keys of the in-process store, which drops them only when it is asked for its size."""
        if not self._url:
            self.call(lambda client: client.dbsize())

    def close(self) -> None:
        """Close the connections."""
        if self._client:
            self._client.close()

    def _connect(self) -> Any:
        if not self._url:
            import fakeredis  # imported late, since only a single worker without Redis needs it

            return fakeredis.FakeRedis(server=fakeredis.FakeServer(), max_connections=2**16)
        # Version 2 of the protocol is the one that every Redis speaks.
        options: dict[str, Any] = {
            "protocol": 2,
            "socket_timeout": TIMEOUT_SECONDS,
            "socket_connect_timeout": TIMEOUT_SECONDS,
        }
        if self._cluster:
            return redis.RedisCluster.from_url(self._url, retry=Retry(NoBackoff(), 1), max_connections=2**16, **options)
        # Retry once on a stale connection, but not after a timeout, which would double the wait.
        retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
        return redis.Redis.from_pool(
            redis.BlockingConnectionPool.from_url(
                self._url, max_connections=CONNECTIONS, timeout=TIMEOUT_SECONDS, retry=retry, **options
            )
        )
