"""Works out what of a conversation a prompt did not give the model whole."""

from chatsvc.domain.parts import files_of
from chatsvc.domain.turns import Omitted
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.inputs import History


def omitted_from(prompt: Prompt, history: History, tokens_read: int | None = None) -> Omitted:
    """`prompt` was built from `history`. `tokens_read` is set if the server cut it, which takes the oldest turns."""
    inputs = prompt.inputs
    window, lost = list(inputs.window), prompt.tokens - (tokens_read or prompt.tokens)
    while window and lost > 0:
        lost -= window.pop(0).tokens
    contents = [*(turn.content for turn in window if turn.content), inputs.content]
    held = [file.file_id for content in contents for file in files_of(content)]
    takes_images = prompt.format.takes_images
    with_scans = {it.file_id for it in inputs.scanned_files if takes_images}
    is_whole = (it for it in inputs.whole_files if not it.lacks_scans and (not it.scans or it.file_id in with_scans))
    whole = {it.file_id for it in is_whole if takes_images or not it.is_image}.intersection(held)
    outside = history.with_last(window).earlier
    files = tuple(file_id for file_id in (*outside.files, *held) if file_id not in whole)
    return Omitted(outside.turns, by_server=tokens_read is not None) + Omitted(files=files)
