"""Reads an image, and makes it upright, small enough and free of metadata."""

import base64
import io
import math
from contextlib import suppress

from PIL import Image, ImageOps, ImageStat, UnidentifiedImageError

from chatsvc.files.readers.reading import Picture, Reading, Refused, Request

# The largest image that models are sent. Their servers scale anything larger down, or charge for it.
MODEL_PIXELS, MODEL_SIDE = 1_200_000, 2000
MAX_PNG_BYTES = 2**20
# Many phones add a second picture to a JPEG, which makes it an MPO.
_MEDIA_TYPES = {"PNG": "png", "JPEG": "jpeg", "MPO": "jpeg", "WEBP": "webp", "GIF": "gif", "HEIF": "heic"}


def read_image(data: bytes, request: Request) -> Reading | None:
    """None if it is no image of a supported type."""
    formats = ["PNG", "JPEG", "WEBP", "GIF"]
    if data[4:8] == b"ftyp":
        import pi_heif

        pi_heif.register_heif_opener()
        formats = ["HEIF"]
    Image.MAX_IMAGE_PIXELS = None  # checked below, with a better message
    try:
        image = Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        return None
    if image.width * image.height > request.max_pixels:
        raise Refused(
            f"has {image.width} × {image.height} pixels; the limit is {request.max_pixels} in all", "too_large"
        )
    kind = _MEDIA_TYPES[str(image.format)]
    return Reading(f"image/{kind}", picture=for_models(image, is_photo=kind not in ("png", "gif")))


def scale_for_models(width: float, height: float) -> float:
    """The factor that brings this size to the largest that models are sent."""
    return min(math.sqrt(MODEL_PIXELS / (width * height)), MODEL_SIDE / max(width, height))


def for_models(image: Image.Image, *, is_photo: bool) -> Picture:
    """Every server reads JPEG and PNG. PNG keeps the text of a screenshot sharp, but makes a photo large."""
    scale = min(1, scale_for_models(*image.size))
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
    flat.save(encoded := io.BytesIO(), sent_as := "JPEG" if is_photo else "PNG", quality=90)
    if encoded.tell() > MAX_PNG_BYTES and sent_as == "PNG":
        flat.save(encoded := io.BytesIO(), sent_as := "JPEG", quality=90)
    return Picture(f"data:image/{sent_as.lower()};base64,{base64.b64encode(encoded.getvalue()).decode()}", *flat.size)
