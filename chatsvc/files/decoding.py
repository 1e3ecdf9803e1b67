"""Turns an upload into what a model can be given. Its type is decided by its bytes.

This runs as a program, `python -m chatsvc.files.decoding`, so that a file which is slow, huge or crashes a parser harms
no worker. It takes a request as JSON in its argument and the file on standard input, and prints the answer as JSON.
"""

import base64
import io
import json
import math
import re
import resource
import sys
import warnings
from contextlib import closing, suppress
from typing import Any

SECONDS = 20
MEMORY_BYTES = 1536 * 2**20
# The largest image that models are sent. Their servers scale anything larger down, or charge for it.
MODEL_PIXELS, MODEL_SIDE = 1_200_000, 2000
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# What editors and spreadsheets save text in. Between the many rarer encodings, a short text could only be guessed.
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
LEGACY_ENCODINGS: tuple[str, ...] = ("gb18030", "big5", "cp932", "cp949", "euc_jis_2004", "koi8-r")
LEGACY_ENCODINGS += tuple(f"cp125{number}" for number in range(7))
# A file that is named as one of these is meant to be looked at, so it is not read as text.
PICTURE_TYPES = ("png", "jpeg", "webp", "gif", "svg+xml", "bmp", "tiff", "heic", "heif", "avif")
MAX_PNG_BYTES = 2**20
# Scanning apps stamp about this much text on each page.
MAX_STAMP_CHARS = 40
SUPPORTED = "PNG, JPEG, WebP and GIF images, PDFs and text files are supported"


class Refused(Exception):
    """The file cannot be used. The message says why, in words that follow "it"."""


def decode(data: bytes, claimed_type: str, max_pixels: int, max_chars: int) -> dict[str, Any]:
    """The file's `media_type`, its form `for_model`, and for an image its `width` and `height`. Raises Refused."""
    if image := _read_image(data, max_pixels):
        return image
    if data[:1024].lstrip().startswith(b"%PDF-") or (claimed_type == "application/pdf" and b"%PDF-" in data[:1024]):
        return _document("application/pdf", _read_pdf(data, max_chars), max_chars)
    if claimed_type == "application/pdf":
        raise Refused("is named as a PDF, but is not one")
    if claimed_type.removeprefix("image/") in PICTURE_TYPES:
        raise Refused(f"is not an image of a supported type; {SUPPORTED}")
    return _document("text/plain", _read_text(data), max_chars)


def _read_image(data: bytes, max_pixels: int) -> dict[str, Any] | None:
    from PIL import Image, ImageOps, ImageStat, UnidentifiedImageError  # each library is loaded only if it is needed

    Image.MAX_IMAGE_PIXELS = None  # checked below, with a better message
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
    except UnidentifiedImageError:
        return None
    if (pixels := image.width * image.height) > max_pixels:
        raise Refused(f"has {image.width} × {image.height} pixels; the limit is {max_pixels} in all")
    kind = "JPEG" if image.format == "MPO" else str(image.format)  # many phones add a second picture to a JPEG
    scale = min(1, math.sqrt(MODEL_PIXELS / pixels), MODEL_SIDE / max(image.size))
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    image.draft(None, size)
    if image.mode.startswith("I"):  # converting 16 bits to 8 would clip them, and not scale them
        image = image.point(lambda value: value / 256)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image = image.resize(size, Image.Resampling.LANCZOS)
    with suppress(Exception):  # the pixels are of use even if the metadata is damaged
        image = ImageOps.exif_transpose(image)
    mask = image.getchannel("A") if image.mode == "RGBA" else None
    is_white = mask and ImageStat.Stat(image.convert("L"), mask).extrema[0][0] > 200  # it would vanish on white
    # A new image also has none of the metadata, such as a location.
    flat = Image.new("RGB", image.size, "black" if is_white else "white")
    flat.paste(image, mask=mask)
    # Every server reads these two. PNG keeps the text of a screenshot sharp, but makes a photo large.
    flat.save(encoded := io.BytesIO(), sent_as := "JPEG" if kind in ("JPEG", "WEBP") else "PNG", quality=90)
    if encoded.tell() > MAX_PNG_BYTES and sent_as == "PNG":
        flat.save(encoded := io.BytesIO(), sent_as := "JPEG", quality=90)
    url = f"data:image/{sent_as.lower()};base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return {"media_type": f"image/{kind.lower()}", "for_model": url, "width": flat.width, "height": flat.height}


