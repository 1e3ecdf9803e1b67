"""Clients that retry while things break around them. It is seeded, and ends by itself."""

import itertools
import random
import re
import sys
import time
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import httpx

from tests.faults.checker import prompt_violations
from tests.faults.claimants import Claimant
from tests.faults.customers import Customer
from tests.faults.librarians import Librarian
from tests.faults.removals import Remover
from tests.faults.retriers import Retrier
from tests.faults.script import (
    ASKED_CALL,
    CALL_ARGUMENTS,
    PATIENCE_SECONDS,
    PRICED_USAGE,
    TAG,
    TURNS_IN_A_SESSION,
    WORTH_RETRYING,
    acknowledged,
    reply_to,
    tools_for,
)
from tests.faults.spenders import Spender
from tests.support.api import Chat, of_type, read_events
from tests.support.model import calls, says
from tests.support.servers import eventually

CROWD = 999  # the number of the user who overloads the service
# One session in this many begins with a history that just fills a large window, in turns of 1,000 tokens.
LONG_SESSIONS, LONG_HISTORY_TURNS = 12, (92, 96)
NEW_DATE = re.compile(r"\n\n\(Today's date is now [\d-]+\.\)")  # follows a message in a session that passes midnight
WORDS = re.findall(r"\w+", "order parcel tea pot green black cup shop town street price week late small large")


