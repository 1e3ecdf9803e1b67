"""Asks a chat model for the rest of a reply that was cut off, and joins the two without a seam.

A new message never begins with a space, so by itself it would not show whether the cut was within a word. The model
is therefore asked to repeat its last words, and the repeat is dropped.
"""

CONTINUE = (
    "Your reply was cut off. Repeat its last five words exactly, and go straight on from there, with no introduction."
)
REPEATED_WORDS = 5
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
        sizes = [it for it in range(1, min(len(start), len(self._so_far)) + 1) if self._so_far.endswith(start[:it])]
        # Text that repeats itself, such as the rows of a table, overlaps in several ways.
        asked = len(" ".join(self._so_far.rsplit(maxsplit=REPEATED_WORDS)[-REPEATED_WORDS:]))
        is_restarted = len(self._so_far) in sizes
        size = len(self._so_far) if is_restarted else min(sizes, key=lambda it: abs(it - asked), default=0)
        is_repeat = (is_restarted and size > 1) or len(start[:size].encode()) >= MIN_OVERLAP_BYTES
        return start[size:] if is_repeat else held
