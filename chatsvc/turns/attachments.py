"""Turns the file IDs of a request into parts of its message."""

from collections.abc import Sequence
from dataclasses import replace

from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.files import File
from chatsvc.domain.parts import FilePart
from chatsvc.profiles import Profile
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.inputs import PromptInputs
from chatsvc.storage.files import FileStore

# A message's documents are sent whole if together they take at most this share of the room that the message leaves.
WHOLE_DOCUMENTS_SHARE = 0.5
# Few texts have more characters to a token, so a document longer than this allows is not even counted.
MAX_CHARS_PER_TOKEN = 8


def attach(
    question: PromptInputs, files: Sequence[File], file_store: FileStore, profile: Profile, assembler: Assembler
) -> PromptInputs:
    """`question` with a part for each file. Raises InvalidRequest if the profile's model cannot take one of them."""
    images = [file for file in files if file.width]
    if images and not profile.model.settings.takes_images:
        raise InvalidRequest(
            f"attachments: '{images[0].name}' is an image, and the model of the profile '{profile.name}' cannot read "
            f"images. See models.{profile.model.key}.images in the settings."
        )
    parts = [_part(file, profile) for file in files]
    room = WHOLE_DOCUMENTS_SHARE * (assembler.budget - assembler.require_fit(replace(question, content=tuple(parts))))
    texts = {}
    for index, part in enumerate(parts):
        if part.is_image:
            continue
        [text] = file_store.for_model([part.file_id]).values()
        if len(text) > room * MAX_CHARS_PER_TOKEN:
            continue
        if (tokens := assembler.counter.count(assembler.format.escape(text))) <= room:
            parts[index], texts[part.file_id] = replace(part, tokens=tokens, in_excerpts=False), text
            room -= tokens
    return replace(question, content=tuple(parts), files=texts)


def _part(file: File, profile: Profile) -> FilePart:
    if file.width and file.height:
        return FilePart(file.id, file.name, file.media_type, profile.model.image_tokens(file.width, file.height))
    return FilePart(file.id, file.name, file.media_type, in_excerpts=True)
