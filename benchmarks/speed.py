"""Time per turn, turns per second and CPU per turn, for chatsvc, its peers and the floor, interleaved in one run.

Usage: speed.py [plain] [large] [tool]
"""

import random
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from benchmarks import workload
from benchmarks.contenders import WORKERS, Bare, Ours, Theirs
from benchmarks.minimal import Minimal
from benchmarks.peers import LARGE_BUDGET, PEERS, Floor
from benchmarks.rig import BARE, LARGE_MODEL, Line, cpu_seconds, milliseconds, rig, table
from benchmarks.tool_peers import TOOL, TOOL_PEERS

LENGTHS = (10, 100, 1000, 10_000)
USUAL_LENGTH = 100
ROUNDS, TURNS_A_ROUND, LONGEST_ROUND_MS = 20, 6, 400
CLIENTS, LOAD_ROUNDS, LOAD_SECONDS = 8, 5, 2
PAUSE_SECONDS = 0.002
OTHERS = PEERS | {"Minimal": Minimal}
DEFAULT, OFF = "chatsvc", "chatsvc, summary and recall off"


def latencies(contenders, cases, settle=lambda: None):
    """The median time for each contender and case. A case is a number of earlier turns, and whether to stream."""

    def for_each_round(contender, length):
        if length > USUAL_LENGTH:
            return [contender.session(length)] * ROUNDS
        # A short session is new in each round, or the turns being timed would outnumber its earlier ones.
        return [contender.session(length) for _ in range(ROUNDS)]

    sessions = {(name, *case): for_each_round(it, case[0]) for case in cases for name, it in contenders.items()}
    settle()
    samples = defaultdict(list)
    for round_number in range(ROUNDS):
        for name, length, stream in random.Random(round_number).sample(list(sessions), len(sessions)):
            session = sessions[name, length, stream][round_number]
            with contenders[name].connected(stream=stream) as take_turn:
                # The first turn warms the connection and the worker that it reached, and is not counted.
                times = [contenders[name].timed(take_turn, session) for _ in range(2)]
                while len(times) <= TURNS_A_ROUND and sum(times) < LONGEST_ROUND_MS:
                    times.append(contenders[name].timed(take_turn, session))
            samples[name, length, stream] += times[1:]
    return {key: median(times) for key, times in samples.items()}


def throughputs(stack, contenders, *, stream=False, history_tokens=None):
    """For each contender, its turns per second, and the milliseconds of CPU that a turn takes in each process.

    With `history_tokens`, each round has new sessions of that size, since a large window goes on growing.
    """

    def client(contender, user, session):
        turns, until = 0, time.perf_counter() + LOAD_SECONDS
        with contender.connected(user, stream=stream) as take_turn:
            while time.perf_counter() < until:
                contender.timed(take_turn, session)
                turns += 1
        return turns

    def warm_session(contender, length, user):
        with contender.connected(user, stream=stream) as take_turn:
            contender.timed(take_turn, session := contender.session(length, user))
        contender.wait_for_jobs()
        return session

    def cpu(contender):
        servers = {
            "service": contender,
            "PostgreSQL": stack.postgresql,
            "Redis": stack.redis_server,
            "model": stack.model,
        }
        return Counter({name: cpu_seconds(it.process) for name, it in servers.items()}, clients=time.process_time())

    users = [f"user{number}" for number in range(CLIENTS)]
    sessions, rounds = {}, defaultdict(list)
    with ThreadPoolExecutor(CLIENTS) as pool:
        for _ in range(1 + LOAD_ROUNDS):
            for name, contender in contenders.items():
                if history_tokens or name not in sessions:
                    length = workload.turns_of(history_tokens) if history_tokens else USUAL_LENGTH
                    sessions[name] = [warm_session(contender, length, user) for user in users]
                turns, before = [], cpu(contender)
                took = milliseconds(turns.extend, pool.map(partial(client, contender), users, sessions[name]))
                took += milliseconds(contender.wait_for_jobs)
                used = {process: 1000 * (now - before[process]) / sum(turns) for process, now in cpu(contender).items()}
                rounds[name].append({"turns/s": 1000 * sum(turns) / took} | used)
    return {name: {key: median(it[key] for it in found[1:]) for key in found[0]} for name, found in rounds.items()}


