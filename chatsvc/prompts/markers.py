"""Keeps text from spelling a role marker or a control token."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

# In chat mode the server's tokens are unknown, so the shapes that model families use are always defused,
# together with the fences that our own prompts use. Each entry is a first character and what follows it.
_COMMON = {
    "<": [
        r"[|｜][^\s|｜<>]{1,64}[|｜]?>",
        r"[a-z_]{1,32}\|>",
        r"/?(?:s|think|tool_call|tool_response|user_input|earlier_turns|conversation_notes)>",
        r"(?:bos|eos|pad|unk|sep|eod|sop|(?:start|end)_of_[a-z]{1,16}|unused\d{1,5}|SPECIAL_\d{1,5})>",
        r"</?SYS>>",
    ],
    "[": [r"/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS|THINK|gMASK|control_\d{1,5})\]"],
}


@lru_cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


def marker_pattern(markers: Iterable[str] = ()) -> str:
    """A regular expression for the first character of each of `markers`, and of every common control token."""
    common = _pattern(_COMMON)
    rests = defaultdict(list, {first: list(tails) for first, tails in _COMMON.items()})
    for marker in sorted(set(markers)):
        if len(marker) > 1 and marker.strip() and not re.match(common, marker):
            rests[marker[0]].append(re.escape(marker[1:]))
    return _pattern(rests)


def defuse(text: str, pattern: str) -> str:
    """Breaks each marker with a space, and quotes a line that starts like a role.

    Nothing is removed, so nested markers cannot close up into a new one, and no invisible character is used,
    which a tokenizer might drop.
    """
    # Wherever the text goes, it may stand at the start of a line.
    return _compiled(pattern).sub(_broken, f"\n{text}")[1:]


def _broken(first: re.Match[str]) -> str:
    return "\n> " if first[0] == "\n" else f"{first[0]} "


def _pattern(rests: dict[str, list[str]]) -> str:
    return "|".join(f"{re.escape(first)}(?={'|'.join(tails)})" for first, tails in rests.items())
