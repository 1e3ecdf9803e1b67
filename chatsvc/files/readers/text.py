"""Reads plain text and e-mail."""

import email
import email.policy
from dataclasses import replace

import chardet
import webencodings

from chatsvc.files.readers.reading import SUPPORTED, Reading, Refused, Request

# These are certain from the bytes, the first of them from a byte order mark.
MARKED = ("utf-8-sig", "utf-16", "utf-32")
UNICODE = (*MARKED, "ascii", "utf-8", "utf-16-le", "utf-16-be")
# What else editors and spreadsheets save text in. These can only be guessed.
LEGACY = ("gb18030", "big5", "cp932", "cp949", "euc_jis_2004", "koi8-r", *(f"cp125{number}" for number in range(7)))
_EMAIL_HEADERS = ("From", "To", "Cc", "Date", "Subject")


def read_text(data: bytes, charset: str | None, declared: str | None = None) -> Reading:
    """The text in the caller's `charset`, or else in Unicode, the one that the file has `declared`, or a guess."""
    sample = data.replace(b"\x1b[", b" [")  # a log's colours are no sign of a binary file
    detected = chardet.detect(sample, include_encodings=UNICODE + LEGACY, max_bytes=len(data))["encoding"] or ""
    # A page that says `gb2312` or `iso-8859-1` means the larger encoding that browsers take it for.
    meant = webencodings.lookup(declared) if declared and detected.lower() not in UNICODE else None
    named = None if detected.lower() in MARKED else charset or (meant and meant.codec_info.name)
    found = named or detected
    if not found:
        raise Refused(f"is of a type that is not supported; {SUPPORTED}", "type")
    try:
        reading = Reading("text/plain", data.decode(found))
    except UnicodeError:
        raise Refused(f"is not valid {found}; save it as UTF-8, or give its charset", "encoding") from None
    if named or found.lower() in UNICODE:
        return reading
    warning = f"Its encoding was guessed to be {found}. If that is wrong, save it as UTF-8, or give its charset."
    return replace(reading, warnings=[warning], guessed_charset=found)


def read_email(data: bytes, request: Request) -> Reading:
    """Its main headers and its body."""
    message = email.message_from_bytes(data, policy=email.policy.default)
    head = "".join(f"{name}: {message[name]}\n" for name in _EMAIL_HEADERS if message[name])
    reading = Reading("text/plain")
    if (body := message.get_body(("plain", "html"))) and isinstance(content := body.get_payload(decode=True), bytes):
        reading = read_text(content, request.charset, body.get_content_charset()) if content else reading
        if body.get_content_subtype() == "html":
            from chatsvc.files.readers.markup import from_html

            reading = from_html(reading)
    attached = [it.get_filename() or it.get_content_type() for it in message.iter_attachments()]
    warnings = [f"Its attachments were not read: {', '.join(attached)[:300]}."] if attached else []
    text, title = f"{head}\n{reading.text}", str(message["Subject"] or "")
    return replace(reading, text=text, title=title, warnings=reading.warnings + warnings)
