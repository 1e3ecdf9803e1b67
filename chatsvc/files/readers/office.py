"""Reads Word, Excel and PowerPoint files. Each library is loaded only if it is needed."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from datetime import datetime, time
from typing import Any

from chatsvc.domain.files import PPTX, XLSX, section_heading
from chatsvc.files.readers.reading import SUPPORTED, Reading, Refused, Request

MAX_UNPACKED_BYTES = 200 * 2**20
# In a number's format: a currency or other text in any of its four notations, or else any other instruction.
_FORMAT_TEXT = re.compile(r'\[\$([^]-]*)[^]]*]|"([^"]*)"|\\(.)|([$€£¥₹₽₩ ])|\[[^]]*]|[_*].|.')
_MERGED_ROWS = re.compile(rb'<(?:\w+:)?mergeCell ref="[A-Z]+(\d+):[A-Z]+(?!\1")')


def read_office(data: bytes, request: Request) -> Reading:
    """Any zip file, of which only these three kinds can be used."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(it.file_size for it in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise Refused(f"unpacks to more than {MAX_UNPACKED_BYTES} bytes, which is the limit", "too_large")
        folders = {name.partition("/")[0] for name in archive.namelist()}
        if "[Content_Types].xml" in folders:
            if "word" in folders:
                from chatsvc.files.readers.word import read_word

                return read_word(archive)
            if "xl" in folders:
                return _read_excel(data, archive, request)
            if "ppt" in folders:
                return _read_powerpoint(data)
    raise Refused(f"is of a type that is not supported; {SUPPORTED}", "type")


def _read_excel(data: bytes, archive: zipfile.ZipFile, request: Request) -> Reading:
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
    names = archive.namelist()
    missing = {
        "Its charts and pictures were not read.": any("xl/drawings/d" in it for it in names),
        "Its comments were not read.": any(it.startswith("xl/comments") for it in names),
        "A cell that spans several rows was read in the first of them only.": any(
            _MERGED_ROWS.search(archive.read(it)) for it in names if it.startswith("xl/worksheets/")
        ),
    }
    return Reading(XLSX, out.getvalue(), warnings=list(filter(missing.get, missing)))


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
    """A number keeps what its format adds to its meaning: a percentage, a currency, a unit or leading zeros."""
    value, shown_as = cell.value, cell.number_format or ""
    if value is None:
        return formula if isinstance(formula, str) and cell.data_type != "str" else ""
    if isinstance(value, datetime):
        return str(value.date() if value.time() == time() else value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if "%" in re.sub(r'"[^"]*"|\\.', "", shown_as):
        return f"{100 * value:.15g}%"
    if re.fullmatch(r"0[0\\ -]*0", shown_as) and isinstance(value, int) and value >= 0:
        digits = str(value).zfill(shown_as.count("0"))
        return (
            digits
            if len(digits) > shown_as.count("0")
            else re.sub("0", "{}", shown_as).replace("\\", "").format(*digits)
        )
    number, positive = str(value) if isinstance(value, int) else f"{value:.15g}", shown_as.partition(";")[0]
    if re.search("[0#],+(?![0#,])", positive):  # it shows thousands or millions, which is what its unit is for
        return number
    pieces = [
        it[it.lastindex] if it.lastindex else None
        for it in _FORMAT_TEXT.finditer(positive)
        if it.lastindex or it[0] in "0#"
    ]
    if None not in pieces:
        return number
    before, after = pieces[: pieces.index(None)], pieces[len(pieces) - pieces[::-1].index(None) :]
    return "".join(filter(None, [*before, number, *after])).strip()


def _read_powerpoint(data: bytes) -> Reading:
    import pptx

    slides, unread = [], set[str]()
    for number, slide in enumerate(pptx.Presentation(io.BytesIO(data)).slides, 1):
        texts = list(_shape_texts(slide.shapes, unread))
        if slide.element.get("show") in ("0", "false"):
            texts.insert(0, "[This slide is hidden.]")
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
            yield _frame_text(shape.text_frame)
        elif getattr(shape, "has_table", False):
            yield from (_table_row(_frame_text(cell.text_frame) for cell in row.cells) for row in shape.table.rows)
        elif getattr(shape, "has_chart", False):
            for plot in shape.chart.plots:
                yield _table_row(["Chart", *plot.categories])
                yield from (_table_row([series.name, *series.values]) for series in plot.series)
        elif hasattr(shape, "has_chart") or hasattr(shape, "crop_left"):
            unread.add("pictures and diagrams")


def _frame_text(frame: Any) -> str:
    return "\n".join("".join(map(_run_text, it._p.content_children)) for it in frame.paragraphs)


def _run_text(run: Any) -> str:
    """Raised, lowered and struck text is marked as in the other kinds of document."""
    text, style = str(run.text), {name: value for it in run.xpath("a:rPr") for name, value in it.items()}
    if shift := float(style.get("baseline", "0").rstrip("%")):
        text = f"<sup>{text}</sup>" if shift > 0 else f"<sub>{text}</sub>"
    return text if style.get("strike", "noStrike") == "noStrike" else f"~~{text}~~"


def _table_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join('' if it is None else ' '.join(str(it).replace('|', '¦').split()) for it in cells)} |"
