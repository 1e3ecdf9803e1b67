"""Finds TeX formulas in Markdown."""

import re
from collections.abc import Sequence
from html import escape
from itertools import accumulate, pairwise
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from chatsvc.web.pages.mathml import to_mathml

MAX_CHARS = 2000
_BODY = rf"((?:(?!\n\n)[^`]){{1,{MAX_CHARS}}}?)"
_DISPLAYED = re.compile(rf"\\\[{_BODY}\\\]|\$\${_BODY}\$\$")
# The conditions on a single dollar sign keep prices, as in "$5 or $6" and "5$/kg or 6$", from being read as a formula.
_INLINE = re.compile(rf"\\\({_BODY}\\\)|(?<![0-9A-Za-z$])\$(?!\s)([^$`\n]{{1,{MAX_CHARS}}})(?<!\s)\$(?![0-9A-Za-z$])")
_PRICE = re.compile(r"[0-9](?:[^\\]*[^\x00-\x7f]|[^\\^_=+*/<>-]* [^\\^_=+*/<>-]*$)")  # "$5 or 6$", in any language
_CITATION = re.compile(r"\w[\w ,]*(?<! )")  # `\[1\]` is how Markdown escapes brackets
# While a table is split into cells, this stands for a bar within a formula. The parser allows it in no text.
_BAR = "\0"
_DELIMITER_ROW = re.compile(r"(?=.*-)(?=.*\|)[ |:-]+")


def add_formulas(parser: MarkdownIt) -> None:
    """Have a parser read formulas. Its `env` and its renderer's must then have the function `has_time_left`."""
    parser.block.ruler.before("fence", "formula", _read_block, {"alt": ["paragraph"]})
    parser.inline.ruler.before("escape", "formula", _read_inline)
    parser.add_render_rule("formula", _render)
    parser.core.ruler.before("block", "hide_bars", _hide_bars)
    parser.core.ruler.after("block", "restore_bars", _restore_bars)


def _hide_bars(state: StateCore) -> None:
    """Only a row that would have more cells than its table has columns is changed."""

    def in_formula(found: re.Match[str]) -> str:
        return found[0].replace("|", _BAR) if _is_inline_formula(found) else found[0]

    lines, bars = state.src.split("\n"), 0
    for index, (line, following) in enumerate(pairwise([*lines, ""])):
        bars = following.count("|") if _DELIMITER_ROW.fullmatch(following) else bars if "|" in line else 0
        if 0 < bars < line.count("|") and len(line) <= MAX_CHARS and state.env["has_time_left"]():
            lines[index] = _INLINE.sub(in_formula, line)
    state.src = "\n".join(lines)


def _restore_bars(state: StateCore) -> None:
    for token in state.tokens:
        token.content, token.markup = token.content.replace(_BAR, "|"), token.markup.replace(_BAR, "|")


def _is_inline_formula(found: re.Match[str]) -> bool:
    """Dollar signs also stand in prices and in a shell's variables."""
    if not (tex := found[2]):
        return True
    depths = list(accumulate((it in "([") - (it in ")]") for it in tex))
    is_balanced = min(depths) >= 0 and depths[-1] == 0
    return is_balanced and not (_PRICE.match(tex) or tex.endswith("/") or found.string.startswith("{", found.end()))


def _read_block(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """A formula on lines of its own, which could otherwise pass for a list or a heading."""
    start = state.bMarks[line] + state.tShift[line]
    if not ((found := _DISPLAYED.match(state.src, start)) and "\n" in found[0]):
        return False
    last = line + found[0].count("\n")
    if last >= end_line or state.src[found.end() : state.eMarks[last]].strip():
        return False
    if not silent:
        token = state.push("formula", "math", 0)
        token.markup = state.getLines(line, last + 1, state.blkIndent, keepLastLF=False).strip()
        token.content, token.info, token.map = token.markup[2:-2], "block", [line, last + 1]
        state.line = last + 1
    return True


def _read_inline(state: StateInline, silent: bool) -> bool:
    displayed = _DISPLAYED.match(state.src, state.pos, state.posMax)
    if not (found := displayed or _INLINE.match(state.src, state.pos, state.posMax)):
        return False
    tex = found[1] or found[2]
    if (displayed and found[1] and _CITATION.fullmatch(tex)) or not (displayed or _is_inline_formula(found)):
        return False
    if not silent:
        token = state.push("formula", "math", 0)
        token.markup, token.content, token.info = found[0], tex, "block" if displayed else "inline"
    state.pos = found.end()
    return True


def _render(_renderer: object, tokens: Sequence[Token], index: int, _options: object, env: dict[str, Any]) -> str:
    """The formula as MathML, or else as it was written."""
    token = tokens[index]
    return (env["has_time_left"]() and to_mathml(token.content, token.info)) or f"<code>{escape(token.markup)}</code>"
