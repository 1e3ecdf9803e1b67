"""A client that stores secrets, has them quoted and searched for in another session, removes them, and asks again."""

import itertools
import random
import time
from contextlib import suppress

import httpx

from tests.faults.script import WORTH_RETRYING
from tests.support.api import Chat, states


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
        ways = [self._delete_session, self._erase_session, self._edit_away, self._delete_memory, self._forget]
        for count, remove in enumerate(itertools.cycle(ways[:: -1 if int(self.user[1:]) % 2 else 1])):
            if is_over():
                return
            with suppress(RequestFailedError, httpx.TransportError):
                self._round(f"secret{count}x", remove)
            time.sleep(self.rest_seconds)

    def _round(self, secret, remove):
        source, asking = self._session(), self._session()
        text = f"The password of {self.user}m1 for door{secret[6:]} is {secret}."
        self._send("POST", f"{source.path}/import", {"turns": [{"message": text, "reply": "Noted."}]})
        is_saved = remove in (self._delete_memory, self._forget)
        removed = self._send("POST", "memories", {"text": text}).json() if is_saved else source
        for prompts in (self.before, self.after):
            for api in self.apis:  # so that each worker has the secret in its index
                question = {"message": f"What is the password for door{secret[6:]}?"}
                prompts.append((secret, self._send("POST", f"{asking.path}/preview", question, api).text))
            # This turn leaves a hot copy whose digest refers to the secret.
            number = self._call(asking, "search_history", f"door{secret[6:]}")
            prompts.append((secret, self._send("GET", f"{asking.path}/turns/{number}/prompt", may_lack=True).text))
            if prompts is self.before:
                remove(removed)
        for chat in (asking, *[source] * is_saved):
            self._delete_session(chat)

    def _session(self):
        return Chat(None, self._send("POST", "sessions", {"profile": "remembering"}).json()["id"])

    def _call(self, chat, tool, words):
        """Has the model call a built-in tool, and returns the turn's number."""
        turn = self._send("POST", f"{chat.path}/turns", {"message": f"{tool}({words}) {self.user}m1"}).json()
        if states(turn) != ["done"]:
            raise RequestFailedError
        return turn["number"]

    def _delete_session(self, chat):
        self._send("DELETE", chat.path)

    def _erase_session(self, chat):
        self._send("DELETE", f"admin/{chat.path}", api=self.dice.choice(self.apis).admin)

    def _edit_away(self, chat):
        self._send("POST", f"{chat.path}/turns", {"message": f"{self.user}m1", "replaces": 1})

    def _delete_memory(self, memory):
        self._send("DELETE", f"memories/{memory['id']}")

    def _forget(self, memory):
        self._call(self._session(), "forget", memory["text"])

    def _send(self, method, path, body=None, api=None, may_lack=False):
        response = (api or self.dice.choice(self.apis)).request(method, path, body)
        if may_lack and response.status_code == 404:
            return response  # the checker will miss the secret in it
        assert response.is_success or response.status_code in WORTH_RETRYING, response.text
        if not response.is_success:
            raise RequestFailedError
        return response