@dataclass
class Storm:
    """Talkers send one message after another under a key, and approve tool calls. The other clients do the rest."""

    apis: list
    model: object
    shop: object
    receiver: object
    seed: int
    rest_seconds: float = 0.05  # between the rounds of the clients that have rounds
    has_large_window: bool = False
    talker_count: int = 0
    talkers: dict = field(default_factory=dict)  # each chat's turns, as its client was told them
    denied: set = field(default_factory=set)  # the messages whose calls the client has denied
    customers: list = field(default_factory=list)
    claimants: list = field(default_factory=list)
    removers: list = field(default_factory=list)
    retriers: list = field(default_factory=list)
    librarians: list = field(default_factory=list)
    spenders: list = field(default_factory=list)
    crowd: dict = field(default_factory=dict)  # what each message of an overload got: its status, or its error's code
    bad_prompts: list = field(default_factory=list)  # violations, found as the prompts arrive since all are too many
    prompts: dict = field(default_factory=lambda: defaultdict(list))  # the ends of customers' prompts, by message
    events: list = field(default_factory=list)  # those that the receiver has accepted
    faults: list = field(default_factory=list)
    outages: list = field(default_factory=list)  # when the database was out of reach, as pairs of times
    breakage: object = None
    refuses_events: bool = False
    _over: bool = False

    def run(
        self,
        talkers,
        customers,
        faults,
        turns,
        upgrade=None,
        real_clients=(),
        claimants=0,
        removers=2,
        sync=None,
        spenders=0,
    ):
        """Spreads `faults`, which are functions, over at least `turns` turns.

        `upgrade` is a number of turns and one more fault. Before that, only talkers are at work. `real_clients` are
        names from `CLIENTS`. With `sync`, there is a librarian.
        """
        self.model.default, self.model.summaries_apart, self.receiver.answer = self._answer, False, self._receive
        self.model.requests = self.receiver.requests = deque(maxlen=1)
        self.shop.delay_seconds, self.talker_count = 0.02, talkers
        numbers, apis, seed, rest = itertools.count(talkers), self.apis, self.seed, self.rest_seconds
        with ThreadPoolExecutor(100) as pool:
            self._clients = [pool.submit(self._talk, number) for number in range(talkers)]
            try:
                if upgrade:
                    self._inflict(*upgrade)
                self.customers = [Customer(apis, next(numbers), seed) for _ in range(customers)]
                self.removers = [Remover(apis, next(numbers), seed, rest) for _ in range(removers)]
                self.retriers = [Retrier(apis, next(numbers), seed, client) for client in real_clients]
                self.claimants = [Claimant(apis, next(numbers), seed, rest / 2) for _ in range(claimants)]
                self.librarians = [Librarian(apis, next(numbers), seed, sync, 8 * rest)] if sync else []
                self.spenders = [Spender(apis, next(numbers), seed, rest) for _ in range(spenders)]
                others = (
                    *self.claimants,
                    *self.customers,
                    *self.removers,
                    *self.retriers,
                    *self.librarians,
                    *self.spenders,
                )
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

    def overload(self, turns):
        """Begins that many turns at once, on one node, and does not try them again."""

        def send(message):
            with suppress(httpx.TransportError):
                answer = api.post("expansions", profile="default", message=message).json()
                return answer.get("status") or answer["error"]["code"]
            return None

        api = self.apis[len(self.faults) % len(self.apis)].signed_in(f"u{CROWD}")
        messages = [f"u{CROWD}m{6 * (len(self.crowd) + n) + 1}" for n in range(turns)]
        with ThreadPoolExecutor(turns) as pool:
            self.crowd |= zip(messages, pool.map(send, messages), strict=True)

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
            print(f"{time.strftime('%X')} {self.turns} turns, {len(self.faults)} faults", file=sys.stderr)

    def _receive(self, event):
        if self.refuses_events:
            return 500
        self.events.append(event)
        return 204

    def _talk(self, number):
        dice = random.Random(f"{self.seed} {number}")
        for count in itertools.takewhile(lambda _: not self._over, itertools.count()):
            if not count % TURNS_IN_A_SESSION:
                is_long = self.has_large_window and not (number + count // TURNS_IN_A_SESSION) % LONG_SESSIONS
                chat = self._new_session(dice, f"u{number}", dice.randint(*LONG_HISTORY_TURNS) if is_long else 0)
                told = self.talkers[chat] = []
            message, deadline = f"u{number}m{count + 1}", time.monotonic() + PATIENCE_SECONDS
            while not (turn := self._attempt(dice, chat, message)):
                assert time.monotonic() < deadline, f"{message} was never acknowledged: {chat.turns()[-1]}"
                time.sleep(0.1)
            told.append((turn["number"], turn["message"], turn["reply"]))

    def _new_session(self, dice, user, earlier_turns):
        def create(api):
            created = api.post("sessions")
            if created.is_success and history:
                imported = api.post(f"sessions/{created.json()['id']}/import", turns=history)
                return created if imported.is_success else imported
            return created

        def reply():
            return " ".join(" ".join(dice.choices(WORDS, k=19)) + "." for _ in range(49))

        history = [{"message": f"I am {user}m0, of house {n}.", "reply": reply()} for n in range(earlier_turns)]
        apis = [api.signed_in(user, "developer") for api in self.apis]
        return Chat(apis[0], acknowledged(create, apis, dice)["id"])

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
        body["events"] = dice.choice(["text", "parts"])
        with suppress(httpx.TransportError):
            response = api.request("POST", path, body, key and {"Idempotency-Key": key}, stream=True)
            try:
                assert response.status_code in (200, *WORTH_RETRYING), response.read()
                if response.is_success and how > 0.05:  # otherwise the answer is lost on its way
                    response.read()
                    turn = [*read_events(response)][-1].data if body["stream"] else response.json()
                    return turn if "status" in turn else None
            finally:
                response.close()
        return None

    def _answer(self, wire):
        for message in (it for it in wire.body["messages"] if it["role"] == "user"):
            message["content"] = NEW_DATE.sub("", message["content"])
        self.bad_prompts += prompt_violations(wire.body, self.talker_count)
        if (asked := TAG.fullmatch(wire.last_message.split()[-1])) and any(
            it.user == f"u{asked[1]}" for it in self.customers
        ):
            self.prompts[asked[0]].append([it["content"] for it in wire.body["messages"][-12:]])
        if wire.asks_for_summary:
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
        is_for_talker = int(TAG.fullmatch(message)[1]) < self.talker_count  # a customer's queue needs time to fill
        usage = PRICED_USAGE if wire.body["model"] == "priced" else None
        return says(*re.findall(r" ?\S+", reply_to(message)), usage=usage, gap=0.002 if is_for_talker else 0.04)(wire)
