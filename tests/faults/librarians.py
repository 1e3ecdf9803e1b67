"""A client that syncs one edition of a collection after another, and asks about it meanwhile."""

import itertools
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.faults.script import acknowledged
from tests.support.api import of_type

ARTICLES = 4


class Librarian:
    """`sync` takes a folder, and returns whether it got to the end."""

    def __init__(self, apis, number, seed, sync, rest_seconds):
        self.user, self.dice = f"u{number}", random.Random(f"{seed} librarian {number}")
        self.apis, self._sync, self._rest_seconds = [api.signed_in(self.user) for api in apis], sync, rest_seconds
        self.synced = []  # the editions whose sync got to the end
        self.answers = []  # the edition that had been synced before each question, and those of its sources
        self._messages = (f"{self.user}m{count}" for count in itertools.count(1, 6))  # none of them calls a tool

    def run(self, is_over):
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
            for edition in itertools.count(1):
                if is_over() and self.synced[1:]:
                    return
                for n in range(ARTICLES):
                    Path(folder, f"{n}.md").write_text(f"# Edition {edition}\n\nZebra parcels go in crate {n}.")
                syncing = pool.submit(self._sync, folder)
                while self.synced and not syncing.done():
                    self._ask()
                    time.sleep(0.2)
                self.synced += [edition] * syncing.result()
                if self.synced:
                    self._ask()
                    time.sleep(self._rest_seconds)

    def _ask(self):
        key = next(self._messages)
        body = {"profile": "library", "message": f"Which crate do zebra parcels go in? {key}"}
        turn = acknowledged(lambda api: api.post("expansions", {"Idempotency-Key": key}, **body), self.apis, self.dice)
        self.answers.append((self.synced[-1], [int(it["title"].split()[1]) for it in of_type(turn, "source")]))
