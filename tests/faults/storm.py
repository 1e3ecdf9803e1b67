"""Clients that retry with idempotency keys while things break around them. It is seeded, and ends by itself."""

import os
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from tests.faults.removals import Remover
from tests.support.api import of_type, read_events
from tests.support.model import calls, data, says

# A short window, so that trimming, summaries and recall all happen often.
PROFILE = {"max_turns": 6, "tools": ["look_up", "refund", "pay"], "recall_scope": "user"}
TAG = re.compile(r"u(\d+)m(\d+)")
PATIENCE_SECONDS = 90


def tools_for(message):
    """Every third message has the model call tools: one that is idempotent, one that is not, and one to approve."""
    return {0: ["look_up", "refund"], 3: ["refund", "pay"]}.get(int(TAG.fullmatch(message)[2]) % 6, [])


def reply_to(message):
    return f"You said {message} to me."


@dataclass
class Storm:
    apis: list
    model: object
    shop: object
    seed: int
    acknowledged: dict = field(default_factory=dict)  # each chat's turns, as its client was told them
    denied: set = field(default_factory=set)  # the messages whose calls the client has denied
    removers: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    breakage: object = None
    _over: bool = False

    def run(self, clients, faults, turns):
        """Spreads `faults`, which are functions, over at least `turns` turns."""
        self.model.default, self.model.summaries_apart = self._answer, False
        self.shop.delay_seconds = 0.02
        self.acknowledged = {self.apis[0].signed_in(f"u{n}", "developer").session(): [] for n in range(clients)}
        self.removers = [Remover(self.apis, clients + n, self.seed) for n in range(2)]
        with ThreadPoolExecutor(clients + len(self.removers)) as pool:
            self._clients = [pool.submit(self._talk, number, chat) for number, chat in enumerate(self.acknowledged)]
            self._clients += [pool.submit(remover.run, lambda: self._over) for remover in self.removers]
            try:
                for fault in faults:
                    self.wait_for(turns // (len(faults) + 1) + 1)
                    fault(self)
                    self.faults.append(fault.__name__)
                self.wait_for(max(clients, turns - self.turns))
            finally:
                self._over = True
        for client in self._clients:
            client.result()

    @property
    def turns(self):
        return sum(map(len, self.acknowledged.values()))

    def wait_for(self, more_turns):
        wanted = self.turns + more_turns
        while self.turns < wanted and not any(client.done() for client in self._clients):
            time.sleep(0.01)

    def _talk(self, number, chat):
        dice, told = random.Random(f"{self.seed} {number}"), self.acknowledged[chat]
        while not self._over:
            message, deadline = f"u{number}m{len(told) + 1}", time.monotonic() + PATIENCE_SECONDS
            while not (turn := self._attempt(dice, chat, message)):
                assert time.monotonic() < deadline, f"{message} was never acknowledged"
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
        body, how = body | {"stream": dice.random() < 0.5, "events": dice.choice(["text", "parts"])}, dice.random()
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
        if wire.asks_for_summary:
            return says(" ".join(tag[0] for tag in TAG.finditer(wire.last_message))[-100:].partition(" ")[2] or "-")(
                wire
            )
        if breakage := self.breakage:
            wire.begin()
            wire.piece("You sa")
            return breakage(wire)
        message = [it for it in wire.body["messages"] if it["role"] == "user"][-1]["content"].split()[-1]
        if (names := tools_for(message)) and wire.body["messages"][-1]["role"] == "user":
            return calls(*[(name, {"order": message}) for name in names])(wire)
        return says(*re.findall(r" ?\S+", reply_to(message)), gap=0.002)(wire)


def break_streams(storm):
    def hang_up(wire):
        wire.close_connection = True

    def report_an_error(wire):
        wire.write(data({"error": {"message": "boom"}}))
        wire.write(b"")

    for storm.breakage in (hang_up, report_an_error, lambda wire: wire.write(b""), None):
        time.sleep(0.1)


def all_faults(nodes, postgresql, redis, rounds, seed):
    """Each kind `rounds` times, in a seeded order."""
    dice = random.Random(seed)

    def kill_a_worker(storm):
        node = dice.choice(nodes)
        node.wait_for_workers()
        os.kill(node.workers()[0], signal.SIGKILL)

    def kill_workers_during_a_call(storm):
        for node in nodes:
            node.wait_for_workers()
        workers, held = [node.workers()[0] for node in nodes], storm.shop.hold("refund")
        held.reached.wait(PATIENCE_SECONDS)
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
        held.release()

    def break_tools(storm):
        storm.shop.hangs_up = True
        storm.wait_for(10)
        storm.shop.hangs_up = False

    def flush_redis(storm):
        redis.client.flushall()

    def stop_redis(storm):
        redis.stop()
        storm.wait_for(20)
        redis.start()

    def freeze_redis(storm):
        redis.freeze()
        try:
            storm.wait_for(20)
        finally:
            redis.thaw()

    def roll_redis_back(storm):
        redis.client.save()
        storm.wait_for(20)
        redis.stop()
        redis.start()

    def crash_postgresql(storm):
        postgresql.stop()
        time.sleep(dice.random())
        postgresql.start()

    faults = [kill_a_worker, flush_redis, stop_redis, freeze_redis, roll_redis_back, crash_postgresql, break_streams]
    faults += [kill_workers_during_a_call, break_tools]
    return dice.sample(faults * rounds, len(faults) * rounds)
