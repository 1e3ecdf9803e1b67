"""Finds the first of some markers in text that arrives in chunks, optionally ignoring those quoted as code."""

import re
from collections.abc import Collection
from functools import lru_cache

_BACKTICKS_OR_NEWLINE = re.compile(r"`+|\n")
_FENCE = "```"


class MarkerScanner:
    """Passes text through until a marker, holding back whatever might turn out to be one.

    A `quotable` marker does not count if it is inside Markdown code that is closed afterwards. The text from
    such a marker on is held back until the code is closed, or its line or the text ends.
    """

    def __init__(self, markers: tuple[str, ...], *, quotable: Collection[str]) -> None:
        self._pattern = marker_or_its_start(markers)
        self._markers, self._quotable = markers, quotable
        self._passed: list[str] = []  # the text since a point that is known to be outside any code
        self._code_end: re.Pattern[str] | None = None  # set while `held` starts with a marker inside open code
        self.held = ""
        self.marker: str | None = None  # once it is set, `held` is the text that follows it

    def feed(self, text: str, *, final: bool = False) -> str:
        """Take more text, and return the part that is now certain to come before the marker."""
        searched, self.held = len(self.held), self.held + text
        certain = ""
        while self.marker is None:
            if not self._code_end:
                certain, searched = certain + self._pass_up_to_marker(final), 0
                if not self._code_end:
                    break
            end = self._code_end.search(self.held, max(0, searched - 16))
            if not end and not final:
                break
            self._code_end = None
            if end and end[0] != "\n":
                certain += self._pass_code(end.end())
            else:
                self._accept_marker()
        return certain

    def _pass_up_to_marker(self, final: bool) -> str:
        found = self._pattern.search(self.held)
        while final and found and found[1] is None:
            found = self._pattern.search(self.held, found.start() + 1)
        cut = found.start() if found else len(self.held)
        passed, self.held = self.held[:cut], self.held[cut:]
        if self._quotable:
            self._passed.append(passed)
        if found and found[1] is not None:
            if found[1] in self._quotable and (opening := _open_code("".join(self._passed))):
                self._code_end = re.compile(_FENCE if opening.startswith(_FENCE) else f"{opening}|\n")
            else:
                self._accept_marker()
        return passed

    def _pass_code(self, end: int) -> str:
        """Pass code that was closed at `end`, up to any marker that counts inside code too."""
        unquotable = tuple(it for it in self._markers if it not in self._quotable)
        found = marker_or_its_start(unquotable).search(self.held, 1)  # `held` begins with the quoted marker
        cut = min(end, found.start()) if found else end
        passed, self.held = self.held[:cut], self.held[cut:]
        self._passed = [] if cut == end else [*self._passed, passed]
        return passed

    def _accept_marker(self) -> None:
        found = self._pattern.match(self.held)
        assert found
        self.marker, self.held = found[0], self.held[found.end() :]


def _open_code(text: str) -> str | None:
    """The backticks that opened the code in which `text` ends, if it does end in code."""
    opening = None
    for token in _BACKTICKS_OR_NEWLINE.findall(text):
        if opening is None:
            opening = None if token == "\n" else token
        elif token.startswith(_FENCE) if opening.startswith(_FENCE) else token in (opening, "\n"):
            opening = None
    return opening


@lru_cache
def marker_or_its_start(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a whole marker, as group 1, or the beginning of one at the end of the text."""
    beginnings = sorted({marker[:size] for marker in markers for size in range(1, len(marker))})
    whole, begun = ("|".join(map(re.escape, options)) or "(?!)" for options in (markers, beginnings))
    return re.compile(rf"({whole})|(?:{begun})\Z")
