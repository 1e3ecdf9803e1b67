"""What the digest and the larger recall add to a turn's CPU time, in conversations that have outgrown the window."""

import argparse
import random
from functools import partial
from itertools import chain, cycle, islice

import psycopg

from benchmarks import dialogues
from benchmarks.rig import REPLY_TOKENS, Line, cpu_seconds, rig, table
from benchmarks.text import words
from tests.support.model import ScriptedModel, says
from tests.support.servers import eventually

# Each window has the settings that take the digest and the larger recall away.
WINDOWS = {
    16_000 + REPLY_TOKENS: {"digest_tokens": 0, "recall_tokens": 2000},
    128_000: {"digest_tokens": 0, "recall_tokens": 3500},
}
EARLIER_CHARS = 500_000
ROUNDS, TURNS_A_ROUND = 12, 20


class Case:
    """One session on a node and stores of its own. The model gives the recorded replies."""

    def __init__(self, stack, model, node, earlier, later):
        self.model, self.node, self.turns, self.seconds = model, node, cycle(later), []
        self.processes = node.process, stack.postgresql.process, stack.redis_server.process
        self.database = stack.cleanup.enter_context(psycopg.connect(node.settings["database_url"], autocommit=True))
        self.path = f"/api/v1/{node.api.session().add(*earlier).path}/turns"
        self.take_turns()

    def take_turns(self):
        before = sum(map(cpu_seconds, self.processes))
        with Line(self.node.port) as line:
            for message, reply in islice(self.turns, TURNS_A_ROUND):
                self.model.default = partial(answer, reply)
                line.post(self.path, {"message": message})
                self.model.requests.clear()
        eventually(lambda: not self.database.execute("SELECT 1 FROM jobs WHERE kind = 'summary'").fetchall())
        self.seconds.append(sum(map(cpu_seconds, self.processes)) - before)


def answer(reply, wire):
    says(words(200, 0) if wire.asks_for_summary else reply)(wire)


def workloads(options):
    """Yields a name, the turns that a session begins with, and those that it goes on with."""
    locomo = dialogues.locomo(options.locomo)
    for name, listed in [("LoCoMo", locomo), ("BEAM", dialogues.beam(options.beam)[2:])]:
        turns = cycle([(it["message"], it["reply"]) for it in chain(*(each.turns for each in listed))])
        earlier, chars = [], 0
        while chars < EARLIER_CHARS:
            earlier.append(next(turns))
            chars += sum(map(len, earlier[-1]))
        yield name, earlier, (later := list(islice(turns, (ROUNDS + 1) * TURNS_A_ROUND)))
        if name == "LoCoMo":
            asked = (question for question, _ in chain(*(it.questions for it in locomo)))
            yield "LoCoMo's questions", earlier, [(q, reply) for q, (_, reply) in zip(asked, later, strict=False)]


def measure(stack, model, options):
    for window, without in WINDOWS.items():
        wired = {"base_url": model.url, "context_tokens": window}
        nodes = [
            stack.node(workers=1, model=wired, profile=profile, **stack.own_stores(number))
            for number, profile in enumerate([{}, without])
        ]
        for name, earlier, later in workloads(options):
            cases = [Case(stack, model, node, earlier, later) for node in nodes]
            for number in range(ROUNDS):
                for case in random.Random(number).sample(cases, len(cases)):
                    case.take_turns()
            ours, other = (1000 * sum(it.seconds[1:]) / (ROUNDS * TURNS_A_ROUND) for it in cases)
            yield f"{window:,}", name, ours, other, ours / other
        for node in nodes:
            node.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--locomo", required=True, help="LoCoMo's JSON file")
    parser.add_argument("--beam", required=True, help="BEAM's folder chats/100K")
    with rig() as stack, ScriptedModel() as model:
        head = ["window", "text", "ms", "without, ms", "ratio"]
        table("CPU for a turn, in the service and its stores", head, measure(stack, model, parser.parse_args()))


if __name__ == "__main__":
    main()
