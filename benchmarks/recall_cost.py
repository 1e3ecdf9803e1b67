"""What summary and recall add to a turn's time, on real text, and what the indexes take.

Usage: recall_cost.py LOCOMO
"""

import random
import sys
import time
from collections import defaultdict
from itertools import cycle, islice
from statistics import mean, median

from benchmarks import dialogues
from benchmarks.rig import BARE, Line, milliseconds, rig, table
from tests.support.api import Chat

LENGTHS = (100, 1000, 10_000)
SESSIONS, TURNS_A_SESSION = 1000, 10
ROUNDS, TURNS_A_ROUND = 25, 8


class Case:
    """One session on one node. It is sent the dialogues' messages, or the questions about them."""

    def __init__(self, node, user, session_id, texts):
        self.node, self.user, self.session_id, self.texts = node, user, session_id, cycle(texts)
        self.times, self.numbers = [], []

    def take_turns(self):
        with Line(self.node.port, self.user) as line:
            for text in islice(self.texts, TURNS_A_ROUND):
                self.times.append(milliseconds(self._say, line, text))

    def _say(self, line, text):
        self.numbers.append(line.post(f"/api/v1/sessions/{self.session_id}/turns", {"message": text})["number"])

    def share_that_recalled(self):
        chat = Chat(self.node.api.signed_in(self.user, "developer"), self.session_id)
        return 100 * mean(bool(chat.prompt(number)["passages"]) for number in self.numbers[::4])


def seed(node, user, turns):
    return node.api.signed_in(user, "developer").session().add(*turns).id


def wait_for_summaries(stack, nodes):
    made = None
    while made != (made := sum(node.api.metric("chatsvc_summaries_total") for node in nodes)):
        time.sleep(1)
    stack.postgresql.query("VACUUM ANALYZE", stack.base["database_url"])


def bytes_per_turn(stack):
    query = "SELECT pg_total_relation_size('{}') / (SELECT count(*) FROM turns)"
    names = ("turns", "search_index", "passages")
    return [(it, int(stack.postgresql.query(query.format(it), stack.base["database_url"])[0][0])) for it in names]


def main(path):
    listed = dialogues.locomo(path)
    turns = [(it["message"], it["reply"]) for dialogue in listed for it in dialogue.turns]
    kinds = {
        "messages": [message for message, _ in turns[100:]],
        "questions": [question for question, _ in listed[0].questions],
    }
    with rig() as stack:
        bare, defaults = stack.node(workers=1, profile=BARE), stack.node(workers=1)
        across = stack.node(workers=1, profile={"recall_scope": "user"})
        cases = defaultdict(dict)
        for kind, texts in kinds.items():
            for name, node, length in [("bare", bare, 100), *((n, defaults, n) for n in LENGTHS)]:
                cases[kind][name] = Case(node, "alice", seed(node, "alice", [*islice(cycle(turns), length)]), texts)
            source = cycle(turns)
            ids = [seed(across, kind, [*islice(source, TURNS_A_SESSION)]) for _ in range(SESSIONS)]
            cases[kind][f"{SESSIONS} sessions"] = Case(across, kind, ids[-1], texts)
        sizes = bytes_per_turn(stack)
        every = [case for of_kind in cases.values() for case in of_kind.values()]
        for case in every:
            case.take_turns()
        wait_for_summaries(stack, [defaults, across])
        for number in range(ROUNDS):
            for case in random.Random(number).sample(every, len(every)):
                case.take_turns()
        for kind, of_kind in cases.items():
            times = {name: median(case.times[TURNS_A_ROUND:]) for name, case in of_kind.items()}
            ratios = {name: (it, it / times["bare"], it / times[LENGTHS[0]]) for name, it in times.items()}
            rows = [(name, *ratios[name], it.times[0], it.share_that_recalled()) for name, it in of_kind.items()]
            head = ["earlier turns", "median ms", "× bare", f"× {LENGTHS[0]} turns", "first turn, ms", "recalled, %"]
            table(f"Turns whose text is LoCoMo's {kind}", head, rows)
    table("Bytes per turn in PostgreSQL", ["table", "bytes"], sizes)


if __name__ == "__main__":
    main(*sys.argv[1:])
