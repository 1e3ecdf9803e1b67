"""A client that spends one new user's budget after another."""

import itertools
import random
import time

import httpx

from tests.faults.script import USER_BUDGET, acknowledged
from tests.support.api import Chat


class Spender:
    def __init__(self, apis, number, seed, rest_seconds):
        self.apis, self.number, self.dice = apis, number, random.Random(f"{seed} spender {number}")
        self.chats, self._rest_seconds = {}, rest_seconds  # by their users

    def run(self, is_over):
        for count in itertools.count(1):
            if is_over() and self.chats:
                return
            self._spend(f"spender{count}")
            time.sleep(self._rest_seconds)

    def _spend(self, user):
        apis, day = [api.signed_in(user) for api in self.apis], time.gmtime().tm_yday
        chat = Chat(apis[0], acknowledged(lambda api: api.post("sessions", profile="priced"), apis, self.dice)["id"])
        for count in range(USER_BUDGET + 2):
            message = f"u{self.number}m{6 * count + 1}"
            if not acknowledged(lambda api, it=message: _send(chat.through(api), it), apis, self.dice):
                break
        if day == time.gmtime().tm_yday:  # a budget starts again at midnight
            self.chats[user] = chat


def _send(chat, message):
    response = chat.send(message, key=message)
    return httpx.Response(200, json={}) if "budget_exceeded" in response.text else response
