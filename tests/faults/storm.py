"""Clients that retry while things break around them. It is seeded, and ends by itself."""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import httpx

from tests.faults.claimants import Claimant
from tests.faults.customers import Customer
from tests.faults.removals import Remover
from tests.faults.retriers import Retrier
from tests.faults.script import ASKED_CALL, CALL_ARGUMENTS, PATIENCE_SECONDS, TAG, reply_to, tools_for
from tests.support.api import of_type, read_events
from tests.support.model import calls, says
from tests.support.servers import eventually

REMOVERS = 2


@dataclass
class Storm:
    """Talkers send one message after another under a key, and approve tool calls. The other clients do the rest."""

    apis: list
    model: object
    shop: object
    receiver: object
    seed: int
    rest_seconds: float = 0.05  # between a remover's rounds
    talkers: dict = field(default_factory=dict)  # each chat's turns, as its client was told them
    denied: set = field(default_factory=set)  # the messages whose calls the client has denied
    customers: list = field(default_factory=list)
    claimants: list = field(default_factory=list)
    removers: list = field(default_factory=list)
    retriers: list = field(default_factory=list)
    events: list = field(default_factory=list)  # those that the receiver has accepted
    faults: list = field(default_factory=list)
    outages: list = field(default_factory=list)  # when the database was out of reach, as pairs of times
    upgraded_at: float | None = 0
    breakage: object = None
    refuses_events: bool = False
    _over: bool = False

    def run(self, talkers, customers, faults, turns, upgrade=None, real_clients=(), claimants=0):
        """Spreads `faults`, which are functions, over at least `turns` turns.

        `upgrade` is a number of turns and one more fault. Before that, only what the release could do is asked for.
        `real_clients` are names from `CLIENTS`.
        """
        self.model.default, self.model.summaries_apart, self.receiver.answer = self._answer, False, self._receive
        self.shop.delay_seconds, self.upgraded_at = 0.02, None if upgrade else 0
        self.talkers = {self.apis[0].signed_in(f"u{n}", "developer").session(): [] for n in range(talkers)}
        with ThreadPoolExecutor(talkers + customers + REMOVERS + len(real_clients) + claimants) as pool:
            self._clients = [pool.submit(self._talk, number, chat) for number, chat in enumerate(self.talkers)]
            try:
                if upgrade:
                    self._inflict(*upgrade)
                self.customers = [Customer(self.apis, talkers + n, self.seed) for n in range(customers)]
                self.removers = [
                    Remover(self.apis, talkers + customers + n, self.seed, self.rest_seconds) for n in range(REMOVERS)
                ]
                numbered = enumerate(real_clients, talkers + customers + REMOVERS)
                self.retriers = [Retrier(self.apis, number, self.seed, client) for number, client in numbered]
                first = talkers + customers + REMOVERS + len(real_clients)
                self.claimants = [Claimant(self.apis, first + n, self.seed) for n in range(claimants)]
                others = (*self.claimants, *self.customers, *self.removers, *self.retriers)
                self._clients += [pool.submit(it.run, lambda: self._over) for it in others]
                for left, fault in zip(range(len(faults), 0, -1), faults, strict=True):
                    self._inflict(max(talkers, (turns - self.turns) // (left + 1)), fault)
                self.wait_for(max(talkers, turns - self.turns))
            finally:
                self._over = True
        for client in self._clients:
            client.result()

    @property
    def acknowledged(self):
        return self.talkers | {it.chat: it.completed for it in self.customers}

    @property
    def turns(self):
        return sum(map(len, self.acknowledged.values()))

    def wait_for(self, more_turns):
        wanted = self.turns + more_turns
        while self.turns < wanted and not any(client.done() for client in self._clients):
            time.sleep(0.02)

    def wait_for_events(self):
        pending = {"status": "pending", "limit": 1}
        eventually(
            lambda: self.apis[0].admin.get("admin/webhooks/deliveries", **pending).json().get("items") == [], 600
        )

    def note_upgrade(self):
        self.upgraded_at = time.time()

    @contextmanager
    def outage(self):
        began = time.time()
        yield
        self.outages.append((began, time.time()))

    def _inflict(self, after_turns, fault):
        self.wait_for(after_turns)
        if not any(client.done() for client in self._clients):
            fault(self)
            self.faults.append(fault.__name__)

    def _receive(self, event):
        if self.refuses_events:
            return 500
        self.events.append(event)
        return 204

    def _talk(self, number, chat):
        dice, told = random.Random(f"{self.seed} {number}"), self.talkers[chat]
        while not self._over:
            message, deadline = f"u{number}m{len(told) + 1}", time.monotonic() + PATIENCE_SECONDS
            while not (turn := self._attempt(dice, chat, message)):
                assert time.monotonic() < deadline, f"{message} was never acknowledged: {chat.turns()[-1]}"
                time.sleep(0.1)
            told.append((turn["number"], turn["message"], turn["reply"]))

    def _attempt(self, dice, chat, message):
        api = dice.choice(self.apis).signed_in(chat.id.split("_")[0])
        turn = self._post(dice, api, f"{chat.path}/turns", {"message": message}, message)
        if turn and turn["status"] == "waiting":
            if int(TAG.fullmatch(message)[2]) % 12 == 9:
                self.denied.add(message)
            waiting = [call for call in of_type(turn, "tool_call") if call["state"] == "awaiting_approval"]
            body = {"approvals": [{"id": call["id"], "approved": message not in self.denied} for call in waiting]}
            # It goes to two workers at once, as after a double click.
            with ThreadPoolExecutor(2) as pool:
                path, seeds = f"{chat.path}/turns/{turn['number']}/resume", [dice.random(), dice.random()]
                apis = [dice.choice(self.apis).signed_in(chat.id.split("_")[0]) for _ in seeds]
                answers = pool.map(
                    lambda api, seed: self._post(random.Random(seed), api, path, body, None), apis, seeds
                )
            turn = next(filter(None, answers), None)
        return turn if turn and turn["status"] == "completed" else None

    def _post(self, dice, api, path, body, key):
        body, how = body | {"stream": dice.random() < 0.5}, dice.random()
        if self.upgraded_at is not None:
            body["events"] = dice.choice(["text", "parts"])
        with suppress(httpx.TransportError):
            response = api.request("POST", path, body, key and {"Idempotency-Key": key}, stream=True)
            try:
                assert response.status_code in (200, 409, 502, 503), response.read()
                if response.is_success and how > 0.05:  # otherwise the answer is lost on its way
                    response.read()
                    turn = [*read_events(response)][-1].data if body["stream"] else response.json()
                    return turn if "status" in turn else None
            finally:
                response.close()
        return None

    def _answer(self, wire):
        # The release words its requests for summaries otherwise.
        if wire.asks_for_summary or (self.upgraded_at is None and not TAG.fullmatch(wire.last_message.split()[-1])):
            return says(" ".join(tag[0] for tag in TAG.finditer(wire.last_message))[-100:].partition(" ")[2] or "-")(
                wire
            )
        if breakage := self.breakage:
            wire.begin()
            wire.piece("You sa")
            return breakage(wire)
        if wire.body["messages"][-1]["role"] == "user" and (asked := ASKED_CALL.search(wire.last_message)):
            return calls((asked[1], {CALL_ARGUMENTS[asked[1]]: asked[2]}))(wire)
        message = [it for it in wire.body["messages"] if it["role"] == "user"][-1]["content"].split()[-1]
        if message.endswith("]"):  # it is the service's note on a decision
            return says("It is settled.")(wire)
        if "tools" in wire.body and (names := tools_for(message)) and wire.body["messages"][-1]["role"] == "user":
            return calls(*[(name, {"order": message}) for name in names])(wire)
        is_for_talker = int(TAG.fullmatch(message)[1]) < len(self.talkers)  # a customer's queue needs time to fill
        return says(*re.findall(r" ?\S+", reply_to(message)), gap=0.002 if is_for_talker else 0.04)(wire)
