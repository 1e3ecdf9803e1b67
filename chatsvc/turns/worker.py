"""The turns that this process is running: their state in memory, their leases, and their relay to other workers."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

from chatsvc.concurrency import PeriodicTask
from chatsvc.domain.errors import ChatError, Interrupted, Overloaded
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.logs import log
from chatsvc.prompts.assembly import Prompt
from chatsvc.storage.leases import TurnProgress
from chatsvc.storage.redis.relay import RelayedReply, WorkerRequests
from chatsvc.storage.stores import Stores
from chatsvc.turns.generation import ReplyGenerator

RENEWALS_PER_LEASE = 5
RELAY_SECONDS = 0.05


class LiveTurn:
    """A turn whose reply this process is generating. One thread appends to it, and any number may read it."""

    def __init__(self, session: Session, turn: Turn, generator: ReplyGenerator) -> None:
        self.session = session
        self.turn = turn
        self.generator = generator
        self.text = ""
        self.first_token_ms: int | None = None
        self.stop_cause: ChatError | None = None
        self.final: Turn | None = None
        self._has_output = False
        self._began = time.monotonic()
        self._ended = threading.Event()
        self._reader_signals: list[threading.Lock] = []

    def append(self, text: str) -> None:
        """Add to the reply. Empty text records that the model has started, as when it is reasoning."""
        self._has_output = True
        if text:
            if not self.text:
                self.first_token_ms = round(1000 * (time.monotonic() - self._began))
            self.text += text
            if self._reader_signals:
                self._wake_readers()

    def is_waiting(self) -> bool:
        """Whether the model has produced nothing for this turn yet."""
        return not (self._has_output or self.final)

    def stop(self, cause: ChatError | None = None) -> None:
        """Cancel the turn, or with a cause, make it fail."""
        self.stop_cause = self.stop_cause or cause
        self.generator.cancellation.cancel()

    def end(self, final: Turn) -> None:
        """Tell everyone who is waiting how the turn ended."""
        self.final = final
        self._ended.set()
        self._wake_readers()

    def wait(self, seconds: float | None = None) -> Turn | None:
        """The turn as it ended, or None if it is still running after `seconds`."""
        self._ended.wait(seconds)
        return self.final

    def watch(self, seconds: float) -> Iterator[tuple[str, Turn | None]]:
        """Yield the text so far and the final turn, whenever either changes and at least every `seconds`."""
        # A plain lock is the cheapest way to wake a thread, and this happens for every chunk of every stream.
        self._reader_signals.append(signal := threading.Lock())
        try:
            while True:
                signal.acquire(timeout=seconds)
                final = self.final  # read first, so that the text that goes with a final turn is complete
                yield self.text, final
        finally:
            self._reader_signals.remove(signal)

    def _wake_readers(self) -> None:
        for signal in tuple(self._reader_signals):
            if signal.locked():
                with suppress(RuntimeError):
                    signal.release()


class TurnWorker:
    """Limits how many turns this process runs, renews their leases, and relays their text when asked to."""

    def __init__(self, stores: Stores, max_turns: int) -> None:
        self._stores = stores
        self._max_turns = max_turns
        self._lock = threading.Lock()
        self._reserved = 0
        self._draining = False
        self._live: dict[tuple[str, int], LiveTurn] = {}
        self._saved: WeakKeyDictionary[LiveTurn, tuple[str, tuple[Prompt, ...]]] = WeakKeyDictionary()
        self._renewing = threading.Lock()
        self._relayed: dict[LiveTurn, str | None] = {}  # the text that was last published for each
        # These are separate tasks, so that a frozen Redis cannot delay the renewal of a lease.
        self._tasks = [
            PeriodicTask(stores.leases.lease_seconds / RENEWALS_PER_LEASE, self._renew_leases),
            PeriodicTask(RELAY_SECONDS, self._relay),
        ]

    @contextmanager
    def reserve_slot(self) -> Iterator[None]:
        """Hold a place for a turn while its message is being stored. Raises Overloaded if there is none."""
        with self._lock:
            if self._draining:
                raise Overloaded("This worker is shutting down.")
            if len(self._live) + self._reserved >= self._max_turns:
                raise Overloaded(f"This worker is running its limit of {self._max_turns} turns.")
            self._reserved += 1
        try:
            yield
        finally:
            with self._lock:
                self._reserved -= 1

    def add(self, live: LiveTurn) -> None:
        """Start renewing a turn's lease."""
        self._live[live.turn.session_id, live.turn.number] = live

    def remove(self, live: LiveTurn) -> None:
        """Forget a turn that has ended."""
        del self._live[live.turn.session_id, live.turn.number]

    def find(self, turn: Turn) -> LiveTurn | None:
        """The live state of `turn`, if this process is running it."""
        return self._live.get((turn.session_id, turn.number))

    def stop(self, turn: Turn) -> None:
        """Stop a turn that has been flagged as cancelled in SQL, wherever it runs.

        Another worker is asked to look at the flag now. Without Redis, it sees the flag when it renews the lease.
        """
        if live := self.find(turn):
            live.stop()
        else:
            self._stores.relay.request_renewal(turn)

    def drain(self, seconds: float) -> None:
        """Take no more turns, and give the running ones `seconds` to finish before interrupting them."""
        if self._live and not self._draining:
            log.info("worker_draining", running_turns=len(self._live), grace_seconds=seconds)
        self._draining = True
        deadline = time.monotonic() + seconds
        while (self._live or self._reserved) and time.monotonic() < deadline:
            time.sleep(0.02)
        remaining = list(self._live.values())
        for live in remaining:
            live.stop(Interrupted("The service shut down before the reply was finished."))
        for live in remaining:
            live.wait(self._stores.leases.lease_seconds)

    def close(self) -> None:
        """Stop renewing and relaying."""
        for task in self._tasks:
            task.close()

    def _renew_leases(self) -> None:
        with self._renewing:
            # A turn that is stuck well past its deadline is not renewed, so that its session cannot stay busy.
            overdue = -self._stores.leases.lease_seconds / 2
            running = {
                live: (live.text, live.generator.prompts)
                for live in list(self._live.values())
                if live.generator.cancellation.remaining_seconds > overdue
            }
            if not running:
                return
            changed = [self._progress(it, *state) for it, state in running.items() if state != self._saved.get(it)]
            may_go_on = self._stores.leases.renew([live.session for live in running], changed)
            self._saved.update(running)
        for live in running:
            if (live.session.key, live.turn.number) not in may_go_on:
                live.stop()

    def _progress(self, live: LiveTurn, text: str, prompts: tuple[Prompt, ...]) -> TurnProgress:
        _, saved_prompts = self._saved.get(live, ("", ()))
        return TurnProgress(live.session, live.turn.number, text, () if prompts is saved_prompts else prompts)

    def _relay(self) -> None:
        worker_id = self._stores.leases.worker_id
        requests = self._stores.relay.take_requests(worker_id) if self._live else WorkerRequests([], renew_now=False)
        self._relayed.update((live, None) for it in requests.turns_to_relay if (live := self._live.get(it)))
        updates = []
        for live, published in list(self._relayed.items()):
            if live.final:
                del self._relayed[live]
                updates.append(RelayedReply(live.session.id, live.turn.number, "", ended=True))
            elif live.text != published:
                self._relayed[live] = text = live.text
                updates.append(RelayedReply(live.session.id, live.turn.number, text, ended=False))
        if updates:
            self._stores.relay.publish(worker_id, updates)
        if requests.renew_now:
            self._renew_leases()
