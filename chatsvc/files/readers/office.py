"""Reads Word, Excel and PowerPoint files. Each library is loaded only if it is needed."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from datetime import datetime, time
from typing import Any

from chatsvc.domain.files import DOCX, PPTX, XLSX, section_heading
from chatsvc.files.readers.reading import SUPPORTED, Reading, Refused, Request

MAX_UNPACKED_BYTES = 200 * 2**20
_HEADER_OR_FOOTER = re.compile(r"word/(header|footer)\d*\.xml")
_WORD_NAMESPACE = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_CURRENCY = re.compile(r"[€£¥₹₽₩]|(?<!\[)\$")


def read_office(data: bytes, request: Request) -> Reading:
    """Any zip file, of which only these three kinds can be used."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(it.file_size for it in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise Refused(f"unpacks to more than {MAX_UNPACKED_BYTES} bytes, which is the limit")
        folders = {name.partition("/")[0] for name in archive.namelist()}
        if "[Content_Types].xml" in folders:
            if "word" in folders:
                return _read_word(data, archive)
            if "xl" in folders:
                return _read_excel(data, request, has_drawings=any("xl/drawings/d" in it for it in archive.namelist()))
            if "ppt" in folders:
                return _read_powerpoint(data)
    raise Refused(f"is of a type that is not supported; {SUPPORTED}")


def _read_word(data: bytes, archive: zipfile.ZipFile) -> Reading:
    from xml.etree import ElementTree

    import mammoth

    from chatsvc.files.readers.markup import from_html

    unread = mammoth.images.img_element(lambda _: {})
    html = mammoth.convert_to_html(io.BytesIO(data), convert_image=unread, style_map="comment-reference => sup").value
    reading = from_html(Reading(DOCX, html))
    # The library leaves these out, and a letter's sender or reference is often only there.
    parts = (ElementTree.fromstring(archive.read(it)) for it in archive.namelist() if _HEADER_OR_FOOTER.fullmatch(it))
    paragraphs = (it for part in parts for it in part.iter(f"{_WORD_NAMESPACE}p"))
    texts = ("".join(run.text or "" for run in it.iter(f"{_WORD_NAMESPACE}t")) for it in paragraphs)
    margins = "\n".join(dict.fromkeys(filter(str.strip, texts)))
    text = reading.text + (margins and f"\n\n[Headers and footers]\n{margins}")
    has_charts = any(name.startswith("word/charts/") for name in archive.namelist())
    warnings = reading.warnings + ["Its charts were not read."] * has_charts
    return Reading(DOCX, text, title=reading.title, warnings=warnings)


def _read_excel(data: bytes, request: Request, *, has_drawings: bool) -> Reading:
    """Each sheet as CSV. A formula gives its saved result, or itself if the program that wrote it saved none."""
    import openpyxl

    results, formulas = (openpyxl.load_workbook(io.BytesIO(data), True, data_only=it) for it in (True, False))
    out = io.StringIO()
    for sheet, with_formulas in zip(results.worksheets, formulas.worksheets, strict=True):
        rows = _sheet_rows(sheet, with_formulas)
        for number, row in enumerate(rows):
            if not number:
                name = sheet.title + ("" if sheet.sheet_state == "visible" else ", hidden")
                out.write(f"\n{section_heading('Sheet', name)}\n")
            csv.writer(out, lineterminator="\n").writerow(row)
            request.require_within_limit(out.tell())
    return Reading(XLSX, out.getvalue(), warnings=["Its charts and pictures were not read."] * has_drawings)


def _sheet_rows(sheet: Any, with_formulas: Any) -> Iterator[list[str]]:
    for it in (sheet, with_formulas):
        it.reset_dimensions()  # many programs write wrong ones
    for cells, formulas in zip(sheet.iter_rows(), with_formulas.iter_rows(values_only=True), strict=True):
        row = [_cell_text(cell, formula) for cell, formula in zip(cells, formulas, strict=True)]
        while row and not row[-1]:
            row.pop()
        if row:
            yield row


def _cell_text(cell: Any, formula: object) -> str:
    """A number keeps what its format adds to its meaning: a percentage, a currency or leading zeros."""
    value, shown_as = cell.value, cell.number_format or ""
    if value is None:
        return formula if isinstance(formula, str) and cell.data_type != "str" else ""
    if isinstance(value, datetime):
        return str(value.date() if value.time() == time() else value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if "%" in re.sub(r'"[^"]*"|\\.', "", shown_as):
        return f"{100 * value:.15g}%"
    if re.fullmatch("0{2,}", shown_as) and isinstance(value, int):
        return str(value).zfill(len(shown_as))
    currency = _CURRENCY.search(shown_as)
    return (currency[0] if currency else "") + (str(value) if isinstance(value, int) else f"{value:.15g}")


def _read_powerpoint(data: bytes) -> Reading:
    import pptx

    slides, unread = [], set[str]()
    for number, slide in enumerate(pptx.Presentation(io.BytesIO(data)).slides, 1):
        texts = list(_shape_texts(slide.shapes, unread))
        if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame) and notes.text.strip():
            texts.append(f"Speaker's notes: {notes.text}")
        slides.append("\n".join([section_heading("Slide", number), *filter(str.strip, texts)]))
    text, has_text = "\n\n".join(slides).replace("\v", "\n"), any("\n" in slide for slide in slides)
    return Reading(PPTX, text, warnings=[f"Its {it} were not read." for it in sorted(unread)], has_text=has_text)


def _shape_texts(shapes: Iterable[Any], unread: set[str]) -> Iterator[str]:
    """From top to bottom. The kinds of shape that give no text are added to `unread`."""
    for shape in sorted(shapes, key=lambda it: (it.top or 0, it.left or 0)):
        if hasattr(shape, "shapes"):
            yield from _shape_texts(shape.shapes, unread)
        elif shape.has_text_frame:
            yield shape.text_frame.text
        elif getattr(shape, "has_table", False):
            yield from (_table_row(cell.text for cell in row.cells) for row in shape.table.rows)
        elif getattr(shape, "has_chart", False):
            for plot in shape.chart.plots:
                yield _table_row(["Chart", *plot.categories])
                yield from (_table_row([series.name, *series.values]) for series in plot.series)
        elif hasattr(shape, "has_chart") or hasattr(shape, "crop_left"):
            unread.add("pictures and diagrams")


def _table_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join('' if it is None else ' '.join(str(it).split()) for it in cells)} |"
