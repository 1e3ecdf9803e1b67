"""Carries running turns and requests between workers. A turn is relayed only if another worker asks for it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import TypeAdapter

from chatsvc.domain.parts import Content
from chatsvc.domain.turns import Turn
from chatsvc.storage.redis.client import RedisClient, session_key

TTL_SECONDS = 30
_RENEW_NOW = "renew"


@dataclass(frozen=True)
class RelayedTurn:
    """The state of a running turn. Once it has ended, its parts are read from SQL and not from here."""

    session_id: str
    number: int
    attempt: int
    revision: int
    content: Content = ()
    ended: bool = False


_RELAYED = TypeAdapter(RelayedTurn)


class WorkerRequests(NamedTuple):
    """What other workers have asked a worker to do."""

    turns_to_relay: list[tuple[str, int]]  # session IDs and turn numbers
    renew_now: bool


class Relay:
    """Each worker has an inbox, which it polls while it has running turns."""

    def __init__(self, redis: RedisClient) -> None:
        self._redis = redis

    def request_reply(self, turn: Turn) -> None:
        """Ask the worker that runs `turn` to publish its reply as it grows."""
        self._send(turn, f"{turn.session_id}/{turn.number}")

    def request_renewal(self, turn: Turn) -> None:
        """Ask the worker that runs `turn` to renew its leases now, so that it notices a cancellation or an erasure."""
        self._send(turn, _RENEW_NOW)

    def take_requests(self, worker_id: str) -> WorkerRequests:
        """Empty a worker's inbox."""
        requests = [it.decode() for it in self._redis.call(lambda redis: redis.spop(_inbox(worker_id), 10_000)) or ()]
        named = (request.partition("/") for request in requests if request != _RENEW_NOW)
        return WorkerRequests([(session_id, int(number)) for session_id, _, number in named], _RENEW_NOW in requests)

    def publish(self, worker_id: str, states: Iterable[RelayedTurn]) -> None:
        """Make the current state of these turns available to other workers."""

        values = ((it.session_id, f"{worker_id} {it.number} ".encode() + _RELAYED.dump_json(it)) for it in states)
        self._redis.pipeline(*(("SET", session_key(key, "parts"), value, "EX", TTL_SECONDS) for key, value in values))

    def read(self, turn: Turn) -> RelayedTurn | None:
        """The last state that was published for this attempt at `turn`, unless it is of an earlier revision."""
        value: bytes = self._redis.call(lambda redis: redis.get(session_key(turn.session_id, "parts"))) or b""
        label = f"{turn.worker_id} {turn.number} ".encode()
        state = _RELAYED.validate_json(value[len(label) :]) if value.startswith(label) else None
        return state if state and state.attempt == turn.attempt and state.revision >= turn.revision else None

    def _send(self, turn: Turn, request: str) -> None:
        if turn.worker_id:
            inbox = _inbox(turn.worker_id)
            # One transaction, or a crash in between would leave a key without a TTL.
            self._redis.call(lambda redis: redis.pipeline().sadd(inbox, request).expire(inbox, TTL_SECONDS).execute())


def _inbox(worker_id: str) -> str:
    return f"chatsvc:worker:{worker_id}"
