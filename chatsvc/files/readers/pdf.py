"""Reads a PDF: its text, its form fields and its scans. docs/internals/readers.md says why with these libraries."""

import ctypes
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from typing import Any

import pypdfium2
from pypdfium2 import raw

from chatsvc.domain.files import section_heading
from chatsvc.files.readers.images import for_models, scale_for_models
from chatsvc.files.readers.pdf_characters import Characters
from chatsvc.files.readers.pdf_text import Run, page_text
from chatsvc.files.readers.reading import Picture, Reading, Refused, Request

# Scanning apps and signing services stamp up to about this much text on each page.
MAX_STAMP_CHARS = 200
SCAN_SHARE = 0.5  # of a page, that its pictures cover
SCAN_NOTE = "(This page is a scan, and its text could not be read.)"
_FIELD_SIZE = 12
_TICKED = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_FILLED = (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)


def read_pdf(data: bytes, request: Request) -> Reading:
    """Its text under the number of each page, and its scanned pages as pictures."""
    pdf, characters = _opened(data), Characters(data)
    pages, scanned, scans, chars = list[str](), list[int](), dict[int, Picture](), 0
    for number in range(1, len(pdf) + 1):
        with closing(pdf[number - 1]) as page, closing(page.get_textpage()) as text_page:
            text = page_text(characters.of_page(number - 1, page, text_page), list(_fields(pdf, page)))
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # PDFium gives emoji in halves
            size = len(re.sub(" {2,}", " ", text))
            if size <= MAX_STAMP_CHARS and _is_scan(page, has_text=bool(text)):
                scanned.append(number)
                text = f"{text}\n{SCAN_NOTE}".lstrip("\n")
                if len(scans) < request.max_scans:
                    drawn = page.render(scale_for_models(*page.get_size())).to_pil()
                    scans[number] = for_models(drawn, is_photo=True)
            else:
                request.require_within_limit(chars := chars + size)
        pages.append(f"{section_heading('Page', number)}\n{text or '(no text)'}")
    warnings = [f"These pages are scans, and their text was not read: {_listed(scanned)}."] if scanned else []
    if scans:
        which = "them" if len(scans) == len(scanned) else f"the first {len(scans)}"
        warnings[0] += f" A model that reads images is shown {which} as pictures."
    text = "\n\n".join(pages)
    return Reading("application/pdf", text, warnings=warnings, scanned_pages=scanned, scans=scans, has_text=bool(chars))


def _opened(data: bytes) -> Any:
    try:
        pdf = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Refused("is an encrypted PDF; save a copy without the password", "password") from None
        raise Refused("is a damaged PDF", "damaged") from None
    pdf.init_forms()
    return pdf


def _fields(pdf: Any, page: Any) -> Iterator[Run]:
    """What was filled in or typed onto a page, each in its place, so that it stands beside its label."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation, box = raw.FPDFPage_GetAnnot(page, index), raw.FS_RECTF()
        is_shown = not raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN
        if is_shown and raw.FPDFAnnot_GetRect(annotation, box) and (text := _field_text(pdf, annotation)):
            left, baseline = min(box.left, box.right), (box.top + box.bottom) / 2 - _FIELD_SIZE / 4
            yield Run(f"[{' '.join(text.split()) or ' '}]", left, left + 1, baseline, _FIELD_SIZE)
        raw.FPDFPage_CloseAnnot(annotation)


def _field_text(pdf: Any, annotation: Any) -> str:
    if (subtype := raw.FPDFAnnot_GetSubtype(annotation)) == raw.FPDF_ANNOT_FREETEXT:
        return _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
    if subtype != raw.FPDF_ANNOT_WIDGET or not pdf.formenv:
        return ""
    if (kind := raw.FPDFAnnot_GetFormFieldType(pdf.formenv, annotation)) in _TICKED:
        return "x" if raw.FPDFAnnot_IsChecked(pdf.formenv, annotation) else " "
    return (_string(raw.FPDFAnnot_GetFormFieldValue, pdf.formenv, annotation) or "empty") if kind in _FILLED else ""


def _string(function: Callable[..., int], *arguments: object) -> str:
    buffer = ctypes.create_string_buffer(size := function(*arguments, None, 0))
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "replace").strip("\0 ")


def _is_scan(page: Any, *, has_text: bool) -> bool:
    """Whether pictures cover much of the page. One with no text at all may also have its letters as drawings."""
    if not has_text and sum(1 for _ in page.get_objects([raw.FPDF_PAGEOBJ_PATH])) > MAX_STAMP_CHARS:
        return True
    boxes = (picture.get_bounds() for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return bool(covered > (SCAN_SHARE if has_text else 0) * math.prod(page.get_size()))


def _listed(numbers: Sequence[int]) -> str:
    """[1, 2, 3, 7] reads "1–3, 7"."""
    runs = ([it[1] for it in run] for _, run in groupby(enumerate(numbers), lambda it: it[1] - it[0]))
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
