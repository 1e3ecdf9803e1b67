"""The way to Redis. A failure is never an error here: it reads as a miss, and Redis is then left alone for a while."""

import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from chatsvc import metrics
from chatsvc.errors import SetupError
from chatsvc.logs import log
from chatsvc.settings import Settings

T = TypeVar("T")

TIMEOUT_SECONDS = 0.5
REST_SECONDS = 3
CONNECTIONS = 50


class RedisLink:
    def __init__(self, settings: Settings) -> None:
        self._url = settings.redis_url.get_secret_value() if settings.redis_url else None
        self._cluster = settings.redis_cluster
        self._client: Any = None
        self._resting_until = 0.0
        self.address = "in process"
        if self._url:
            try:
                redis.connection.parse_url(self._url)  # type: ignore[no-untyped-call]
            except ValueError:
                raise SetupError("redis_url is not a URL such as redis://host:6379/0.") from None
            parts = urlsplit(self._url)
            self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def call(self, command: Callable[[Any], T]) -> T | None:
        """What `command` returns for the client, or None if Redis is down."""
        if time.monotonic() < self._resting_until:
            return None
        try:
            self._client = self._client or self._connect()
            return command(self._client)
        except (redis.RedisError, redis.exceptions.RedisClusterException, OSError) as error:
            self._resting_until = time.monotonic() + REST_SECONDS
            metrics.redis_failures.inc()
            log.warning("redis_unavailable", cause=type(error).__name__)
            return None

    def ping(self) -> bool:
        return bool(self.call(lambda client: client.ping()))

    def expire_keys(self) -> None:
        """The in-process store drops expired keys only when it is made to count them."""
        if not self._url:
            self.call(lambda client: client.dbsize())

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _connect(self) -> Any:
        if not self._url:
            import fakeredis  # only the smallest set-up needs it

            return fakeredis.FakeRedis(server=fakeredis.FakeServer(), max_connections=2**16)
        options: dict[str, Any] = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
        if self._cluster:
            return redis.RedisCluster.from_url(self._url, retry=Retry(NoBackoff(), 1), max_connections=2**16, **options)
        # One more try covers a connection that went stale, but a timeout is paid only once.
        retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
        return redis.Redis.from_pool(
            redis.BlockingConnectionPool.from_url(
                self._url, max_connections=CONNECTIONS, timeout=TIMEOUT_SECONDS, retry=retry, **options
            )
        )
