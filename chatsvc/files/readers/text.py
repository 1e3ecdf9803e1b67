"""Reads plain text and e-mail."""

import email
import email.policy
from dataclasses import replace

import chardet

from chatsvc.files.readers.reading import SUPPORTED, Reading, Refused, Request

# These are certain from the bytes.
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What else editors and spreadsheets save text in. These can only be guessed.
LEGACY = ("gb18030", "big5", "cp932", "cp949", "euc_jis_2004", "koi8-r", *(f"cp125{number}" for number in range(7)))
_EMAIL_HEADERS = ("From", "To", "Cc", "Date", "Subject")


def read_text(data: bytes, charset: str | None) -> Reading:
    """The text in `charset`, or else in the encoding that it appears to have."""
    sample = data.replace(b"\x1b[", b" [")  # a log's colours are no sign of a binary file
    found = charset or chardet.detect(sample, include_encodings=UNICODE + LEGACY, max_bytes=len(data))["encoding"]
    if not found:
        raise Refused(f"is of a type that is not supported; {SUPPORTED}")
    try:
        reading = Reading("text/plain", data.decode(found))
    except UnicodeError:
        raise Refused(f"is not valid {found}; save it as UTF-8, or give its charset") from None
    if charset or found.lower() in UNICODE:
        return reading
    warning = f"Its encoding was guessed to be {found}. If that is wrong, save it as UTF-8, or give its charset."
    return replace(reading, warnings=[warning], guessed_charset=found)


def read_email(data: bytes, request: Request) -> Reading:
    """Its main headers and its body."""
    message = email.message_from_bytes(data, policy=email.policy.default)
    head = "".join(f"{name}: {message[name]}\n" for name in _EMAIL_HEADERS if message[name])
    reading = Reading("text/plain")
    if (body := message.get_body(("plain", "html"))) and isinstance(content := body.get_payload(decode=True), bytes):
        reading = read_text(content, request.charset or body.get_content_charset()) if content else reading
        if body.get_content_subtype() == "html":
            from chatsvc.files.readers.markup import from_html

            reading = from_html(reading)
    attached = [it.get_filename() or it.get_content_type() for it in message.iter_attachments()]
    warnings = [f"Its attachments were not read: {', '.join(attached)[:300]}."] if attached else []
    text, title = f"{head}\n{reading.text}", str(message["Subject"] or "")
    return replace(reading, text=text, title=title, warnings=reading.warnings + warnings)
