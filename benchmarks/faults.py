"""The fault test at length, beginning on the last release. Usage: faults.py [TURNS [ROUNDS [SEED]]]."""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.rig import rig, table
from tests.faults.checker import busy_seconds, violations
from tests.faults.deployment import Deployment
from tests.faults.storm import Storm
from tests.releases.record import install
from tests.support.api import states
from tests.support.model import ScriptedModel
from tests.support.receiver import Receiver
from tests.support.shop import Shop

RELEASE = "4ed48d2"
TALKERS, CUSTOMERS, CLAIMANTS, TURNS_ON_THE_RELEASE = 24, 2, 2, 2000
REAL_CLIENTS = ("openai", "ai, chat", "langchain.js")


def main(turns=100_000, rounds=22, seed=2):
    with rig(postgresql=False) as stack, tempfile.TemporaryDirectory() as scratch:
        model, shop, receiver = map(stack.cleanup.enter_context, (ScriptedModel(), Shop(), Receiver()))
        stack.base["models"]["default"]["base_url"] = model.url
        deployment = Deployment(stack, model, shop, receiver, seed, install(RELEASE, Path(scratch)) / "chatsvc")
        # If a client gives up, these say why. The nodes' logs go with the nodes.
        stack.cleanup.callback(lambda: print(*deployment.crashes[:5], sep="\n", file=sys.stderr))
        storm = Storm(
            [node.api for node in deployment.nodes], model, shop, receiver, seed, rest_seconds=5, has_large_window=True
        )
        storm.run(
            TALKERS,
            CUSTOMERS,
            deployment.faults(rounds),
            turns,
            (min(TURNS_ON_THE_RELEASE, turns // 10), deployment.upgrade),
            REAL_CLIENTS,
            CLAIMANTS,
            sync=deployment.sync,
            spenders=1,
        )
        deployment.wait_for_workers()
        found, stored = (
            list(violations(storm)),
            [turn for chat in storm.acknowledged for turn in chat.turns() if not turn["imported"]],
        )
        crashes = deployment.crashes
    figures = {
        "acknowledged turns": storm.turns,
        "faults": dict(Counter(storm.faults)),
        "failed and retried": dict(Counter(turn["error"]["code"] for turn in stored if turn["error"])),
        "longest busy, s": max(busy_seconds(storm, it) for it in stored if not states(it)),
        "calls that the tools received": len(shop.calls),
        "calls by state": dict(Counter(state for turn in stored for state in states(turn))),
        "queued messages": sum(len(it.queued) for it in storm.customers),
        "files": sum(len(it.files) for it in storm.customers),
        "hand-overs": sum(len(it.for_staff) for it in storm.customers),
        "prompts checked after a removal": sum(len(it.after) for it in storm.removers),
        "answers that real clients lost": sum(it.lost_answers for it in storm.retriers),
        "turns whose window had been trimmed": sum(bool(it["omitted"] and it["omitted"]["turns"]) for it in stored),
        "races for approvals": dict(Counter(claim.race for it in storm.claimants for claim in it.claims)),
        "syncs, and questions about them": [(len(it.synced), len(it.answers)) for it in storm.librarians],
        "budgets spent": sum(len(it.chats) for it in storm.spenders),
        "answers in overloads": dict(Counter(storm.crowd.values())),
        "events received, with repeats": len(storm.events),
        "violations": dict(Counter(kind for kind, _ in found)),
        "crashes": len(crashes),
    }
    table("Faults", ["", "result"], figures.items())
    sys.exit("\n".join(str(it)[:2000] for it in found[:20]) or bool(crashes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
