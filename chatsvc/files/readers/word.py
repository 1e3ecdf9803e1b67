"""Reads Word files. What the converter would drop or count anew is first written into the document as plain text."""

import io
import re
import zipfile
from collections import defaultdict
from typing import Any

import mammoth
from lxml import etree

from chatsvc.domain.files import DOCX
from chatsvc.files.readers.markup import from_html
from chatsvc.files.readers.numbering import numeral
from chatsvc.files.readers.reading import Reading

W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
M = "{http://schemas.openxmlformats.org/officeDocument/2006/math}"
_TEXT_PART = re.compile(r"word/(document\d*|footnotes|endnotes|comments)\.xml")
_HEADER_OR_FOOTER = re.compile(r"word/(header|footer)\d*\.xml")
_NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}
_EQUATION_FORMS = {f"{M}f": "({})/({})", f"{M}sSup": "{}^({})", f"{M}sSub": "{}_({})"}
_UNREAD_EQUATION = "[equation]"


def read_word(archive: zipfile.ZipFile) -> Reading:
    """The document as Markdown."""
    names, unread = archive.namelist(), mammoth.images.img_element(lambda _: {})
    html = mammoth.convert_to_html(_made_plain(archive), convert_image=unread, style_map="comment-reference => sup")
    reading = from_html(Reading(DOCX, html.value))
    # The library leaves these out, and a letter's sender or reference is often only there.
    paragraphs = (it for name in filter(_HEADER_OR_FOOTER.fullmatch, names) for it in _xml(archive, name).iter(f"{W}p"))
    texts = ("".join(it.itertext(f"{W}t")) for it in paragraphs)
    margins = "\n".join(dict.fromkeys(filter(str.strip, texts)))
    missing = {
        "Its charts were not read.": any(name.startswith("word/charts/") for name in names),
        "Some of its equations were not read.": _UNREAD_EQUATION in reading.text,
        "Some of its content is of a kind that was not read.": any(
            re.search(r"ignored: w:(altChunk|ruby|subDoc)", it.message) for it in html.messages
        ),
    }
    text = reading.text + (margins and f"\n\n[Headers and footers]\n{margins}")
    return Reading(DOCX, text, title=reading.title, warnings=[*reading.warnings, *filter(missing.get, missing)])


def _made_plain(archive: zipfile.ZipFile) -> io.BytesIO:
    lists, copy = _Lists(_xml(archive, "word/numbering.xml"), _xml(archive, "word/styles.xml")), io.BytesIO()
    with zipfile.ZipFile(copy, "w") as out:
        for name in dict.fromkeys(archive.namelist()):
            if _TEXT_PART.fullmatch(name):
                part = _xml(archive, name)
                etree.strip_tags(part, f"{W}fldSimple", f"{W}dir", f"{W}bdo", f"{M}oMathPara")
                for equation in list(part.iter(f"{M}oMath")):
                    equation.getparent().replace(equation, _run(_equation_text(equation)))
                for paragraph in list(part.iter(f"{W}p")):
                    lists.write_label(paragraph)
                out.writestr(name, etree.tostring(part))
            else:
                out.writestr(name, b"" if name.startswith("word/media/") else archive.read(name))
    return copy


class _Lists:
    """Numbers paragraphs as Word does: a list goes on across the paragraphs between its items."""

    def __init__(self, numbering: Any, styles: Any) -> None:
        self._lists = {it.get(f"{W}numId"): it for it in numbering.iter(f"{W}num")}
        self._definitions = {it.get(f"{W}abstractNumId"): it for it in numbering.iter(f"{W}abstractNum")}
        self._styles = {it.get(f"{W}styleId"): it for it in styles.iter(f"{W}style")}
        self._counts = defaultdict[str, dict[int, int]](dict)  # for each definition, by level
        self._begun: set[tuple[str, int]] = set()

    def write_label(self, paragraph: Any) -> None:
        """If the paragraph has a number, make that its first text."""
        style = self._styles.get(_value(paragraph, "pPr", "pStyle"))
        list_id, depth = (
            _value(paragraph, "pPr", "numPr", it) or _value(style, "pPr", "numPr", it) for it in ("numId", "ilvl")
        )
        if label := self._next_label(list_id, int(depth or 0)):
            properties = paragraph.find(f"{W}pPr")
            etree.strip_elements(properties, f"{W}numPr")
            none = etree.SubElement(properties, f"{W}numPr")
            for name in ("ilvl", "numId"):
                etree.SubElement(none, W + name, {f"{W}val": "0"})
            properties.addnext(_run(f"{label} "))

    def _next_label(self, list_id: str, depth: int) -> str:
        if _value(self._level(list_id, depth), "numFmt") in ("", "bullet"):
            return ""
        counts = self._counts[_value(self._lists[list_id], "abstractNumId")]

        def start(at: int) -> int:
            return int(_value(self._level(list_id, at), "start") or 1)

        def shown(placeholder: re.Match[str]) -> str:
            at = int(placeholder[1]) - 1
            return numeral(counts.get(at, start(at)), _NUMERALS.get(_value(self._level(list_id, at), "numFmt"), "1"))

        restart = (list_id, depth) not in self._begun and _value(self._override(list_id, depth), "startOverride")
        self._begun.add((list_id, depth))
        counts[depth] = int(restart) if restart else counts.get(depth, start(depth) - 1) + 1
        for deeper in [it for it in counts if it > depth]:
            del counts[deeper]
        return re.sub("%([1-9])", shown, _value(self._level(list_id, depth), "lvlText"))

    def _override(self, list_id: str, depth: int) -> Any:
        return _find(self._lists.get(list_id), f"lvlOverride[@{W}ilvl='{depth}']")

    def _level(self, list_id: str, depth: int) -> Any:
        own = _find(self._override(list_id, depth), "lvl")
        definition = self._definitions.get(_value(self._lists.get(list_id), "abstractNumId"))
        return _find(definition, f"lvl[@{W}ilvl='{depth}']") if own is None else own


def _equation_text(element: Any) -> str:
    if element.tag == f"{M}r":
        return "".join(element.itertext(f"{M}t"))
    parts = [_equation_text(it) for it in element.iterchildren(f"{M}*") if not it.tag.endswith("Pr")]
    if form := _EQUATION_FORMS.get(element.tag):
        return form.format(*parts)
    if element.tag == f"{M}d" and len(parts) == 1 and element.find(f"{M}dPr/{M}begChr") is None:
        return f"({parts[0]})"
    is_group = element.tag.removeprefix(M) in ("oMath", "e", "num", "den", "sub", "sup")
    return "".join(parts) if is_group else _UNREAD_EQUATION


def _run(text: str) -> Any:
    run = etree.Element(f"{W}r")
    etree.SubElement(run, f"{W}t").text = text
    return run


def _xml(archive: zipfile.ZipFile, name: str) -> Any:
    return etree.fromstring(archive.read(name) if name in archive.namelist() else b"<none/>")


def _find(element: Any, *path: str) -> Any:
    return None if element is None else element.find("/".join(W + it for it in path))


def _value(element: Any, *path: str) -> str:
    found = _find(element, *path)
    return "" if found is None else str(found.get(f"{W}val", ""))
