"""A client that stores secrets, has them recalled in another session, removes them, and asks for them again."""

import itertools
import random
import time
from contextlib import suppress

import httpx

from tests.support.api import Chat


class RequestFailedError(Exception):
    """Its effect is unknown, so the round is given up."""


class Remover:
    """`before` and `after` hold each secret, with a prompt from before its removal and one from after."""

    def __init__(self, apis, number, seed, rest_seconds):
        self.rest_seconds = rest_seconds
        self.user, self.dice = f"u{number}", random.Random(f"{seed} remover {number}")
        self.apis = [api.signed_in(self.user, "developer") for api in apis]
        self.before, self.after = [], []

    def run(self, is_over):
        ways = itertools.cycle([self._delete_session, self._erase_session, self._edit_away, self._delete_memory])
        for count, remove in enumerate(ways):
            if is_over():
                return
            with suppress(RequestFailedError, httpx.TransportError):
                self._round(f"secret{count}x", remove)
            time.sleep(self.rest_seconds)

    def _round(self, secret, remove):
        source, asking = (Chat(None, self._send("POST", "sessions", {}).json()["id"]) for _ in range(2))
        text = f"The password of {self.user}m1 for door{secret[6:]} is {secret}."
        if remove == self._delete_memory:
            source = self._send("POST", "memories", {"text": text}).json()["id"]
        else:
            self._send("POST", f"{source.path}/import", {"turns": [{"message": text, "reply": "Noted."}]})
        for prompts in (self.before, self.after):
            for api in self.apis:  # so that each worker has the secret in its index
                question = {"message": f"What is the password for door{secret[6:]}?"}
                prompts.append((secret, self._send("POST", f"{asking.path}/preview", question, api).text))
            if prompts is self.before:
                remove(source)
        self._delete_session(asking)

    def _delete_session(self, chat):
        self._send("DELETE", chat.path)

    def _erase_session(self, chat):
        self._send("DELETE", f"admin/{chat.path}", api=self.dice.choice(self.apis).admin)

    def _edit_away(self, chat):
        self._send("POST", f"{chat.path}/turns", {"message": f"{self.user}m1", "replaces": 1})

    def _delete_memory(self, memory_id):
        self._send("DELETE", f"memories/{memory_id}")

    def _send(self, method, path, body=None, api=None):
        response = (api or self.dice.choice(self.apis)).request(method, path, body)
        assert response.is_success or response.status_code in (409, 502, 503), response.text
        if not response.is_success:
            raise RequestFailedError
        return response
