"""Renders TeX as MathML, which browsers typeset themselves. What they would show wrongly is not rendered."""

import re
import unicodedata
from contextlib import suppress
from html import escape, unescape
from itertools import pairwise
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

# A macro can expand without end, and the library's work doubles with each `\sideset` that is inside another.
_UNBOUNDED = re.compile(
    r"\\(?:[a-z]*command|[a-z]*newenvironment|[gex]?def|let|DeclareMathOperator|sideset)(?![A-Za-z])"
)
# A formula can also ask for links, classes and styles, which are left out.
_TAGS = {"math", "mfrac", "mi", "mn", "mo", "mover", "mphantom", "mroot", "mspace", "msqrt", "mstyle", "msub"}
_TAGS |= {"msubsup", "msup", "mtable", "mtd", "mtext", "mtr", "munder", "munderover"}
_ATTRIBUTES = {"accent", "columnalign", "display", "displaystyle", "fence", "form", "linethickness"}
_ATTRIBUTES |= {"movablelimits", "stretchy"}
_SMALL_SPACE = re.compile(r"[0-2](?:\.[0-9]+)?em")

# The library knows these environments, and takes the contents of any other for one line.
_KNOWN_ENVIRONMENT = re.compile(r"array|cases|(?:small|[pbBvV])?matrix\*?")
_AS_ARRAY = dict.fromkeys(("align", "aligned", "split"), "rl" * 5) | {"eqnarray": "rcl"}
_AS_ARRAY |= dict.fromkeys(("gather", "gathered", "equation"), "c")
_ENVIRONMENT = re.compile(r"\\(begin|end)\{([A-Za-z]+)\*?\}")
_NEGATIONS = {"=": r"\neq ", r"\in": r"\notin "}
_NOT = re.compile(r"\\not\s*(=|\\in(?![A-Za-z]))")
_SHOWN_WRONGLY = re.compile(r"\\not(?![A-Za-z])|(?<!\\)%|\\(?:m?kern|hskip)")
# TeX takes one digit as an argument, and the library takes the whole number.
_ARGUMENT = r"\s*(?:[0-9A-Za-z]|\{[^{}]*\})"
_BARE_ARGUMENTS = re.compile(
    rf"\\(?:[dt]?(?:frac|binom)(?![A-Za-z]){_ARGUMENT}{_ARGUMENT}|sqrt\s*[0-9])(?=[0-9])|\\[dt]?binom\s*[0-9]{{2}}"
)
_SCRIPTED = ("msub", "msup", "msubsup", "munder", "munderover")
_LINES = {"mover": "overline", "munder": "underline"}


def to_mathml(tex: str, display: str) -> str | None:
    """The formula as HTML, or None if it cannot be typeset truly."""
    tex = _ENVIRONMENT.sub(_as_known_environment, _NOT.sub(lambda it: _NEGATIONS[it[1]], tex))
    tex = re.sub(r"\\\\\[[-0-9.]+[a-z]{2}\]", r"\\\\", tex)  # only the distance between two rows
    names = [it[2] for it in _ENVIRONMENT.finditer(tex)]
    if any(it.search(tex) for it in (_UNBOUNDED, _SHOWN_WRONGLY, _BARE_ARGUMENTS)) or not all(
        map(_KNOWN_ENVIRONMENT.fullmatch, names)
    ):
        return None
    if r"\\" in tex and not names and r"\substack" not in tex:
        tex = rf"\begin{{array}}{{{'rl' * 5 if '&' in tex else 'c'}}}{tex}\end{{array}}"
    with suppress(Exception):  # the library's errors for bad TeX have no common base
        return _as_html(convert_to_element(tex, display=display))
    return None


def _as_known_environment(found: re.Match[str]) -> str:
    if not (columns := _AS_ARRAY.get(found[2])):
        return found[0]
    return rf"\begin{{array}}{{{columns}}}" if found[1] == "begin" else r"\end{array}"


def _as_html(element: Element) -> str:
    """The library's own output does not escape a formula's text. Raises ValueError for what a browser would drop."""
    tag, written = element.tag if element.tag in _TAGS else "mrow", element.text or ""
    is_unread = tag == "mi" and (written == "&" or written.startswith("\\"))
    has_rules = "solid" in element.get("columnlines", "") + element.get("rowlines", "")
    if is_unread or has_rules or element.get("linebreak") or element.get("notation", "box") != "box":
        raise ValueError(tag)
    if tag in _LINES and len(element) == 2 and unescape(element[1].text or "") == "\u2015":
        return f'<mrow class="{_LINES[tag]}">{_as_html(element[0])}</mrow>'  # few fonts can stretch the bar
    if tag == "mspace" and (width := element.get("width", ""))[:1].isdigit() and not _SMALL_SPACE.fullmatch(width):
        element.set("width", "1em")  # without it, the numbers on both sides would run together
    attributes = "".join(
        f' {name}="{escape(value)}"'
        for name, value in element.items()
        if name in _ATTRIBUTES
        or (name, value) == ("mathvariant", "normal")
        or (name == "width" and _SMALL_SPACE.fullmatch(value))
    )
    text = "".join(_in_variant(it, element.get("mathvariant", "normal")) for it in unescape(written))
    return f"<{tag}{attributes}>{escape(text)}{_children_as_html(element)}</{tag}>"


def _children_as_html(element: Element) -> str:
    """A browser puts no space around a function's name, and would show `\\sin x` as "sinx"."""
    pieces = list(map(_as_html, element))
    for index, pair in enumerate(pairwise(element) if element.tag in ("mrow", "mtd", "msqrt", "mstyle") else ()):
        if any(map(_is_function, pair)) and all(it.tag != "mo" for it in pair):
            pieces[index] += '<mspace width="0.17em"></mspace>'
    return "".join(pieces)


def _is_function(element: Element) -> bool:
    name = element[0] if element.tag in _SCRIPTED else element
    return name.tag == "mi" and len(unescape(name.text or "")) > 1


def _in_variant(character: str, variant: str) -> str:
    """Browsers ignore `mathvariant`, so a bold or a script letter must be the character for that."""
    if variant == "normal" or not character.isalnum():
        return character
    name = re.sub("^(LATIN|GREEK) | LETTER", "", unicodedata.name(character, ""))
    style = variant.upper().replace("BOLD-", "BOLD ")
    for candidate in (f"MATHEMATICAL {style} {name}", f"{style} {name}"):
        with suppress(KeyError):
            return unicodedata.lookup(candidate)
    return character
