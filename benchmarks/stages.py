"""Where a turn's CPU goes, in chatsvc and in the minimal contender, and how many Python calls it makes.

Both run in this process, one turn at a time. The count of calls hardly depends on the machine or its load.
"""

import gc
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import wraps
from inspect import isgeneratorfunction
from unittest.mock import patch

from werkzeug.test import Client

from benchmarks import peers
from benchmarks.minimal import Minimal
from benchmarks.rig import BUDGET, LARGE_MODEL, rig, table
from benchmarks.workload import MESSAGES, NAME, past, turns_of
from chatsvc.turns.generation import ReplyGenerator
from chatsvc.turns.pipeline import TurnPipeline
from chatsvc.turns.recorder import SqlRecorder
from chatsvc.web.application import create_app
from tests.support.api import token

ROUNDS, TURNS = 5, 10
OURS = {
    "begin": (TurnPipeline, "start"),
    "prompt": (SqlRecorder, "first_prompt"),
    "model": (ReplyGenerator, "generate"),
    "finish": (SqlRecorder, "finish"),
}
LEAST = {"begin": (Minimal, "begin"), "prompt": (Minimal, "prompt"), "model": (Minimal, "ask")}
LEAST |= {"finish": (Minimal, "finish")}


@contextmanager
def timing(stages, seconds):
    def timed(name, method):
        @wraps(method)
        def call(*arguments):
            began = time.thread_time()
            result = list(method(*arguments)) if isgeneratorfunction(method) else method(*arguments)
            seconds[name] += time.thread_time() - began
            return result

        return call

    with ExitStack() as patches:
        for name, (owner, method) in stages.items():
            patches.enter_context(patch.object(owner, method, timed(name, getattr(owner, method))))
        began = time.process_time()
        yield
        seconds["all"] += time.process_time() - began


@contextmanager
def counting(calls):
    """It sees this thread and those that a turn starts, and so not the background jobs."""

    def count(_frame, event, _argument):
        calls["calls"] += event == "call"

    sys.setprofile(count)
    threading.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def measure(client, new_session, stages, settle):
    def take_turns(session, first, count):
        for message in MESSAGES[first : first + count]:
            path, headers = f"/api/v1/sessions/{session}/turns", {"Authorization": bearer}
            assert client.post(path, json={"message": message}, headers=headers).json["reply"]
            settle()

    seconds, calls, bearer = Counter(), Counter(), f"Bearer {token()}"
    for number in range(ROUNDS):
        take_turns(session := new_session(), 0, 2)
        gc.freeze()  # as the server does, or one full collection would be charged to whichever stage it fell in
        with timing(stages, seconds):
            take_turns(session, 2 * number * TURNS, TURNS)
        with counting(calls):
            take_turns(session, (2 * number + 1) * TURNS, TURNS)
    seconds["rest"] = seconds["all"] - sum(seconds[name] for name in stages)
    turns = ROUNDS * TURNS
    return [*(1000 * seconds[name] / turns for name in (*stages, "rest", "all")), calls["calls"] // turns]


def rows(stack, title, model, budget, turns):
    api = stack.start(model=model)
    service = stack.service

    def settle():
        while not service.jobs.idle:
            time.sleep(0.001)

    ours = measure(Client(create_app(service)), lambda: api.session().add(*past(turns)).id, OURS, settle)
    urls = stack.postgresql.new_database(), stack.base["redis_url"], stack.model.url
    client, names = Client(peers.application("benchmarks.minimal:Minimal", *urls, budget)), iter(range(ROUNDS))

    def seeded():
        client.post(f"/seed/{(name := f'{turns}-{next(names)}')}", json={"turns": turns})
        return name

    return [(f"chatsvc, {title}", *ours), (f"Minimal, {title}", *measure(client, seeded, LEAST, lambda: None))]


def main():
    with rig() as stack:
        found = rows(stack, "budget of 3,000", {}, BUDGET, 100)
        for tokens in (3000, 30_000, 60_000):
            found += rows(stack, f"{tokens:,} in a large window", LARGE_MODEL, peers.LARGE_BUDGET, turns_of(tokens))
        table(f"Milliseconds of CPU for a turn, on {NAME}", ["", *OURS, "rest", "all", "Python calls"], found)


if __name__ == "__main__":
    main()
