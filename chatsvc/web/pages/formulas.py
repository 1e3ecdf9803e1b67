"""Finds TeX formulas in Markdown, and renders them as MathML, which browsers typeset themselves."""

import re
from collections.abc import Sequence
from html import escape, unescape
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

MAX_CHARS = 2000
_BODY = rf"((?:(?!\n\n)[^`]){{1,{MAX_CHARS}}}?)"
_DISPLAYED = re.compile(rf"\\\[{_BODY}\\\]|\$\${_BODY}\$\$")
# The conditions on a single dollar sign keep prices, as in "$5 or $6" and "5$/kg or 6$", from being read as a formula.
_INLINE = re.compile(rf"\\\({_BODY}\\\)|(?<![0-9A-Za-z$])\$(?!\s)([^$`\n]{{1,{MAX_CHARS}}})(?<!\s)\$(?![0-9A-Za-z$])")
_PRICE = re.compile(r"[0-9](?:[^\\]*[^\x00-\x7f]|[^\\^_=+*/<>-]* [^\\^_=+*/<>-]*$)")  # "$5 or 6$", in any language
_CITATION = re.compile(r"\w[\w ,]*(?<! )")  # `\[1\]` is how Markdown escapes brackets
# A macro can expand without end, and the library's work doubles with each `\sideset` that is inside another.
_UNBOUNDED = re.compile(
    r"\\(?:[a-z]*command|[a-z]*newenvironment|[gex]?def|let|DeclareMathOperator|sideset)(?![A-Za-z])"
)
# A formula can also ask for links, classes and styles, which are left out.
_TAGS = {"math", "mfrac", "mi", "mn", "mo", "mover", "mphantom", "mroot", "mspace", "msqrt", "mstyle", "msub"}
_TAGS |= {"msubsup", "msup", "mtable", "mtd", "mtext", "mtr", "munder", "munderover"}
_ATTRIBUTES = {"accent", "columnalign", "display", "displaystyle", "fence", "form", "linethickness", "mathvariant"}
_ATTRIBUTES |= {"movablelimits", "stretchy"}
_SMALL_SPACE = re.compile(r"[0-2](?:\.[0-9]+)?em")


def add_formulas(parser: MarkdownIt) -> None:
    """Have a parser read formulas. Its renderer's `env` must then have the function `has_time_left`."""
    parser.block.ruler.before("fence", "formula", _read_block, {"alt": ["paragraph"]})
    parser.inline.ruler.before("escape", "formula", _read_inline)
    parser.add_render_rule("formula", _render)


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
    if (displayed and found[1] and _CITATION.fullmatch(tex)) or (not displayed and found[2] and _PRICE.match(tex)):
        return False
    if not silent:
        token = state.push("formula", "math", 0)
        token.markup, token.content, token.info = found[0], tex, "block" if displayed else "inline"
    state.pos = found.end()
    return True


def _render(_renderer: object, tokens: Sequence[Token], index: int, _options: object, env: dict[str, Any]) -> str:
    """The formula as MathML, or else as it was written."""
    token = tokens[index]
    as_written = f"<code>{escape(token.markup)}</code>"
    if _UNBOUNDED.search(token.content) or not env["has_time_left"]():
        return as_written
    try:
        return _as_html(convert_to_element(token.content, display=token.info))
    except Exception:  # the library's errors for bad TeX have no common base
        return as_written


def _as_html(element: Element) -> str:
    """The library's own output does not escape a formula's text."""
    tag = element.tag if element.tag in _TAGS else "mrow"
    if element.get("notation", "box") != "box":
        raise ValueError("browsers do not draw the strokes that cancel a term")
    attributes = "".join(
        f' {name}="{escape(value)}"'
        for name, value in element.items()
        if name in _ATTRIBUTES or (name == "width" and _SMALL_SPACE.fullmatch(value))
    )
    return f"<{tag}{attributes}>{escape(unescape(element.text or ''))}{''.join(map(_as_html, element))}</{tag}>"
