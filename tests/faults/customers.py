"""A client that attaches files, sends messages faster than they are answered, and talks to a person."""

import itertools
import random

import httpx

from tests.faults.script import acknowledged, file_for, staff_reply_to
from tests.support.api import Chat, read_events

QUEUED_AT_ONCE = 3


class Customer:
    """It repeats each request until it is acknowledged, and notes what it was told."""

    def __init__(self, apis, number, seed):
        self.user, self.dice = f"u{number}", random.Random(f"{seed} customer {number}")
        self.apis = [api.signed_in(self.user) for api in apis]
        self.chat = Chat(self.apis[0], self._until(lambda api: api.post("sessions"))["id"])
        self.completed = []  # each turn's number, message and reply
        self.queued = []  # the number and message of each turn that was queued, whatever became of it
        self.files = {}  # the ID of each message's file
        self.for_staff = set()  # the messages that were sent while a person had the session
        self._messages = (f"{self.user}m{count}" for count in itertools.count(1, 6))  # none of them calls a tool

    def run(self, is_over):
        for step in itertools.cycle([self._attach_a_file, self._talk_to_a_person, self._fill_the_queue]):
            if is_over():
                return
            step()

    def _attach_a_file(self):
        message = next(self._messages)
        self.files[message] = self._until(lambda api: api.try_upload("note.txt", file_for(message).encode()))["id"]
        self._say(message, attachments=[self.files[message]])

    def _fill_the_queue(self):
        messages = [next(self._messages) for _ in range(QUEUED_AT_ONCE)]
        for message in messages:
            turn = self._until(lambda api, message=message: self._start(api, message))
            self.queued += [(turn["number"], message)] * (turn["status"] == "queued")
        for message in messages:
            self._say(message, if_busy="enqueue")

    def _talk_to_a_person(self):
        message = next(self._messages)
        self._until(lambda api: api.post(f"{self.chat.path}/handover"))
        self.for_staff.add(message)
        self._say(message)
        self._note(self._until(lambda api: self.chat.through(api).staff_says(staff_reply_to(message), key=message)))
        self._until(lambda api: self.chat.through(api).set_handler("bot"))

    def _say(self, message, **options):
        self._note(self._until(lambda api: self.chat.through(api).send(message, key=message, **options)))

    def _note(self, turn):
        self.completed.append((turn["number"], turn["message"], turn["reply"]))

    def _start(self, api, message):
        """Hangs up as soon as the message is stored."""
        body = {"message": message, "if_busy": "enqueue", "stream": True}
        response = api.request("POST", f"{self.chat.path}/turns", body, {"Idempotency-Key": message}, stream=True)
        try:
            start = next(read_events(response), None) if response.is_success else None
            return httpx.Response(200, json=start.data) if start else httpx.Response(503)
        finally:
            response.close()

    def _until(self, send):
        return acknowledged(send, self.apis, self.dice)
