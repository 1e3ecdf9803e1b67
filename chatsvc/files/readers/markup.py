"""Reads HTML as Markdown, which keeps its headings, lists, links and tables."""

import re
from dataclasses import replace
from typing import Any

from bs4 import BeautifulSoup, Tag
from bs4.dammit import EncodingDetector
from markdownify import MarkdownConverter

from chatsvc.files.readers.numbering import numeral
from chatsvc.files.readers.reading import Reading, Request
from chatsvc.files.readers.text import read_text

PICTURES_WARNING = "Its pictures were not read."
# Browsers put these on lines of their own. The converter would run their texts together.
_BLOCKS = ["address", "aside", "button", "center", "details", "dialog", "fieldset", "figure", "footer", "form"]
_BLOCKS += ["header", "legend", "main", "nav", "summary", "textarea"]
_HIDDEN_STYLE = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
_MATH_FORMS = {
    "mfrac": "({})/({})",
    "msup": "{}^({})",
    "msub": "{}_({})",
    "msubsup": "{}_({})^({})",
    "mroot": "({})^(1/{})",
}


def read_html(data: bytes, request: Request) -> Reading:
    """A page that was saved as a file."""
    return from_html(read_text(data, request.charset, EncodingDetector.find_declared_encoding(data, is_html=True)))


def from_html(source: Reading) -> Reading:
    """What a browser shows of a reading whose text is HTML."""
    soup = BeautifulSoup(source.text, "lxml")
    heading = soup.title or soup.h1
    title = heading.get_text(" ", strip=True) if heading else ""
    for unseen in soup.find_all(["head", "script", "style", "template", "svg"]):
        unseen.extract()
    for hidden in soup.find_all(lambda it: it.has_attr("hidden") or bool(_HIDDEN_STYLE.search(str(it.get("style"))))):
        if hidden.get_text().strip():  # it may be an answer that a click would show
            hidden.insert_before(" [hidden until shown: ")
            hidden.insert_after("] ")
    for block in soup.find_all(_BLOCKS):
        block.name = "div"
    for formula in soup.find_all("math"):
        formula.replace_with(str(formula.get("alttext") or _formula_text(formula)))
    for numbered in soup.find_all("ol"):
        _write_numbers(numbered)
    for piped in soup.find_all(string=re.compile(r"\|")):
        if piped.find_parent(["td", "th"]):
            piped.replace_with(piped.replace("|", "\\|"))
    for table in soup.find_all("table"):
        _fill_merged_rows(soup, table)
    pictures = soup.find_all("img")
    for picture in pictures:
        picture.replace_with(f"[picture: {picture['alt']}]" if picture.get("alt") else "[picture]")
    for field in soup.find_all(["input", "select"]):
        field.replace_with(_field_text(field))
    options: dict[str, Any] = {"escape_asterisks": False, "escape_underscores": False, "table_infer_header": True}
    text = MarkdownConverter(heading_style="atx", sup_symbol="<sup>", sub_symbol="<sub>", **options).convert_soup(soup)
    warnings = [*source.warnings, PICTURES_WARNING] if pictures else source.warnings
    return replace(source, text=re.sub(r"\n{3,}", "\n\n", text), title=title, warnings=warnings)


def _formula_text(element: Tag) -> str:
    if not (children := element.find_all(True, recursive=False)):
        return element.get_text().strip()
    parts = [_formula_text(it) for it in children if not it.name.startswith("annotation")]
    if (form := _MATH_FORMS.get(element.name)) and form.count("{}") == len(parts):
        return form.format(*parts)
    text = " ".join(parts)
    return text if element.name in ("math", "mrow", "mstyle", "semantics") else f"{element.name[1:]}({text})"


def _write_numbers(numbered: Tag) -> None:
    """Markdown counts up in digits. Any other list gets its labels as text."""
    items, step = numbered.find_all("li", recursive=False), -1 if numbered.has_attr("reversed") else 1
    if step < 0 or numbered.get("type", "1") != "1" or any(it.has_attr("value") for it in items):
        numbered.name, number = "ul", _number(numbered, "start", 1 if step > 0 else len(items))
        for item in items:
            number = _number(item, "value", number)
            item.insert(0, f"{numeral(number, str(numbered.get('type')))}. ")
            number += step


def _field_text(field: Tag) -> str:
    if field.name == "select":
        return (
            f"[{' / '.join(it.get_text().strip() + ' (chosen)' * it.has_attr('selected') for it in field('option'))}]"
        )
    if field.get("type") in ("checkbox", "radio"):
        return "[x] " if field.has_attr("checked") else "[ ] "
    return f"[{field['value']}]" if field.get("value") and field.get("type") not in ("hidden", "password") else ""


def _fill_merged_rows(soup: BeautifulSoup, table: Tag) -> None:
    """Markdown has no cell that spans rows. Without a copy of it in each, the cells after it would change columns."""
    spanning: dict[int, tuple[int, Tag]] = {}  # by column, how many more rows it covers
    for row in (it for it in table.find_all("tr") if it.find_parent("table") is table):
        cells, column = row.find_all(["td", "th"], recursive=False), 0
        while cells or column in spanning:
            if column in spanning:
                rows, above = spanning.pop(column)
                cell = soup.new_tag("td", string=above.get_text(" "), colspan=str(_span(above, "colspan")))
                cells[0].insert_before(cell) if cells else row.append(cell)
            else:
                cell = cells.pop(0)
                rows = _span(cell, "rowspan")
            if rows > 1:
                spanning[column] = rows - 1, cell
            column += _span(cell, "colspan")


def _span(cell: Tag, name: str) -> int:
    return max(1, min(_number(cell, name, 1), 1000))


def _number(element: Tag, name: str, default: int) -> int:
    value = str(element.get(name, ""))
    return int(value) if re.fullmatch("[0-9]{1,6}", value) else default
