"""Streams, waits for or cancels a turn, whichever worker is running it."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from chatsvc.domain.errors import NotFound, StorageUnavailable
from chatsvc.domain.events import Done, Event, Heartbeat, Position, Start
from chatsvc.domain.parts import Content, files_of
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.storage.redis.relay import RelayedTurn
from chatsvc.storage.stores import Stores
from chatsvc.storage.turn_rows import WORKER_LOST
from chatsvc.turns.live import LiveTurn
from chatsvc.turns.streaming import PartEvents, ReplyEvents, end_of
from chatsvc.turns.worker import RELAY_SECONDS, TurnWorker

T = TypeVar("T")
HEARTBEAT_SECONDS = 10
SQL_POLL_SECONDS = 0.5


class TurnHandle:
    """A reference to one turn. Dropping it, or leaving its events unread, has no effect on the turn."""

    def __init__(
        self,
        stores: Stores,
        worker: TurnWorker,
        session: Session,
        turn: Turn,
        *,
        is_repeat: bool = False,
        live: LiveTurn | None = None,
    ) -> None:
        self._stores = stores
        self._worker = worker
        self._live = live or worker.find(turn)
        self.session = session
        self.turn = turn  # as it was when the handle was made
        self.is_repeat = is_repeat  # an earlier attempt at the same request started the turn

    def wait(self) -> Turn:
        """Wait until the turn has ended or is waiting for the client, and return it, whatever its status."""
        if self._live and (final := self._live.wait()):
            return final
        return next(final for _, final in self._poll() if final)

    def cancel(self) -> Turn:
        """Stop the turn, and return it once it has ended. One that has ended stays as it is, for good."""
        stores, turn = self._stores, self.turn
        while turn.is_under_way or turn.status == "waiting" or turn.can_carry_on:
            if turn.status in ("queued", "waiting"):
                stores.pending.cancel(self.session, turn)
            else:
                stores.turns.request_cancel(self.session, turn.number)
            if turn.status == "running":
                self._worker.stop(turn)
                turn = TurnHandle(stores, self._worker, self.session, turn).wait()
            else:
                turn = stores.turns.get(self.session, turn.number)
        return turn

    def events(self, after: int | None = None) -> Iterator[Event]:
        """Yield one Start, the reply's deltas, and one Done. With `after`, only what follows that offset in it."""
        after = self._if_still_valid(after)
        return self._events(ReplyEvents(after or 0), from_start=after is None)

    def part_events(self, after: Position | None = None, *, with_reasoning: bool) -> Iterator[Event]:
        """Like `events`, but with every part in place of the reply alone."""
        after = self._if_still_valid(after)
        return self._events(PartEvents(self.turn, after, with_reasoning=with_reasoning), from_start=after is None)

    def _if_still_valid(self, after: T | None) -> T | None:
        """Carrying on drops text that a client may have. So such a turn's events always begin again with Start."""
        return None if self.turn.attempt else after

    def _events(self, changes: ReplyEvents | PartEvents, *, from_start: bool) -> Iterator[Event]:
        if from_start:
            yield Start(_at_start(self.turn))
        last_sent_at = time.monotonic()
        for content, final in self._live.watch(HEARTBEAT_SECONDS) if self._live else self._poll():
            for event in changes.since_last(content):
                yield event
                last_sent_at = time.monotonic()
            if final:
                yield Done(final)
                return
            if time.monotonic() - last_sent_at > HEARTBEAT_SECONDS / 2:
                yield Heartbeat()
                last_sent_at = time.monotonic()

    def _poll(self) -> Iterator[tuple[Content, Turn | None]]:
        """Watch a turn that is queued or on another worker, as `LiveTurn.watch` does here.

        Its parts come quickly through Redis, or slowly through SQL if Redis is down. Only SQL says how it ended.
        """
        turn, next_read, last_read, revision = self.turn, 0.0, time.monotonic(), 0
        while turn.is_under_way:
            if live := self._worker.find(turn):
                yield from live.watch(HEARTBEAT_SECONDS)
            relayed = self._stores.relay.read(turn) if turn.worker_id else None
            if (relayed and relayed.ended) or time.monotonic() >= next_read:
                self._stores.relay.request_reply(turn)
                try:
                    stored, last_read = self._stores.turns.get(self.session, turn.number), time.monotonic()
                    # It may have failed and been carried on since the last read. This stream is of the failed attempt.
                    turn = stored if stored.attempt == turn.attempt else turn.failed(WORKER_LOST)
                except NotFound:
                    turn = replace(turn, status="cancelled")
                except StorageUnavailable as error:
                    if time.monotonic() - last_read > self._stores.leases.lease_seconds:
                        turn = turn.failed(error)
                next_read = time.monotonic() + SQL_POLL_SECONDS
            if turn.is_under_way:
                newest = max(filter(None, [turn, None if relayed and relayed.ended else relayed]), key=_progress)
                # If Redis has just been lost, SQL may be behind what was sent, and a call's state must not go back.
                yield newest.content if newest.revision >= revision else (), None
                revision = max(revision, newest.revision)
                time.sleep(RELAY_SECONDS)
        yield turn.content, turn


def _progress(state: Turn | RelayedTurn) -> tuple[int, Position]:
    return state.revision, end_of(state.content)


def _at_start(turn: Turn) -> Turn:
    return replace(
        turn,
        content=tuple(files_of(turn.content)),
        reply="",
        steps=(),
        status="queued" if turn.status == "queued" else "running",
        finish_reason=None,
        error=None,
        finished_at=None,
    )
