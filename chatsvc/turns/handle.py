"""Streams, waits for or cancels a turn, whichever worker is running it."""

import time
from collections.abc import Iterator
from dataclasses import replace

from chatsvc.domain.errors import NotFound, StorageUnavailable
from chatsvc.domain.events import Delta, Done, Event, Heartbeat, Start
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.storage.stores import Stores
from chatsvc.turns.worker import RELAY_SECONDS, TurnWorker

HEARTBEAT_SECONDS = 10
SQL_POLL_SECONDS = 0.5


class TurnHandle:
    """A reference to one turn. Dropping it, or leaving its events unread, has no effect on the turn."""

    def __init__(
        self, stores: Stores, worker: TurnWorker, session: Session, turn: Turn, *, is_repeat: bool = False
    ) -> None:
        self._stores = stores
        self._worker = worker
        self._live = worker.find(turn)
        self.session = session
        self.turn = turn  # as it was when the handle was made
        self.is_repeat = is_repeat  # an earlier request with the same idempotency key started the turn

    def wait(self) -> Turn:
        """Wait until the turn has ended, and return it, whatever its status."""
        if self._live and (final := self._live.wait()):
            return final
        return next(final for _, final in self._poll() if final)

    def cancel(self) -> Turn:
        """Stop the turn, and return it once it has ended. One that has ended already stays as it is."""
        if self.turn.status == "running":
            self._stores.turns.request_cancel(self.session, self.turn.number)
            self._worker.stop(self.turn)
        return self.wait()

    def events(self, after: int | None = None) -> Iterator[Event]:
        """Yield one Start, the deltas, and one Done. With `after`, only what follows that offset in the reply."""
        if after is None:
            yield Start(
                replace(self.turn, reply="", status="running", finish_reason=None, error=None, finished_at=None)
            )
        sent, last_sent_at = after or 0, time.monotonic()
        for text, final in self._live.watch(HEARTBEAT_SECONDS) if self._live else self._poll():
            if len(text) > sent:
                yield Delta(text[sent:], len(text))
                sent, last_sent_at = len(text), time.monotonic()
            elif not final and time.monotonic() - last_sent_at > HEARTBEAT_SECONDS / 2:
                yield Heartbeat()
                last_sent_at = time.monotonic()
            if final:
                yield Done(final)
                return

    def _poll(self) -> Iterator[tuple[str, Turn | None]]:
        """Watch a turn on another worker, as `LiveTurn.watch` does here.

        The text comes quickly through Redis, or slowly through SQL if Redis is down. Only SQL says how the turn ended.
        """
        turn, next_read, last_read = self.turn, 0.0, time.monotonic()
        while turn.status == "running":
            relayed = self._stores.relay.read(turn)
            if relayed.ended or time.monotonic() >= next_read:
                self._stores.relay.request_reply(turn)
                try:
                    turn, last_read = self._stores.turns.get(self.session, turn.number), time.monotonic()
                except NotFound:
                    turn = replace(turn, status="cancelled")
                except StorageUnavailable as error:
                    if time.monotonic() - last_read > self._stores.leases.lease_seconds:
                        turn = turn.failed(error)
                next_read = time.monotonic() + SQL_POLL_SECONDS
            if turn.status == "running":
                yield max(relayed.text, turn.reply, key=len), None
                time.sleep(RELAY_SECONDS)
        yield turn.reply, turn