def _read_pdf(data: bytes, max_chars: int) -> str:
    import pypdfium2

    try:
        pdf = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise Refused("is an encrypted PDF; save a copy without the password") from None
        raise Refused("is a damaged PDF") from None
    pdf.init_forms()
    pages, chars = list[str](), 0
    for index in range(len(pdf)):
        if pdf.formenv:
            with closing(pdf[index]) as page:
                page.flatten()  # what was filled in becomes text of the page, when that is next opened
        with closing(pdf[index]) as page:
            # PDFium marks a hyphen at the end of a line with one of these.
            text = re.sub("[\x02\ufffe]", "", page.get_textpage().get_text_bounded()).strip()
            chars += 0 if len(text) <= MAX_STAMP_CHARS and _is_scan(page) else len(text)
        pages.append(text)
        if chars > max_chars:
            break
    if not chars:
        raise Refused("is a PDF with no text, probably a scanned one; run OCR on it, or upload its pages as images")
    return "\n\n".join(f"[Page {number}]\n{text or '(no text)'}" for number, text in enumerate(pages, 1))


def _is_scan(page: Any) -> bool:
    """Whether one picture covers most of the page."""
    import pypdfium2

    boxes = (picture.get_bounds() for picture in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
    return any((right - left) * (top - bottom) > 0.7 * math.prod(page.get_size()) for left, bottom, right, top in boxes)


def _read_text(data: bytes) -> str:
    import chardet

    without_escapes = data.replace(b"\x1b[", b" [")  # a log with colours would be taken for a binary file
    found = chardet.detect(without_escapes, include_encodings=ENCODINGS + LEGACY_ENCODINGS, max_bytes=len(data))
    if not found["encoding"]:
        raise Refused(f"is of a type that is not supported; {SUPPORTED}")
    # One bad byte in UTF-8 makes it look like an older encoding, and all of it would be read as gibberish.
    as_utf8 = data.decode(errors="replace")
    faults = as_utf8.count("\ufffd") - data.count("\ufffd".encode())
    is_mostly_utf8 = 2 * faults <= len(re.findall("[^\x00-\x7f\ufffd]", as_utf8))
    if faults and is_mostly_utf8 and not found["encoding"].lower().startswith("utf-16"):
        line = as_utf8.count("\n", 0, as_utf8.index("\ufffd")) + 1
        raise Refused(f"is UTF-8 with a damaged character in line {line}; mend that, and save it again")
    try:
        return data.decode(found["encoding"])
    except UnicodeDecodeError:
        raise Refused("is text in a mixed or unknown encoding; save it as UTF-8") from None


def _document(media_type: str, text: str, max_chars: int) -> dict[str, Any]:
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").strip("\n")
    if len(text) > max_chars:
        raise Refused(f"has more than {max_chars} characters of text, which is the limit")
    if not text.strip():
        raise Refused("has no text")
    return {"media_type": media_type, "for_model": text}


def main() -> None:
    """Decode one file, under limits of time and memory."""
    for limit, value in [(resource.RLIMIT_CPU, SECONDS), (resource.RLIMIT_AS, MEMORY_BYTES), (resource.RLIMIT_CORE, 0)]:
        with suppress(ValueError, OSError):  # macOS takes no limit on memory
            resource.setrlimit(limit, (value, value))
    warnings.simplefilter("ignore")
    try:
        answer = decode(sys.stdin.buffer.read(), **json.loads(sys.argv[1]))
    except Refused as refusal:
        answer = {"refused": str(refusal)}
    except MemoryError:
        answer = {"refused": "takes too much memory to read"}
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError):  # how the libraries report a broken file
        answer = {"refused": "is damaged or cut short"}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
