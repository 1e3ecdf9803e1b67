"""A real client on its default settings, which resends its history, has no idempotency key, and loses answers."""

import itertools
import random
import time

from tests.faults.script import PATIENCE_SECONDS
from tests.support.api import token
from tests.support.lossy_proxy import LossyProxy
from tests.support.openai_api import replied, said
from tests.support.real_clients import CLIENTS, GaveUpError

TURNS_IN_A_CHAT, SHARE_OF_LOST_ANSWERS = 6, 0.3


class Retrier:
    """If its client gives up, it sends the message again, as a person would."""

    def __init__(self, apis, number, seed, client):
        self.user, self.client, self.admin = f"u{number}", client, apis[0].admin
        self.dice, self._apis = random.Random(f"{seed} retrier {number}"), apis
        self.replies = {}  # by their messages
        self.lost_answers = 0
        self.given_up = set()  # the messages that were sent again by hand

    def run(self, is_over):
        # Every other message has a refund made. None needs an approval, which this protocol cannot give.
        messages = (f"{self.user}m{count + step}" for count in itertools.count(6, 6) for step in (0, 1))
        with (
            LossyProxy(lambda: self.dice.choice(self._apis).http) as proxy,
            CLIENTS[self.client](proxy.url, token(self.user, "")) as ask,
        ):
            history = []
            while not is_over():
                proxy.answers_to_lose = int(not self.replies or self.dice.random() < SHARE_OF_LOST_ANSWERS)
                self.lost_answers += proxy.answers_to_lose
                message = next(messages)
                self.replies[message] = reply = self._until_answered(ask, history, message)
                history = [*history, *said(message), *replied(reply)] if len(self.replies) % TURNS_IN_A_CHAT else []

    def turns(self):
        """All that the archive has of its user."""
        return self.admin.all("admin/turns", user=self.user, limit=200)

    def _until_answered(self, ask, history, message):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return ask([*history, *said(message)])
            except GaveUpError:
                if time.monotonic() > deadline:
                    raise
                self.given_up.add(message)
                time.sleep(0.1)
