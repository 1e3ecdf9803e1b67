"""Seeded filler of a known size: each of these words is one token in the usual vocabularies."""

import random
from functools import cache

WORDS = """time year people way day man thing woman life child world school state family student group country problem
hand part place case week company system program question work government number night point home water room mother
area money story fact month lot right study book eye job word business issue side kind head house service friend
father power hour game line end member law car city community name president team minute idea kid body information
back parent face others level office door health person art war history party result change morning reason research
girl guy moment air teacher force education foot boy age policy process music market sense nation plan college
interest death experience effect use class control care field development role effort rate heart drug show leader
light voice wife police mind price report decision son view relationship town road arm difference value building
action model season society tax director position player record paper space ground form event official matter center
couple site project activity star table need court oil situation cost industry figure street image phone data picture
practice piece land product doctor wall patient worker news test movie north love support technology step baby
computer type attention film tree source organization hair window evidence population truth song""".split()  # noqa: SIM905
_ZIPF = [1 / rank for rank in range(1, len(WORDS) + 1)]
TOKENS_IN, TOKENS_OUT = 40, 150


def words(size, seed):
    return " ".join(random.Random(seed).choices(WORDS, _ZIPF, k=size))


def message(number):
    return words(TOKENS_IN, f"message {number}")


@cache
def past(turns):
    return [(message(-number), words(TOKENS_OUT, number)) for number in range(1, turns + 1)]
