"""The turns that this process is running: their leases, and their relay to other workers."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakKeyDictionary

from chatsvc.concurrency import PeriodicTask
from chatsvc.domain.errors import Interrupted, Overloaded
from chatsvc.domain.turns import Turn
from chatsvc.logs import log
from chatsvc.pacing import SAMPLE_SECONDS, pace
from chatsvc.storage.redis.relay import RelayedTurn, WorkerRequests
from chatsvc.storage.stores import Stores
from chatsvc.storage.turns.leases import TurnProgress
from chatsvc.turns.run import TurnRun

RENEWALS_PER_LEASE = 5
RELAY_SECONDS = 0.05


class TurnWorker:
    """Limits how many turns this process runs, renews their leases, and relays their parts when asked to."""

    def __init__(self, stores: Stores, max_turns: int) -> None:
        self._stores = stores
        self._max_turns = max_turns
        self._lock = threading.Lock()
        self._reserved = 0
        self.is_draining = self._refuses_turns = False
        self._runs: dict[tuple[str, int], TurnRun] = {}
        self._advancing: set[threading.Thread] = set()  # those whose run has ended, and that now look at its queue
        self._saved: WeakKeyDictionary[TurnRun, TurnProgress] = WeakKeyDictionary()
        self._renewing = threading.Lock()
        self._relayed: dict[TurnRun, RelayedTurn | None] = {}  # the state that was last published for each
        # These are separate tasks, so that a frozen Redis cannot delay the renewal of a lease.
        self._tasks = [
            PeriodicTask(stores.leases.lease_seconds / RENEWALS_PER_LEASE, self._renew_leases),
            PeriodicTask(RELAY_SECONDS, self._relay),
            PeriodicTask(SAMPLE_SECONDS, lambda: pace.adjust(len(self._runs))),
        ]

    @contextmanager
    def reserve_slot(self) -> Iterator[None]:
        """Hold a place for a turn while its message is being stored. Raises Overloaded if there is none."""
        with self._lock:
            if self._refuses_turns:
                raise Overloaded("This worker is shutting down.")
            if len(self._runs) + self._reserved >= self._max_turns:
                raise Overloaded(f"This worker is running its limit of {self._max_turns} turns.")
            self._reserved += 1
        try:
            yield
        finally:
            with self._lock:
                self._reserved -= 1

    def add(self, run: TurnRun) -> None:
        """Start renewing a turn's lease. An earlier run of the same turn, which has lost its lease, is stopped."""
        if earlier := self._runs.get((run.turn.session_id, run.turn.number)):
            earlier.stop()
        self._runs[run.turn.session_id, run.turn.number] = run

    def execute(self, run: TurnRun, advance_queue: Callable[[], None] = lambda: None) -> None:
        """Execute a run that has been added, and forget it. Then advance the queue, if turns may be waiting in it."""
        final, has_queue = None, False
        try:
            final, has_queue = run.execute()
        finally:
            if has_queue:
                self._advancing.add(threading.current_thread())
            if self._runs.get(key := (run.turn.session_id, run.turn.number)) is run:
                del self._runs[key]
            run.end(final)
        if has_queue:
            try:
                advance_queue()
            finally:
                self._advancing.remove(threading.current_thread())

    def find(self, turn: Turn) -> TurnRun | None:
        """The run of `turn`, if it is in this process."""
        run = self._runs.get((turn.session_id, turn.number)) if turn.is_under_way else None
        # SQL is one revision ahead while a checkpoint is being committed. Any further, and the turn was taken from us.
        return run if run and run.turn.attempt == turn.attempt and turn.revision <= run.turn.revision + 1 else None

    def stop(self, turn: Turn) -> None:
        """Stop a turn that has been flagged as cancelled in SQL, wherever it runs.

        Another worker is asked to look at the flag now. Without Redis, it sees the flag when it renews the lease.
        """
        if run := self.find(turn):
            run.stop()
        else:
            self._stores.relay.request_renewal(turn)

    def drain(self, seconds: float, *, refuses_turns: bool = True) -> None:
        """Look for no more work, and give the running turns `seconds` to finish before interrupting them."""
        if self._runs and not self.is_draining:
            log.info("worker_draining", running_turns=len(self._runs), grace_seconds=seconds)
        self.is_draining, self._refuses_turns = True, refuses_turns
        deadline = time.monotonic() + seconds
        while (self._runs or self._reserved) and time.monotonic() < deadline:
            time.sleep(0.02)
        deadline = time.monotonic() + self._stores.leases.lease_seconds
        # A turn whose message is just being stored joins the running ones meanwhile.
        while (self._reserved or self._runs) and time.monotonic() < deadline:
            for run in list(self._runs.values()):
                run.stop(Interrupted("The service shut down before the reply was finished."))
            time.sleep(0.02)

    def close(self) -> None:
        """Wait for the ended turns' last use of the stores, and stop renewing and relaying."""
        for thread in tuple(self._advancing):
            thread.join(self._stores.leases.lease_seconds)
        for task in self._tasks:
            task.close()

    def _renew_leases(self) -> None:
        with self._renewing:
            # A turn that is stuck well past its deadline is not renewed, so that its session cannot stay busy.
            overdue = -self._stores.leases.lease_seconds / 2
            running = {
                run: TurnProgress(run.session, run.turn.number, run.turn.revision, run.content, run.prompts)
                for run in list(self._runs.values())
                if run.recorder.is_leased and run.cancellation.remaining_seconds > overdue
            }
            if not running:
                return
            changed = [change for run, state in running.items() if (change := _change(self._saved.get(run), state))]
            still_ours = self._stores.leases.renew([run.session for run in running], changed)
            self._saved.update(running)
        for run in running:
            if (run.session.key, run.turn.number) not in still_ours:
                run.stop()

    def _relay(self) -> None:
        worker_id = self._stores.leases.worker_id
        requests = self._stores.relay.take_requests(worker_id) if self._runs else WorkerRequests([], renew_now=False)
        self._relayed.update((run, None) for it in requests.turns_to_relay if (run := self._runs.get(it)))
        updates = []
        for run, published in list(self._relayed.items()):
            turn = run.turn
            state = RelayedTurn(turn.session_id, turn.number, turn.attempt, turn.revision, run.content)
            if run.final:
                del self._relayed[run]
                updates.append(replace(state, revision=turn.revision + 1, content=(), ended=True))
            elif state != published:
                self._relayed[run] = state
                updates.append(state)
        if updates:
            self._stores.relay.publish(worker_id, updates)
        if requests.renew_now:
            self._renew_leases()


def _change(saved: TurnProgress | None, now: TurnProgress) -> TurnProgress | None:
    """What there is to save of a turn, if anything."""
    if saved and (saved.revision, saved.prompts) == (now.revision, now.prompts):
        return None if saved.content == now.content else replace(now, prompts=None)
    return now
