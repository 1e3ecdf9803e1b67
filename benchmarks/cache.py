"""What real conversations cost under a provider's prompt cache, beside a program that resends everything."""

import argparse
import random
import sqlite3
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain, cycle, takewhile
from pathlib import Path
from statistics import mean

import tiktoken

from benchmarks import dialogues
from benchmarks.rig import rig, table
from benchmarks.text import words
from tests.releases.record import install
from tests.support import messages_model
from tests.support.caches import AutomaticCache, Block, MarkedCache, blocks_of
from tests.support.model import ScriptedModel, says
from tests.support.node import Node
from tests.support.servers import eventually

WINDOW = 128_000
RELEASE = "4ed48d2"
EXPIRED_SHARE = 0.1
LENGTHS, LONG = (30_000, 100_000), 500_000
CACHES = {"automatic": AutomaticCache, "marked": MarkedCache}


@lru_cache(maxsize=20_000)
def count(text):
    return len(tiktoken.get_encoding("cl100k_base").encode(text, disallowed_special=()))


@dataclass(frozen=True)
class Played:
    """One turn: the conversation's tokens after it, and its requests, each as its blocks and its reply's tokens."""

    length: int
    requests: list[tuple[list[Block], int]]  # the turn's own, and then those for any summary


def lengths(turns):
    return accumulate(count(message) + count(reply) for message, reply in turns)


def resending(turns):
    """The plain program. It has a window of any size, and marks the end of each prompt, which the next one repeats."""
    messages, played = [{"role": "system", "content": "You are a helpful assistant."}], []
    for length, (message, reply) in zip(lengths(turns), turns, strict=True):
        messages.append({"role": "user", "content": message})
        played.append(Played(length, [(blocks_of({"messages": messages}, count), count(reply))]))
        messages.append({"role": "assistant", "content": reply})
    return played


def through_chatsvc(stack, conversations, model_settings, **node_options):
    """Each message waits for any summary, as a person's would. A summary is as long as it was asked to be."""
    reply, requests, played = None, [], []

    def answer(wire):
        limit = wire.last_message.rpartition("one paragraph of at most ")[2].split()[0] if wire.asks_for_summary else 0
        text = words(int(limit), len(requests)) if limit else reply
        requests.append((blocks_of(wire.body, count), count(text)))
        model.requests.clear()
        (messages_model.says if wire.path.endswith("/messages") else says)(text)(wire)

    with ScriptedModel() as model, tempfile.TemporaryDirectory() as data_dir, ExitStack() as cleanup:
        model.default = answer
        model.documents["/v1/models"] = {"data": [{"id": "0", "max_model_len": WINDOW}]}
        settings = stack.settings(model={"base_url": model.url, "context_tokens": None} | model_settings)
        node = cleanup.enter_context(Node(settings | {"data_dir": data_dir}, **node_options))
        database = cleanup.enter_context(closing(sqlite3.connect(Path(data_dir, "chatsvc.db"))))
        for turns in conversations:
            chat = node.api.session()
            played.append([])
            for length, turn in zip(lengths(turns), turns, strict=True):
                message, reply = turn
                before = len(requests)
                chat.say(message)
                eventually(lambda: not database.execute("SELECT 1 FROM jobs").fetchall(), 120)
                played[-1].append(Played(length, requests[before:]))
    return played


def charges(played, cache_type, expired_share):
    """Each turn's length, and the charges for its requests. The same turns find the cache expired for everyone."""
    cache, chance = cache_type(), random.Random(len(played))
    for turn in played:
        cache = cache_type() if chance.random() < expired_share else cache
        yield turn.length, [cache.charge(*request) for request in turn.requests]


def bill(charged, most):
    return sum(it.cost for length, turn in charged if length <= most for it in turn)


def figures(played, plain, cache_type, expired_share):
    """The cached shares, the bills against the plain program's, and how the long conversation's bill grows."""
    ours, theirs = (
        {name: [list(charges(it, cache_type, expired_share)) for it in each] for name, each in who.items()}
        for who in (played, plain)
    )
    for name in ("BEAM", "LoCoMo"):
        every = [it for charged in ours[name] for _, turn in charged for it in turn]
        yield 100 * sum(it.read for it in every) / sum(it.prompt for it in every)
    for most in LENGTHS:
        yield sum(bill(it, most) for it in ours["BEAM"]) / sum(bill(it, most) for it in theirs["BEAM"])
    [long] = ours["long"]
    late, early = (
        mean(sum(it.cost for it in turn) for length, turn in long if least < length <= most)
        for least, most in [(LONG / 2, LONG), (100_000, LONG / 2)]
    )
    yield late / early


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--locomo", required=True, help="LoCoMo's JSON file")
    parser.add_argument("--beam", required=True, help="BEAM's folder chats/100K")
    parser.add_argument("--no-release", action="store_true", help="leave out version 0.2.0, which takes the longest")
    options = parser.parse_args()
    with rig(postgresql=False) as stack, tempfile.TemporaryDirectory() as scratch:
        sets = {
            name: [[(it["message"], it["reply"]) for it in each.turns] for each in read]
            for name, read in [("BEAM", dialogues.beam(options.beam)), ("LoCoMo", dialogues.locomo(options.locomo))]
        }
        joined = list(chain(*sets["BEAM"]))
        size = sum(1 for _ in takewhile(lambda length: length <= LONG, lengths(cycle(joined))))
        sets["long"] = [[joined[n % len(joined)] for n in range(size)]]

        def play(model_settings, **node_options):
            return {name: through_chatsvc(stack, it, model_settings, **node_options) for name, it in sets.items()}

        plain = {name: list(map(resending, it)) for name, it in sets.items()}
        # The marks change nothing else in a request, so one run serves both caches.
        contenders = {"chatsvc": play({"cache": "breakpoints"}), "Resending everything": plain}
        if not options.no_release:
            command = [install(RELEASE, Path(scratch)) / "chatsvc", "serve"]
            contenders["0.2.0"] = play({"context_tokens": WINDOW}, command=command, PYTHONPATH="")
        runs = [(name, played, cache) for cache in CACHES for name, played in contenders.items()]
        runs.append(("chatsvc, Messages API", play({"api": "anthropic"}), "marked"))
        head = ["", "cache", "cached on BEAM, %", "on LoCoMo, %", *(f"bill at {it:,}" for it in LENGTHS), "growth"]
        for title, expired in [("A warm cache", 0), ("A tenth of the turns find it expired", EXPIRED_SHARE)]:
            table(title, head, [(name, cache, *figures(it, plain, CACHES[cache], expired)) for name, it, cache in runs])


if __name__ == "__main__":
    main()
