"""Escapes role markers and control tokens in untrusted text, so that it cannot pose as part of the template."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

# Each entry is a first character, with patterns for what may follow it.
_OWN_TAGS = {"<": [r"/?(?:user_input|earlier_turns|conversation_notes)>"]}
# The markers of the common model families. They are escaped unless the model's own tokens are known.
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


def marker_pattern(markers: Iterable[str] = (), added_tokens: Iterable[str] | None = None) -> str:
    """A regular expression that matches the first character of each marker to escape.

    Those are `markers`, chatsvc's own tags, and the common markers that are among the model's `added_tokens`. If those
    are not known, all the common markers are escaped.
    """
    base = _COMMON if added_tokens is None else _OWN_TAGS
    common, covered = _compiled(_pattern(_COMMON)), _compiled(_pattern(base))
    rests = defaultdict(list, {first: list(tails) for first, tails in base.items()})
    for marker in sorted({*markers, *filter(common.match, added_tokens or ())}):
        if len(marker) > 1 and marker.strip() and not covered.match(marker):
            rests[marker[0]].append(re.escape(marker[1:]))
    return _pattern(rests)


def escape_markers(text: str, pattern: str) -> str:
    """Put a space inside each marker, and quote each line that starts like a role.

    Nothing is removed, because the text around a removed marker could form a new one. No invisible character is used,
    because a tokenizer might drop it.
    """
    # The text may be placed at the start of a line, so it is matched as if it were.
    return _compiled(pattern).sub(_escape_match, f"\n{text}")[1:]


def _escape_match(first: re.Match[str]) -> str:
    return "\n> " if first[0] == "\n" else f"{first[0]} "


def _pattern(rests: dict[str, list[str]]) -> str:
    return "|".join(f"{re.escape(first)}(?={'|'.join(tails)})" for first, tails in rests.items())
