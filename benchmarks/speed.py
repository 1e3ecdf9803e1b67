"""Time per turn and turns per second, for chatsvc, its peers and the floor, interleaved in one run."""

import os
import random
import signal
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from statistics import median

from benchmarks.peers import PEERS, Floor, StreamingFloor
from benchmarks.rig import BARE, ROOT, Line, milliseconds, rig, table
from benchmarks.text import TOKENS_OUT, message, past
from tests.support.servers import Server

LENGTHS = (10, 30, 100, 1000, 10_000)
ROUNDS, TURNS_A_ROUND, LONGEST_ROUND_MS = 20, 6, 400
# A short session is new in each round, or the turns being timed would outnumber its earlier ones.
LONGEST_RENEWED = 100
WORKERS, CLIENTS, LOAD_ROUNDS, LOAD_SECONDS = 2, 8, 7, 2
MESSAGES = [message(number) for number in range(997)]
QUIET = {"LANGSMITH_TRACING": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1", "PYTHONWARNINGS": "ignore"}


class Contender:
    before_turn = None
    turns_taken = 0

    @contextmanager
    def connected(self, user="alice"):
        with Line(self.port, user) as line:
            yield lambda session, text: line.post(f"/api/v1/sessions/{session}/turns", {"message": text})["reply"]

    def timed(self, take_turn, session):
        if self.before_turn:
            self.before_turn(session)
        self.turns_taken += 1
        began, reply = time.perf_counter(), take_turn(session, MESSAGES[self.turns_taken % len(MESSAGES)])
        took = 1000 * (time.perf_counter() - began)
        assert reply.count(" ") == TOKENS_OUT - 1
        return took


class Ours(Contender):
    def __init__(self, node, before_turn=None):
        self.node, self.port, self.before_turn = node, node.port, before_turn

    def session(self, turns, user="alice"):
        return self.node.api.signed_in(user, "developer").session().add(*past(turns)).id


class Theirs(Contender, Server):
    stop_signal = signal.SIGQUIT

    def __init__(self, name, urls):
        super().__init__()
        self.name, self.urls, self.sessions = name, urls, 0

    def start(self):
        options = f"-k gevent -w {WORKERS} -b 127.0.0.1:{self.port} -t 300 --keep-alive 60 --no-control-socket".split()
        target = f"benchmarks.peers:application{(self.name, *self.urls)!r}"
        self.launch(sys.executable, "-m", "gunicorn", *options, target, cwd=ROOT, env=os.environ | QUIET)
        self.wait_until(lambda: self.session(1), [ConnectionError])

    def session(self, turns, user=None):
        self.sessions += 1
        with Line(self.port) as line:
            line.post(f"/seed/{self.port}-{self.sessions}", {"turns": turns})
        return f"{self.port}-{self.sessions}"


class Bare(Contender):
    def __init__(self, floor):
        self.floor = floor

    def session(self, turns):
        self.floor.seed(f"floor-{turns}", past(turns))
        return f"floor-{turns}"

    @contextmanager
    def connected(self):
        yield self.floor.turn


def latencies(contenders, settle):
    def for_each_round(contender, length):
        if length > LONGEST_RENEWED:
            return [contender.session(length)] * ROUNDS
        return [contender.session(length) for _ in range(ROUNDS)]

    sessions = {(name, length): for_each_round(it, length) for length in LENGTHS for name, it in contenders.items()}
    settle()
    samples = defaultdict(list)
    for round_number in range(ROUNDS):
        for name, length in random.Random(round_number).sample(list(sessions), len(sessions)):
            session = sessions[name, length][round_number]
            with contenders[name].connected() as take_turn:
                # The first turn warms the connection and the worker that it reached, and is not counted.
                times = [contenders[name].timed(take_turn, session) for _ in range(2)]
                while len(times) <= TURNS_A_ROUND and sum(times) < LONGEST_ROUND_MS:
                    times.append(contenders[name].timed(take_turn, session))
            samples[name, length] += times[1:]
    return {key: median(times) for key, times in samples.items()}


def throughputs(contenders):
    def client(contender, user, session):
        turns, until = 0, time.perf_counter() + LOAD_SECONDS
        with contender.connected(user) as take_turn:
            while time.perf_counter() < until:
                contender.timed(take_turn, session)
                turns += 1
        return turns

    users = [f"user{number}" for number in range(CLIENTS)]
    sessions = {name: [it.session(100, user) for user in users] for name, it in contenders.items()}
    rates = defaultdict(list)
    with ThreadPoolExecutor(CLIENTS) as pool:
        for _ in range(1 + LOAD_ROUNDS):
            for name, contender in contenders.items():
                turns = []
                took = milliseconds(turns.extend, pool.map(partial(client, contender), users, sessions[name]))
                rates[name].append(1000 * sum(turns) / took)
    return {name: median(found[1:]) for name, found in rates.items()}


def main():
    with rig() as stack:
        urls = stack.postgresql.new_database(), stack.base["redis_url"], stack.base["models"]["default"]["base_url"]
        bare, defaults = stack.node(workers=WORKERS, profile=BARE), stack.node(workers=WORKERS)
        served = {"chatsvc": Ours(bare), "chatsvc, defaults": Ours(defaults)}
        served |= {name: stack.cleanup.enter_context(Theirs(name, urls)) for name in PEERS}
        cold = Ours(bare, lambda session: stack.redis_server.client.delete(f"chatsvc:{{{session}}}:history"))
        contenders = {
            "floor": Bare(Floor(*urls)),
            "floor, streaming": Bare(StreamingFloor(*urls)),
            "chatsvc, cold": cold,
        } | served

        def settle():
            """Seeding leaves summaries to make and tables to analyse, which would fall on whoever is timed next."""
            for session in defaults.api.all("sessions"):
                defaults.api.post(f"sessions/{session['id']}/turns", message=MESSAGES[0])
            made = None
            while made != (made := defaults.api.metric("chatsvc_summaries_total")):
                time.sleep(1)
            for url in (urls[0], stack.base["database_url"]):
                stack.postgresql.query("VACUUM ANALYZE", url)
            stack.postgresql.query("CHECKPOINT")

        times, rates = latencies(contenders, settle), throughputs(served)
    floor = median(times["floor", length] for length in LENGTHS)
    rows = [
        [
            name,
            *(times[name, n] for n in LENGTHS),
            median(times[name, n] for n in LENGTHS) / floor,
            times[name, 10_000] / times[name, 30],
        ]
        for name in contenders
    ]
    table("Median ms per turn, by earlier turns", ["", *LENGTHS, "× floor", "10,000 ÷ 30"], rows)
    best = max(rate for name, rate in rates.items() if name in PEERS and name != "LangChain")
    table(
        "Turns per second", ["", "turns/s", "× fastest SQL peer"], [(n, round(r), r / best) for n, r in rates.items()]
    )


if __name__ == "__main__":
    main()
