"""Takes refusals out of earlier replies, because a model that sees its own refusals repeats them.

Past prompts are rebuilt with these functions, so their results must never change.
"""

import re
from collections.abc import Sequence

_CJK = r"[\u3040-\u9fff\uac00-\ud7af]"
_CLAUSE_END = re.compile(
    rf"""(?!,(?:[^,.;!?\n]{{1,24}},){{0,8}}\ n?or\ )  # not a comma in a list that ends with "or"
    (?: [,.;:!?]{{1,8}}(?=\s|\Z|{_CJK})               # ASCII punctuation, unless it is inside a word or a number
      | (?<={_CJK})[,.;!?]+
      | [，。；：！？—]+ | \ [-–]+\  | \n | \Z
    )\s*""",
    re.VERBOSE,
)
MAX_REFUSALS = 8


def without_refusals(reply: str, patterns: Sequence[str]) -> str:
    """The reply without each clause that matches one of `patterns`. Anything else, such as a question, stays."""
    spans = _refusal_spans(reply, patterns)
    for start, end in reversed(spans):
        reply = reply[:start] + reply[end:]
    return reply.strip() if spans else reply


def blank_refusals(reply: str, patterns: Sequence[str]) -> str:
    """The reply with spaces in place of those clauses, so that the rest keeps its offsets."""
    for start, end in _refusal_spans(reply, patterns):
        reply = reply[:start] + " " * (end - start) + reply[end:]
    return reply


def _refusal_spans(reply: str, patterns: Sequence[str]) -> list[tuple[int, int]]:
    spans, done = list[tuple[int, int]](), 0
    # After a refusal, the rest is searched as a text of its own, so that a pattern with `^` can match again.
    while len(spans) < MAX_REFUSALS and (rest := reply[done:]):
        if not (matches := [found.span() for pattern in patterns if (found := re.search(pattern, rest))]):
            break
        first, last = min(matches)
        start = max((it.end() for it in _CLAUSE_END.finditer(rest, 0, first + 1) if it.end() <= first), default=0)
        ending = _CLAUSE_END.search(rest, max(first, last - 1))
        assert ending
        spans.append((done + start, done + ending.end()))
        done += ending.end()
    return spans
