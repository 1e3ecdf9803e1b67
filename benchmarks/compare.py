"""The working tree's speed against an earlier commit's, interleaved in one run. Usage: compare.py COMMIT."""

import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.rig import BARE, rig, table
from benchmarks.speed import WORKERS, Ours, throughputs
from tests.releases.record import install
from tests.support.node import Node

ROUNDS, TURNS_A_ROUND, EARLIER_TURNS = 40, 10, 100
PROFILES = {"default settings": {}, "summary and recall off": BARE}


def latencies(contenders):
    sessions = {name: it.session(EARLIER_TURNS) for name, it in contenders.items()}
    samples = defaultdict(list)
    for round_number in range(ROUNDS):
        for name in random.Random(round_number).sample(list(contenders), len(contenders)):
            with contenders[name].connected() as take_turn:
                # The first turn warms the connection, and is not counted.
                samples[name] += [contenders[name].timed(take_turn, sessions[name]) for _ in range(TURNS_A_ROUND)][1:]
    return {name: median(times) for name, times in samples.items()}


def main(commit):
    with rig() as stack, tempfile.TemporaryDirectory() as scratch:
        earlier = [install(commit, Path(scratch)) / "chatsvc", "serve"]
        contenders = {}
        for name, profile in PROFILES.items():
            # Each has a database and a Redis database of its own, since their formats may differ.
            for version, options in [("before", {"command": earlier, "PYTHONPATH": ""}), ("after", {})]:
                redis_url = f"{stack.base['redis_url'].removesuffix('/0')}/{len(contenders)}"
                stores = {"database_url": stack.postgresql.new_database(), "redis_url": redis_url}
                node = Node(stack.settings(workers=WORKERS, profile=profile, **stores), **options)
                contenders[name, version] = Ours(stack.cleanup.enter_context(node))
        for title, results in [("Median ms per turn", latencies(contenders)), ("Turns/s", throughputs(contenders))]:
            pairs = {name: (results[name, "before"], results[name, "after"]) for name in PROFILES}
            rows = [(name, before, after, after / before) for name, (before, after) in pairs.items()]
            table(title, ["", commit, "working tree", "ratio"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