def settle(stack, node, *database_urls):
    """Seeding leaves summaries to make and tables to analyse, which would fall on whoever is timed next."""
    for session in node.api.all("sessions"):
        node.api.post(f"sessions/{session['id']}/turns", message=workload.MESSAGES[0])
    Ours(node).wait_for_jobs()
    for url in (stack.base["database_url"], *database_urls):
        stack.postgresql.query("VACUUM ANALYZE", url)
    stack.postgresql.query("CHECKPOINT")


def report_latencies(contenders, times):
    floor = median(times["floor", length, False] for length in LENGTHS)
    rows = []
    for name in contenders:
        whole = [times[name, length, False] for length in LENGTHS]
        growth = whole[-1] / times[name, USUAL_LENGTH, False]
        rows.append([name, *whole, median(whole) / floor, growth, times[name, USUAL_LENGTH, True]])
    head = ["", *LENGTHS, "× floor", "10,000 ÷ 100", "streamed, at 100"]
    table(f"Median ms per turn by earlier turns, on {workload.NAME}", head, rows)


def report_throughputs(title, results):
    best = max(it["turns/s"] for name, it in results.items() if name in PEERS and name != "LangChain")
    rows = [(name, it["turns/s"] / best, *it.values()) for name, it in results.items()]
    table(
        f"{title}, on {workload.NAME}: turns per second, and ms of CPU per turn",
        ["", "× fastest SQL peer", *results[DEFAULT]],
        rows,
    )


def plain_turns():
    with rig() as stack:
        urls = stack.postgresql.new_database(), stack.base["redis_url"], stack.model.url
        defaults, bare = stack.node(workers=WORKERS), stack.node(workers=WORKERS, profile=BARE, **stack.own_stores(1))
        served = {DEFAULT: Ours(defaults), OFF: Ours(bare)}
        served |= {name: stack.cleanup.enter_context(Theirs(peer, urls)) for name, peer in OTHERS.items()}
        cold = Ours(defaults, lambda session: stack.redis_server.client.delete(f"chatsvc:{{{session}}}:window"))
        contenders = {"floor": Bare(Floor(*urls)), **served, "chatsvc, nothing in Redis": cold}
        cases = [*((length, False) for length in LENGTHS), (USUAL_LENGTH, True)]
        others = urls[0], bare.settings["database_url"]
        report_latencies(contenders, latencies(contenders, cases, lambda: settle(stack, defaults, *others)))
        report_throughputs("Whole replies", throughputs(stack, served))
        report_throughputs("Streamed replies", throughputs(stack, served, stream=True))
        with Line(stack.model.port) as model:
            model.post("/pause", {"seconds": PAUSE_SECONDS})
            report_throughputs("Streamed token by token", throughputs(stack, served, stream=True))


def large_window():
    with rig() as stack:
        arguments = stack.postgresql.new_database(), stack.base["redis_url"], stack.model.url, LARGE_BUDGET
        served = {DEFAULT: Ours(stack.node(workers=WORKERS, model=LARGE_MODEL))}
        served |= {name: stack.cleanup.enter_context(Theirs(peer, arguments)) for name, peer in OTHERS.items()}
        for title, stream in (("whole replies", False), ("streamed", True)):
            results = throughputs(stack, served, stream=stream, history_tokens=30_000)
            report_throughputs(f"30,000 tokens of history, {title}", results)
        ours = {DEFAULT: served[DEFAULT]}
        rows = [(it, *throughputs(stack, ours, history_tokens=it)[DEFAULT].values()) for it in (3000, 60_000)]
        table("chatsvc by the tokens in its window", ["", *results[DEFAULT]], rows)


def turns_with_a_tool():
    """These have servers of their own, as all the contenders' pools together would exceed PostgreSQL's connections."""
    with rig() as stack:
        urls = stack.postgresql.new_database(), stack.base["redis_url"], stack.model.url
        tools = {"look_up": TOOL | {"url": stack.model.url.replace("/v1", "/tool")}}
        node = stack.node(workers=WORKERS, tools=tools, profile={"tools": list(tools)})
        callers = {name: stack.cleanup.enter_context(Theirs(peer, urls)) for name, peer in TOOL_PEERS.items()}
        callers = {DEFAULT: Ours(node), **callers}
        times = latencies(callers, [(USUAL_LENGTH, False)], lambda: settle(stack, node, urls[0]))
        rates = throughputs(stack, callers)
        rows = [(name, times[name, USUAL_LENGTH, False], *it.values()) for name, it in rates.items()]
        table("One tool call in each turn", ["", "median ms", *rates[DEFAULT]], rows)


if __name__ == "__main__":
    PARTS = {"plain": plain_turns, "large": large_window, "tool": turns_with_a_tool}
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
