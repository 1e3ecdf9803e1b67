"""Asks a chat model for the rest of a reply that was cut off, and joins the two without a seam.

A new message never begins with a space, so by itself it would not show whether the cut was within a word. The model
is therefore asked to repeat its last words, and the repeat is dropped.
"""

CONTINUE = (
    "Your reply was cut off. Repeat its last five words exactly, and go straight on from there, with no introduction."
)
# A shorter likeness between the end of one piece and the start of the next may be chance.
MIN_OVERLAP_BYTES = 8


class Seam:
    """Takes the continuation piece by piece, and holds it back for as long as it may be a repeat."""

    def __init__(self, so_far: str) -> None:
        self._so_far = so_far
        self._held: str | None = ""

    def feed(self, text: str) -> str:
        """The text that is now certain to be new."""
        if self._held is None:
            return text
        self._held += text
        return "" if self._held.lstrip() in self._so_far else self.finish()

    def finish(self) -> str:
        """What has been held back, less the repeat."""
        held, self._held = self._held or "", None
        start = held.lstrip()
        sizes = range(min(len(start), len(self._so_far)), 0, -1)
        size = next((it for it in sizes if self._so_far.endswith(start[:it])), 0)
        is_repeat = size == len(self._so_far) > 1 or len(start[:size].encode()) >= MIN_OVERLAP_BYTES
        return start[size:] if is_repeat else held
