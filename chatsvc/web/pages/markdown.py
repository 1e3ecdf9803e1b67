"""Renders replies from Markdown to HTML that is safe to put in a page.

HTML in a reply stays text. Images are not rendered, because loading one could send a conversation to its address.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.utils import OptionsDict, OptionsType

from chatsvc.concurrency import TimeSlice, cooperatively
from chatsvc.storage.search.words import UNSPACED
from chatsvc.web.pages.emphasis import read_stars
from chatsvc.web.pages.formulas import add_formulas
from chatsvc.web.pages.highlighting import highlight, load_lexer

# Each text has a time limit by its length, and so has the whole request. Ordinary Markdown is far faster.
BASE_SECONDS, REQUEST_SECONDS, SECONDS_PER_CHAR = 0.25, 1, 0.000015
MAX_LINK_CHARS = 8000
# A short text can describe a huge table, or use one long link many times.
MAX_ELEMENTS = 50_000
MAX_ATTRIBUTE_CHARS = 1_000_000
# The parser builds a table's row in one step, during which it can be neither paused nor stopped.
MAX_COLUMNS = 2000
_LINE_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
# It ends at any character that is not ASCII, since Chinese has no space after one.
_REST_OF_URL = re.compile(r"://[A-Za-z0-9](?:[\w.~:/?#@!$&+,;=%()'-]|\[\w*\]){0,2000}", re.ASCII)
_SAFE_LINK = re.compile(r"(https?|mailto):", re.IGNORECASE)


@dataclass(frozen=True)
class HtmlBlock:
    """A top-level block, such as a paragraph or a list. `line` is where it starts in the text, counted from 0."""

    line: int
    html: str


def render_markdown(texts: Sequence[str]) -> list[list[HtmlBlock] | None]:
    """Render each text as a list of blocks. A text that would take too much time or memory gives None."""
    results: list[list[HtmlBlock] | None] = []
    whole = _TimeLimit("".join(texts), REQUEST_SECONDS)
    for text in cooperatively(texts):
        try:
            results.append(_render(text) if whole.has_time_left() else None)
        except _TooExpensive:
            results.append(None)
    return results


class _TooExpensive(Exception):
    pass


class _TimeLimit:
    """If it runs out in the parsing, the text is not rendered. In the rendering, code and formulas are left plain."""

    def __init__(self, text: str, base_seconds: float = BASE_SECONDS) -> None:
        self._seconds = base_seconds + SECONDS_PER_CHAR * len(text)
        self._time_slice = TimeSlice()

    def has_time_left(self) -> bool:
        self._time_slice.pause_if_due()
        return self._time_slice.seconds_used <= self._seconds


def _render(text: str) -> list[HtmlBlock]:
    if any(line.count("|") > MAX_COLUMNS for line in text.split("\n")):
        raise _TooExpensive
    tokens = _parser.parse(text, {"has_time_left": _TimeLimit(text).has_time_left})
    links = [child for token in tokens for child in token.children or () if child.type == "link_open"]
    if sum(len(str(value)) for link in links for value in link.attrs.values()) > MAX_ATTRIBUTE_CHARS:
        raise _TooExpensive
    for link in links:
        link.attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
    for token in tokens:
        # The pages' Content-Security-Policy allows no `style` attribute, which is how table cells are aligned.
        if style := token.attrs.pop("style", None):
            token.attrs["class"] = str(style).replace("text-align:", "align-")
    starts = [(index, token.map[0]) for index, token in enumerate(tokens) if token.level == 0 and token.map]
    ends = [*(index for index, _ in starts[1:]), len(tokens)]
    for token in cooperatively(it for it in tokens if it.type == "fence" and it.info.strip()):
        load_lexer(token.info.split()[0])  # before the limit starts, since it is no fault of this text's
    limit = _TimeLimit(text)
    options = OptionsDict(cast(OptionsType, dict(_parser.options)))
    options["highlight"] = lambda code, language, _: highlight(code, language, limit.has_time_left)
    env = {"has_time_left": limit.has_time_left}
    return [
        HtmlBlock(line, _parser.renderer.render(tokens[start:end], options, env))
        for (start, line), end in cooperatively(zip(starts, ends, strict=False))
    ]


def _checkpoint(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that matches nothing. The parser tries it at every step, which is where the limits are enforced."""
    if not state.env["has_time_left"]() or len(state.tokens) > MAX_ELEMENTS:
        raise _TooExpensive
    return False


def _read_line_break(state: StateInline, silent: bool) -> bool:
    """This one tag is the only way to break a line in a table's cell."""
    if not (found := _LINE_BREAK.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("hardbreak", "br", 0)
    state.pos = found.end()
    return True


def _read_bare_url(state: StateInline, silent: bool) -> bool:
    """The parser stops at the colon, with the scheme in its pending text."""
    if silent or state.linkLevel or not (rest := _REST_OF_URL.match(state.src, state.pos, state.posMax)):
        return False
    after = state.src[rest.end() : rest.end() + 1]
    may_go_on = after.isalnum() and (rest[0][-1] in "/=#" or not re.match(f"[{UNSPACED}]", after))
    if may_go_on or not (scheme := re.search(r"https?\Z", state.pending[-5:])):
        return False
    tail = rest[0].rstrip(".,:;!?_~'")
    while tail.endswith(")") and tail.count(")") > tail.count("("):
        tail = tail[:-1].rstrip(".,:;!?")
    state.pending = state.pending.removesuffix(scheme[0])
    state.push("link_open", "a", 1).attrs = {"href": state.md.normalizeLink(scheme[0] + tail)}
    state.push("text", "", 0).content = scheme[0] + tail
    state.push("link_close", "a", -1)
    state.pos += len(tail)
    return True


class _Parser(MarkdownIt):
    def normalizeLink(self, url: str) -> str:  # noqa: N802
        return super().normalizeLink(url) if len(url) <= MAX_LINK_CHARS else ""

    def validateLink(self, url: str) -> bool:  # noqa: N802
        return bool(_SAFE_LINK.match(url))


_parser = _Parser("js-default", {"html": False, "breaks": True}).disable("image")
_parser.block.ruler.before(
    "table", "checkpoint", _checkpoint, {"alt": ["paragraph", "reference", "blockquote", "list"]}
)
_parser.inline.ruler.before("text", "checkpoint", _checkpoint)
_parser.inline.ruler.at("emphasis", read_stars)
_parser.inline.ruler.push("line_break", _read_line_break)
_parser.inline.ruler.push("bare_url", _read_bare_url)
add_formulas(_parser)
