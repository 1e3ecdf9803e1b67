"""The characters of a PDF's pages, each with its place, in the order that they are drawn."""

import ctypes
import io
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import pdfplumber
from pdfminer.layout import LTChar, LTContainer
from pdfminer.pdftypes import dict_value, list_value
from pypdfium2 import raw

# Its text, the angle of its line in degrees, and as if that were upright: its left, right, baseline and size.
Character = tuple[str, int, float, float, float, float]
_LINE_END_HYPHENS = (0x02, 0xFFFE)
_MAX_NESTING = 4


class Characters:
    """PDFium is many times faster than pdfminer, but leaves out a lone character whose font the host lacks."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def of_page(self, index: int, page: Any, text_page: Any) -> Iterator[Character]:
        """`page` and `text_page` are PDFium's."""
        if self._lacks_a_font(index) and any(map(_has_no_width, page.get_objects([raw.FPDF_PAGEOBJ_TEXT]))):
            layout = self._pages[index].layout
            self._pages[index].close()
            return _from_pdfminer(layout)
        return _from_pdfium(text_page)

    @cached_property
    def _pages(self) -> list[Any]:
        return pdfplumber.open(io.BytesIO(self._data)).pages

    def _lacks_a_font(self, index: int) -> bool:
        with suppress(Exception):  # PDFium opens more damaged files than pdfminer does
            return _names_a_wide_font(self._pages[index].page_obj.resources)
        return False


def _names_a_wide_font(resources: Any, depth: int = 0) -> bool:
    """Whether they have a font for many characters, as Chinese needs, that is not embedded or has no shapes."""
    resources = dict_value(resources or {})
    for font in map(dict_value, dict_value(resources.get("Font", {})).values()):
        for inner in map(dict_value, list_value(font.get("DescendantFonts", []))):
            is_embedded = any(key.startswith("FontFile") for key in dict_value(inner.get("FontDescriptor", {})))
            if not is_embedded or "GlyphLess" in str(inner.get("BaseFont")):
                return True
    nested = (it.resolve().get("Resources") for it in dict_value(resources.get("XObject", {})).values())
    return depth < _MAX_NESTING and any(_names_a_wide_font(it, depth + 1) for it in nested if it)


def _has_no_width(text_object: Any) -> bool:
    left, _, right, _ = text_object.get_bounds()
    return bool(right - left < 0.01)


def _from_pdfium(text_page: Any) -> Iterator[Character]:
    handle, box, x, y = text_page.raw, raw.FS_RECTF(), ctypes.c_double(), ctypes.c_double()
    angle, is_after_space = 0, True
    for index in range(text_page.count_chars()):
        code = raw.FPDFText_GetUnicode(handle, index)
        text = "-" if code in _LINE_END_HYPHENS else chr(code) if 0 < code < 0x110000 else "\ufffd"
        if text.isspace():
            is_after_space = True
            yield " ", angle, 0, 0, 0, 0
            continue
        if is_after_space:
            angle, is_after_space = round(-math.degrees(raw.FPDFText_GetCharAngle(handle, index))) % 360, False
        raw.FPDFText_GetLooseCharBox(handle, index, box)
        raw.FPDFText_GetCharOrigin(handle, index, x, y)
        if angle:
            yield _turned(text, angle, x.value, y.value, box.right - box.left, box.top - box.bottom)
        else:
            yield text, 0, x.value, box.right, y.value, box.top - box.bottom


def _from_pdfminer(layout: Any) -> Iterator[Character]:
    for it in layout:
        if isinstance(it, LTChar):
            a, b, _, _, x, y = it.matrix
            angle = round(math.degrees(math.atan2(b, a))) % 360
            upright = it.get_text(), 0, it.x0, it.x1, it.y0 + 0.15 * it.height, it.height
            yield _turned(it.get_text(), angle, x, y, it.width, it.height) if angle else upright
        elif isinstance(it, LTContainer):
            yield from _from_pdfminer(it)


def _turned(text: str, angle: int, x: float, y: float, width: float, height: float) -> Character:
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    advance, size = (height, width) if abs(sin) > abs(cos) else (width, height)
    return text, angle, x * cos + y * sin, x * cos + y * sin + advance, y * cos - x * sin, size
