"""Turns an upload into what a model can be given. Its type is decided by its bytes.

This runs as a program, `python -m chatsvc.files.decoding`, so that a file which is slow, huge or crashes a parser harms
no worker. It takes a request as JSON in its argument and the file on standard input, and prints the answer as JSON.
"""

import base64
import io
import json
import math
import resource
import sys
import warnings
from contextlib import suppress
from typing import Any

SECONDS = 20
MEMORY_BYTES = 1536 * 2**20
# The largest image that models are sent. Their servers scale anything larger down, or charge for it.
MODEL_PIXELS, MODEL_SIDE = 1_200_000, 2000
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# What editors and spreadsheets save text in. Between the many rarer encodings, a short text could only be guessed.
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
LEGACY_ENCODINGS = ("gb18030", "big5", "cp932", "cp949", "cp1252", "cp1251")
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
    if claimed_type.startswith("image/"):
        raise Refused(f"is not an image of a supported type; {SUPPORTED}")
    return _document("text/plain", _read_text(data), max_chars)


def _read_image(data: bytes, max_pixels: int) -> dict[str, Any] | None:
    from PIL import Image, ImageOps, UnidentifiedImageError  # each library is loaded only if it is needed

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
    image = ImageOps.exif_transpose(image.resize(size, Image.Resampling.LANCZOS))
    flat = Image.new("RGB", image.size, "white")  # a new image also has none of the metadata, such as a location
    flat.paste(image, mask=image if image.mode == "RGBA" else None)
    sent_as = "JPEG" if kind in ("JPEG", "WEBP") else "PNG"  # the two that every server reads
    flat.save(encoded := io.BytesIO(), sent_as, quality=90)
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
    pages, chars = list[str](), 0
    for page in pdf:
        pages.append(page.get_textpage().get_text_bounded().strip())
        page.close()
        if (chars := chars + len(pages[-1])) > max_chars:
            break
    if not chars:
        raise Refused("is a PDF with no text, probably a scanned one; run OCR on it, or upload its pages as images")
    return "\n\n".join(f"[Page {number}]\n{text or '(no text)'}" for number, text in enumerate(pages, 1))


def _read_text(data: bytes) -> str:
    import chardet

    without_escapes = data.replace(b"\x1b[", b" [")  # a log with colours would be taken for a binary file
    found = chardet.detect(without_escapes, include_encodings=ENCODINGS + LEGACY_ENCODINGS, max_bytes=len(data))
    if not found["encoding"]:
        raise Refused(f"is of a type that is not supported; {SUPPORTED}")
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
