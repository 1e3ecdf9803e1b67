"""A client whose requests await staff, who decide while it writes, edits, withdraws, asks for a person or waits."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from tests.faults.script import APPROVAL_SECONDS, acknowledged
from tests.support.api import Chat, of_type

RACES = ("message", "edit", "withdrawal", "hand-over", "expiry")


@dataclass
class Claim:
    chat: Chat
    order: str
    call: dict  # as the client was first told it
    race: str
    approves: bool
    refused_at: float | None = None  # when staff were told that nothing awaits them, if no decision was taken
    answers: list = field(default_factory=list)  # what staff were told, to explain a violation


class Claimant:
    def __init__(self, apis, number, seed, rest_seconds):
        self._rest_seconds = rest_seconds
        self.user, self.dice = f"u{number}", random.Random(f"{seed} claimant {number}")
        self.apis, self.claims, self.chats = [api.signed_in(self.user) for api in apis], [], []
        self._messages = (f"{self.user}m{count}" for count in itertools.count(1, 6))  # none of them calls a tool

    def run(self, is_over):
        for race in itertools.cycle(RACES):
            if is_over() and self.claims[len(RACES) - 1 :]:
                return
            self._claim(race)
            time.sleep(self._rest_seconds)

    def _claim(self, race):
        chat, order = Chat(self.apis[0], self._until(lambda api: api.post("sessions"))["id"]), next(self._messages)
        self.chats.append(chat)
        turn = self._until(lambda api: chat.through(api).send(f"waive({order}) {order}", key=order))
        if turn["status"] != "waiting":
            return
        claim = Claim(chat, order, of_type(turn, "tool_call")[0], race, self.dice.random() < 0.8)
        if self.dice.random() < 0.5:
            self._say(chat)
        time.sleep(APPROVAL_SECONDS - 0.05 if race == "expiry" else 0)
        with ThreadPoolExecutor(2) as pool:
            decisions = [pool.submit(self._decide, claim, turn, name, self.dice.random()) for name in ("ann", "bo")]
            if race == "message":
                self._say(chat)
            elif race == "edit":
                self._say(chat, replaces=turn["number"])
            elif race == "withdrawal":
                self._until(lambda api: api.post(f"{chat.path}/turns/{turn['number']}/cancel"))
            elif race == "hand-over":
                self._until(lambda api: api.post(f"{chat.path}/handover"))
                self._until(lambda api: api.delete(f"{chat.path}/handover"))
        refusals = [it.result() for it in decisions]
        claim.refused_at = max(refusals) if all(refusals) else None
        self.claims.append(claim)

    def _say(self, chat, **options):
        message = next(self._messages)
        options = options or {"if_busy": "enqueue"}
        self._until(lambda api: chat.through(api).send(message, key=message, **options))

    def _decide(self, claim, turn, name, seed):
        """Returns when it was refused, if it was."""
        dice, body = random.Random(seed), {"approvals": [{"id": claim.call["id"], "approved": claim.approves}]}
        time.sleep(0.1 * dice.random())
        for _ in range(1200):
            with suppress(httpx.TransportError):
                path = f"admin/{claim.chat.path}/turns/{turn['number']}/resume"
                response = dice.choice(self.apis).staff(name).post(path, {"Idempotency-Key": claim.order}, **body)
                claim.answers.append((time.time(), response.status_code, response.text[:200]))
                if response.is_success or ('"turn"' in response.text and response.status_code >= 500):
                    return None
                if "not_waiting" in response.text:
                    return time.time()
            time.sleep(0.1)
        raise TimeoutError(f"the decision on {claim.order} was never answered")

    def _until(self, send):
        return acknowledged(send, self.apis, self.dice)
