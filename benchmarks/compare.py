"""The working tree's speed against an earlier commit's, interleaved in one run. Usage: compare.py COMMIT."""

import sys
import tempfile
from pathlib import Path

from benchmarks.contenders import WORKERS, Ours
from benchmarks.rig import BARE, rig, table
from benchmarks.speed import USUAL_LENGTH, latencies, throughputs
from tests.releases.record import install
from tests.support.node import Node

PROFILES = {"default settings": {}, "summary and recall off": BARE}


def main(commit):
    with rig() as stack, tempfile.TemporaryDirectory() as scratch:
        earlier = [install(commit, Path(scratch)) / "chatsvc", "serve"]
        contenders = {}
        for name, profile in PROFILES.items():
            for version, options in [("before", {"command": earlier, "PYTHONPATH": ""}), ("after", {})]:
                stores = stack.own_stores(len(contenders))  # their formats may differ
                node = Node(stack.settings(workers=WORKERS, profile=profile, **stores), **options)
                contenders[name, version] = Ours(stack.cleanup.enter_context(node))
        times = {key[0]: it for key, it in latencies(contenders, [(USUAL_LENGTH, False)]).items()}
        rates = {name: it["turns/s"] for name, it in throughputs(stack, contenders).items()}
        for title, results in [("Median ms per turn", times), ("Turns/s", rates)]:
            pairs = {name: (results[name, "before"], results[name, "after"]) for name in PROFILES}
            rows = [(name, before, after, after / before) for name, (before, after) in pairs.items()]
            table(title, ["", commit, "working tree", "ratio"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
