"""Turns the file IDs of a request into parts of its message."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Protocol

from chatsvc.domain.errors import InvalidRequest, NotFound
from chatsvc.domain.files import MAX_ATTACHMENTS, File
from chatsvc.domain.parts import FilePart
from chatsvc.profiles import Profile
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.inputs import PromptInputs, image_bytes

# A message's documents are sent whole if together they take at most this share of the room that the message leaves.
WHOLE_DOCUMENTS_SHARE = 0.8
# Few texts have more characters to a token, so a document longer than this allows is not even counted.
MAX_CHARS_PER_TOKEN = 8


class FileSource(Protocol):
    """Where files are read from: the store, or the memory of a request that stores nothing."""

    def get_owned(self, user: str, file_id: str) -> File:
        """One of the user's own files. Raises NotFound."""

    def for_model(self, file_ids: Collection[str]) -> dict[str, str]:
        """The form for models of each of these files."""


def owned_files(source: FileSource, user: str, file_ids: Sequence[str]) -> list[File]:
    """The files that a message names, each once. Raises NotFound, or InvalidRequest if there are too many."""
    if len(file_ids) > MAX_ATTACHMENTS:
        raise InvalidRequest(f"attachments: a message has {len(file_ids)}; the limit is {MAX_ATTACHMENTS}.")
    try:
        return [source.get_owned(user, file_id) for file_id in dict.fromkeys(file_ids)]
    except NotFound:
        raise NotFound("attachments: there is no such file. An upload that is not used expires.") from None


def attach(
    question: PromptInputs,
    user: str,
    file_ids: Sequence[str],
    source: FileSource,
    profile: Profile,
    assembler: Assembler,
    *,
    for_human: bool = False,
) -> PromptInputs:
    """`question` with a part for each file. Raises InvalidRequest if the profile's model cannot take one of them.

    A message `for_human` may have any file. Later prompts only name its images, if the model cannot read them.
    """
    files = owned_files(source, user, file_ids)
    parts = [_part(file, profile, source) for file in files]
    if for_human:
        return _with_parts(question, parts)
    images = [file for file in files if file.width or not file.caveats.has_text]
    if images and not profile.model.settings.takes_images:
        raise InvalidRequest(
            f"attachments: '{images[0].name}' {'is an image' if images[0].width else 'has only scanned pages'}, and "
            f"the model of the profile '{profile.name}' cannot read images. "
            f"See models.{profile.model.key}.images in the settings."
        )
    room = WHOLE_DOCUMENTS_SHARE * (assembler.budget - assembler.require_fit(_with_parts(question, parts)))
    texts = {}
    for index, part in enumerate(parts):
        if part.is_image:
            continue
        [text] = source.for_model([part.file_id]).values()
        if len(text) > room * MAX_CHARS_PER_TOKEN:
            continue
        if (tokens := assembler.counter.count(assembler.format.escape(text))) <= room:
            parts[index], texts[part.file_id] = replace(part, tokens=tokens, in_excerpts=False), text
            room -= tokens
    image_room = profile.model.settings.image_bytes - image_bytes(tuple(parts))
    for index, file in enumerate(files):
        if file.caveats.scans and profile.model.settings.takes_images:
            parts[index] = part = _with_scans(parts[index], file, profile, room, image_room)
            room, image_room = room - part.scan_tokens, image_room - part.sent_bytes
    return replace(_with_parts(question, parts), files=texts)


def _with_scans(part: FilePart, file: File, profile: Profile, room: float, image_room: float) -> FilePart:
    """The part with as many of the first scanned pages as fit."""
    for scan in file.caveats.scans:
        tokens = part.scan_tokens + profile.model.image_tokens(scan.width, scan.height)
        if tokens > room or (sent_bytes := part.sent_bytes + scan.sent_bytes) > image_room:
            break
        part = replace(part, scans=(*part.scans, scan.page), scan_tokens=tokens, sent_bytes=sent_bytes)
    return replace(part, lacks_scans=len(part.scans) < file.caveats.scanned_pages)


def _with_parts(question: PromptInputs, parts: Sequence[FilePart]) -> PromptInputs:
    return replace(question, content=(*parts, *question.content))


def _part(file: File, profile: Profile, source: FileSource) -> FilePart:
    if file.width and file.height:
        tokens, [url] = profile.model.image_tokens(file.width, file.height), source.for_model([file.id]).values()
        return FilePart(file.id, file.name, file.media_type, tokens, sent_bytes=len(url))
    return FilePart(file.id, file.name, file.media_type, in_excerpts=True, lacks_scans=bool(file.caveats.scanned_pages))
