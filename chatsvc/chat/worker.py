"""This worker's running turns: how many it takes, their leases, and their relay to other workers."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from chatsvc.chat.background import Repeating
from chatsvc.chat.live import LiveTurn
from chatsvc.domain import Turn
from chatsvc.errors import Interrupted, Overloaded
from chatsvc.logs import log
from chatsvc.prompts.assembly import Prompt
from chatsvc.storage.hot import RENEW_NOW
from chatsvc.storage.leases import Progress
from chatsvc.storage.stores import Stores

RENEWALS_PER_LEASE = 5
RELAY_SECONDS = 0.05


class Worker:
    def __init__(self, stores: Stores, most_turns: int) -> None:
        self._stores = stores
        self._most_turns = most_turns
        self._lock = threading.Lock()
        self._claiming = 0
        self._draining = False
        self._live: dict[str, LiveTurn] = {}
        self._saved: WeakKeyDictionary[LiveTurn, tuple[str, tuple[Prompt, ...]]] = WeakKeyDictionary()
        self._renewing = threading.Lock()
        self._watched: dict[LiveTurn, str | None] = {}
        # Two loops, so that a frozen Redis cannot cost a lease.
        self._loops = [
            Repeating(stores.leases.lease_seconds / RENEWALS_PER_LEASE, self._renew),
            Repeating(RELAY_SECONDS, self._relay),
        ]

    @contextmanager
    def vacancy(self) -> Iterator[None]:
        """Holds a place while a turn is claimed, or raises Overloaded."""
        with self._lock:
            if self._draining:
                raise Overloaded("This worker is shutting down.")
            if len(self._live) + self._claiming >= self._most_turns:
                raise Overloaded(f"This worker is running its limit of {self._most_turns} turns.")
            self._claiming += 1
        try:
            yield
        finally:
            with self._lock:
                self._claiming -= 1

    def add(self, live: LiveTurn) -> None:
        self._live[_name(live.turn)] = live

    def remove(self, live: LiveTurn) -> None:
        del self._live[_name(live.turn)]

    def find(self, turn: Turn) -> LiveTurn | None:
        return self._live.get(_name(turn))

    def ask_for_relay(self, turn: Turn) -> None:
        if turn.worker:
            self._stores.relay.signal(turn.worker, _name(turn))

    def nudge(self, turn: Turn) -> None:
        """Stops `turn` if it runs here. Another worker looks at SQL now, or without Redis, at its next renewal."""
        if live := self.find(turn):
            live.stop()
        elif turn.worker:
            self._stores.relay.nudge(turn.worker)

    def drain(self, seconds: float) -> None:
        """Takes no more turns, and gives the running ones `seconds` to finish before interrupting them."""
        if self._live and not self._draining:
            log.info("worker_draining", running_turns=len(self._live), grace_seconds=seconds)
        self._draining = True
        deadline = time.monotonic() + seconds
        while (self._live or self._claiming) and time.monotonic() < deadline:
            time.sleep(0.02)
        remaining = list(self._live.values())
        for live in remaining:
            live.stop(Interrupted("The service shut down before the reply was finished."))
        for live in remaining:
            live.wait(self._stores.leases.lease_seconds)

    def close(self) -> None:
        for loop in self._loops:
            loop.close()

    def _renew(self) -> None:
        with self._renewing:
            # A turn that is stuck past its deadline loses its lease, so that its session cannot stay busy.
            slack = -self._stores.leases.lease_seconds / 2
            running = {
                it: (it.text, it.writer.prompts) for it in list(self._live.values()) if it.control.remaining > slack
            }
            if not running:
                return
            changed = [self._progress(it, *state) for it, state in running.items() if state != self._saved.get(it)]
            held = self._stores.leases.renew([live.session for live in running], changed)
            self._saved.update(running)
        for live in running:
            if held.get((live.session.key, live.turn.number), True):
                live.stop()

    def _progress(self, live: LiveTurn, text: str, prompts: tuple[Prompt, ...]) -> Progress:
        _, saved_prompts = self._saved.get(live, ("", ()))
        return Progress(live.session, live.turn.number, text, () if prompts is saved_prompts else prompts)

    def _relay(self) -> None:
        worker = self._stores.leases.worker
        notes = self._stores.relay.signals(worker) if self._live else []
        self._watched.update((self._live[note], None) for note in notes if note in self._live)
        news = []
        for live, sent in list(self._watched.items()):
            if live.final:
                del self._watched[live]
                news.append((live.session.id, live.turn.number, "", True))
            elif live.text != sent:
                self._watched[live] = text = live.text
                news.append((live.session.id, live.turn.number, text, False))
        if news:
            self._stores.relay.publish(worker, news)
        if RENEW_NOW in notes:
            self._renew()


def _name(turn: Turn) -> str:
    return f"{turn.session_id}/{turn.number}"
