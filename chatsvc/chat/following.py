"""Follows a turn to its end, whichever worker runs it."""

import time
from collections.abc import Iterator
from dataclasses import replace

from chatsvc.chat.events import Delta, Done, Event, Heartbeat, Start
from chatsvc.chat.live import LiveTurn
from chatsvc.chat.worker import RELAY_SECONDS, Worker
from chatsvc.domain import Failure, Session, Turn
from chatsvc.errors import NotFound, StorageUnavailable
from chatsvc.storage.stores import Stores

HEARTBEAT_SECONDS = 10
SQL_POLL_SECONDS = 0.5


class Following:
    """A handle on one turn. Dropping it, or leaving its events unread, does nothing to the turn."""

    def __init__(
        self, stores: Stores, worker: Worker, session: Session, turn: Turn, live: LiveTurn | None = None
    ) -> None:
        self._stores = stores
        self._worker = worker
        self._live = live or worker.find(turn)
        self.started_here = live is not None
        self.session = session
        self.turn = turn

    def wait(self) -> Turn:
        """The turn as it ends, whatever its status."""
        if self._live and (final := self._live.wait()):
            return final
        return next(final for _, final in self._polled() if final)

    def events(self, after: int | None = None) -> Iterator[Event]:
        """One Start, deltas, one Done. With `after`, only what follows that offset in the reply."""
        if after is None:
            yield Start(
                replace(self.turn, reply="", status="running", finish_reason=None, error=None, finished_at=None)
            )
        sent, last_sent_at = after or 0, time.monotonic()
        for text, final in self._live.states(HEARTBEAT_SECONDS) if self._live else self._polled():
            if len(text) > sent:
                yield Delta(text[sent:], len(text))
                sent, last_sent_at = len(text), time.monotonic()
            elif not final and time.monotonic() - last_sent_at > HEARTBEAT_SECONDS / 2:
                yield Heartbeat()
                last_sent_at = time.monotonic()
            if final:
                yield Done(final)
                return

    def _polled(self) -> Iterator[tuple[str, Turn | None]]:
        """Redis brings text quickly. SQL brings it slowly if Redis is down, and alone says how the turn ended."""
        turn, next_read, last_read = self.turn, 0.0, time.monotonic()
        while turn.status == "running":
            text, ended = self._stores.relay.read(turn.worker or "", turn.session_id, turn.number)
            if ended or time.monotonic() >= next_read:
                self._worker.ask_for_relay(turn)
                try:
                    turn, last_read = self._stores.turns.get(self.session, turn.number), time.monotonic()
                except NotFound:
                    turn = replace(turn, status="cancelled")
                except StorageUnavailable as error:
                    if time.monotonic() - last_read > self._stores.leases.lease_seconds:
                        turn = turn.failed_by(Failure.of(error))
                next_read = time.monotonic() + SQL_POLL_SECONDS
            if turn.status == "running":
                yield max(text, turn.reply, key=len), None
                time.sleep(RELAY_SECONDS)
        yield turn.reply, turn
