"""Files to upload, made on the spot."""

import base64
import io

import pypdf
from PIL import Image
from pypdf.generic import (
    ArrayObject,
    DecodedStreamObject,
    DictionaryObject,
    NameObject,
    NumberObject,
    RectangleObject,
    TextStringObject,
)


def image(kind="PNG", size=(64, 32), mode="RGB", **options):
    """Red on its left half, and blue on its right."""
    picture = Image.new("RGB", size, "blue")
    picture.paste("red", (0, 0, size[0] // 2, size[1]))
    picture.convert(mode).save(saved := io.BytesIO(), kind, **options)
    return saved.getvalue()


def images_in(request):
    """The images of a request to a chat server."""
    contents = [message["content"] for message in request["messages"] if isinstance(message["content"], list)]
    urls = [part["image_url"]["url"] for content in contents for part in content if part["type"] == "image_url"]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(";base64,")[2]))) for url in urls]


def pdf(*pages, **encryption):
    writer = pypdf.PdfWriter()
    names = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    font = _dictionary({key: NameObject(value) for key, value in names.items()})
    for text in pages:
        page, content = writer.add_blank_page(600, 800), DecodedStreamObject()
        page[NameObject("/Resources")] = _dictionary({"/Font": _dictionary({"/F1": font})})
        content.set_data(f"BT /F1 12 Tf 50 700 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    if encryption:
        writer.encrypt(**encryption, algorithm="AES-256")
    return _saved(writer)


def filled_form(label, value):
    writer = pypdf.PdfWriter(io.BytesIO(pdf(label)))
    field = _dictionary({"/Subtype": NameObject("/Widget"), "/FT": NameObject("/Tx"), "/F": NumberObject(4)})
    texts = {"/T": "order", "/V": value, "/DA": "/Helv 12 Tf 0 g"}
    field.update({NameObject(key): TextStringObject(text) for key, text in texts.items()})
    field[NameObject("/Rect")] = RectangleObject([50, 600, 300, 620])
    fields = ArrayObject([writer.add_annotation(0, field).indirect_reference])
    writer.root_object[NameObject("/AcroForm")] = _dictionary({"/Fields": fields})
    return _saved(writer)


def _saved(writer):
    writer.write(saved := io.BytesIO())
    return saved.getvalue()


def _dictionary(entries):
    return DictionaryObject({NameObject(key): value for key, value in entries.items()})
