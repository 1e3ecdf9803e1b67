"""The fault test, at length."""

import sys
from collections import Counter

from benchmarks.rig import rig, table
from tests.faults.checker import busy_seconds, violations
from tests.faults.storm import PROFILE, Storm, all_faults
from tests.support.api import states
from tests.support.model import ScriptedModel
from tests.support.shop import Shop

CLIENTS, TURNS, ROUNDS = 16, 20_000, 15


def main(seed=2):
    with rig() as stack, ScriptedModel() as model, Shop() as shop:
        nodes = [
            stack.node(profile=PROFILE, workers=1, model={"base_url": model.url}, tools=shop.tools) for _ in range(2)
        ]
        storm = Storm([node.api for node in nodes], model, shop, seed)
        storm.run(CLIENTS, all_faults(nodes, stack.postgresql, stack.redis_server, ROUNDS, seed), TURNS)
        for node in nodes:
            node.wait_for_workers()
        found, turns = list(violations(storm)), [turn for chat in storm.acknowledged for turn in chat.turns()]
        crashes = [line for node in nodes for line in node.log.splitlines() if '"stack"' in line]
    failures = Counter(turn["error"]["code"] for turn in turns if turn["error"])
    row = [
        storm.turns,
        len(storm.faults),
        dict(failures),
        max(busy_seconds(it) for it in turns if not states(it)),
        len(found),
        len(crashes),
    ]
    table("Faults", ["acknowledged", "faults", "failed and retried", "longest busy, s", "violations", "crashes"], [row])
    ended = Counter(state for turn in turns for state in states(turn))
    table("Tool calls", ["received by the tools", *ended], [[len(shop.calls), *ended.values()]])
    sys.exit("\n".join(map(str, [*found, *crashes][:10])) or 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
