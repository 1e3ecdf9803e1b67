"""Reads HTML as Markdown, which keeps its headings, lists, links and tables."""

import re
from dataclasses import replace
from typing import Any

from bs4 import BeautifulSoup, Tag
from bs4.dammit import EncodingDetector
from markdownify import MarkdownConverter

from chatsvc.files.readers.reading import Reading, Request
from chatsvc.files.readers.text import read_text

PICTURES_WARNING = "Its pictures were not read."


def read_html(data: bytes, request: Request) -> Reading:
    """The page in the encoding that the caller names, or that it declares."""
    charset = request.charset or EncodingDetector.strip_byte_order_mark(data)[1]
    return from_html(read_text(data, charset or EncodingDetector.find_declared_encoding(data, is_html=True)))


def from_html(source: Reading) -> Reading:
    """What a browser shows of a reading whose text is HTML."""
    soup = BeautifulSoup(source.text, "lxml")
    heading = soup.title or soup.h1
    title = heading.get_text(" ", strip=True) if heading else ""
    for unseen in soup.find_all(["head", "script", "style", "template", "svg"]):
        unseen.extract()
    for table in soup.find_all("table"):
        _fill_merged_rows(soup, table)
    pictures = soup.find_all("img")
    for picture in pictures:
        picture.replace_with(f"[picture: {picture['alt']}]" if picture.get("alt") else "[picture]")
    for field in soup.find_all("input"):
        field.replace_with(_field_text(field))
    options: dict[str, Any] = {"escape_asterisks": False, "escape_underscores": False, "table_infer_header": True}
    text = MarkdownConverter(heading_style="atx", sup_symbol="<sup>", sub_symbol="<sub>", **options).convert_soup(soup)
    warnings = [*source.warnings, PICTURES_WARNING] if pictures else source.warnings
    return replace(source, text=re.sub(r"\n{3,}", "\n\n", text), title=title, warnings=warnings)


def _field_text(field: Tag) -> str:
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
    value = str(cell.get(name, ""))
    return max(1, int(value)) if re.fullmatch("[0-9]{1,3}", value) else 1
