"""What is said in the speed benchmarks: LoCoMo's dialogues if the variable LOCOMO names their file, or else filler.

LoCoMo's replies are much shorter than an assistant's. So each reply is the next 150 words and marks of the dialogue.
"""

import os
import re
from functools import cache
from itertools import accumulate, chain, cycle, islice

from benchmarks import dialogues, text
from benchmarks.text import TOKENS_OUT

NAME = "LoCoMo" if os.environ.get("LOCOMO") else "filler"


def tokens(reply):
    return re.findall(r"\s*(?:\w+|\S)", reply)


def _real_turns(path):
    turns = [turn for dialogue in dialogues.locomo(path) for turn in dialogue.turns]
    lines = [tokens(f" {turn[side]}") for turn in turns for side in ("message", "reply")]
    for number, turn in enumerate(turns):
        following = chain.from_iterable(islice(cycle(lines), 2 * number + 1, None))
        yield turn["message"], "".join(islice(following, TOKENS_OUT)).strip()


TURNS = text.past(997) if NAME == "filler" else list(_real_turns(os.environ["LOCOMO"]))
MESSAGES = [message for message, _ in TURNS]


@cache
def past(turns):
    return list(islice(cycle(TURNS), turns))


def turns_of(size):
    """How many of the turns it takes to make a history of this many tokens, with 12 for the markers of each."""
    sizes = accumulate(len(tokens(message)) + len(tokens(reply)) + 12 for message, reply in cycle(TURNS))
    return next(count for count, total in enumerate(sizes, 1) if total >= size)
