"""The text of one page of a PDF, in which what stands in a column on the page does so too."""

import re
import statistics
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pdfplumber.utils.text import extract_text

from chatsvc.files.readers.pdf_characters import Character

# These are in the height of a line. The gaps part two words that have a space between them, any two, and two cells.
SPACE_GAP, WORD_GAP, CELL_GAP, RISE = 0.05, 0.15, 0.9, 0.12
SMALL_TYPE = 0.9  # of the size before it, for a raised or lowered digit
# A page is columns of prose if most of its text is in full lines of at least this many bytes, some side by side.
PROSE_BYTES, PROSE_SHARE, FULL_LINE, LINES_SIDE_BY_SIDE = 25, 0.6, 0.75, 3
_RAISED, _LOWERED = (str.maketrans("0123456789+-−", it) for it in ("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻", "₀₁₂₃₄₅₆₇₈₉₊₋₋"))
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_HAS_COLUMNS = re.compile(r"\S  +\S")


@dataclass(slots=True)
class Run:
    """Characters that follow each other closely on one line: a line of prose, or a cell."""

    text: str
    left: float
    right: float
    baseline: float
    size: float


def page_text(characters: Iterable[Character], fields: Sequence[Run]) -> str:
    """Text that is turned, such as a note in the margin, follows the upright text."""
    characters = list(characters)
    runs = _runs(characters)
    if not _suits_a_grid([run for some in runs.values() for run in some]):
        return "\n".join([" ".join("".join(it[0] for it in characters).split()), *(field.text for field in fields)])
    upright = runs.pop(0, [])
    blocks = _columns(upright) if _is_in_columns(upright) and not fields else [[*upright, *fields]]
    return "\n\n".join(_on_a_grid(block) for block in (*blocks, *runs.values()) if block)


def _runs(characters: Iterable[Character]) -> dict[int, list[Run]]:
    """The runs of each angle."""
    runs, run, last_angle, space = defaultdict[int, list[Run]](list), Run("", 0, 0, 0, 0), 0, ""
    is_apart = False
    for text, angle, left, right, baseline, size in characters:
        if text.isspace():
            space = " "
            continue
        gap, rise, height = left - run.right, baseline - run.baseline, run.size
        if angle == last_angle and -height < gap < CELL_GAP * height and abs(rise) < 0.6 * height:
            space = " " if gap > WORD_GAP * height else space if gap > SPACE_GAP * height else ""
            is_shifted = size < SMALL_TYPE * height and abs(rise) > RISE * height
            is_apart = is_shifted and bool(space or is_apart)  # a word of its own needs no mark
            run.text += space + (
                text.translate(_RAISED if rise > 0 else _LOWERED) if is_shifted and not is_apart else text
            )
            run.right = right
        else:
            runs[angle].append(run := Run(text, left, right, baseline, max(1, size)))
            is_apart = False
        last_angle, space = angle, ""
    return runs


def _suits_a_grid(runs: Sequence[Run]) -> bool:
    """Text that goes downwards or from right to left does not."""
    text = "".join(run.text for run in runs)
    is_vertical = len(runs) > 30 and len(text) < 1.2 * len(runs) and not text.isascii()
    return not (is_vertical or _RIGHT_TO_LEFT.search(text))


def _is_in_columns(runs: Sequence[Run]) -> bool:
    if len(long := [run for run in runs if len(run.text.encode()) >= PROSE_BYTES]) < 2 * LINES_SIDE_BY_SIDE:
        return False
    usual = statistics.quantiles([run.right - run.left for run in long], n=4)[-1]
    full = [run for run in long if run.right - run.left >= FULL_LINE * usual]
    lines = Counter(round(run.baseline / run.size) for run in full)
    starts = max(run.left for run in full) - min(run.left for run in full)
    is_side_by_side = starts >= usual and sum(count > 1 for count in lines.values()) >= LINES_SIDE_BY_SIDE
    return is_side_by_side and sum(len(it.text) for it in full) >= PROSE_SHARE * sum(len(it.text) for it in runs)


def _columns(runs: Sequence[Run]) -> Iterator[list[Run]]:
    """Programs draw one column after the other, so a new one begins wherever the text goes back up the page."""
    block: list[Run] = []
    for run in runs:
        if block and run.baseline > block[-1].baseline + 2 * run.size:
            yield block
            block = []
        block.append(run)
    yield block


def _on_a_grid(runs: Sequence[Run]) -> str:
    size = statistics.median(it.size for it in runs)
    top, left = max(it.baseline for it in runs), min(it.left for it in runs)
    widths = [(it.right - it.left) / len(it.text) for it in runs if it.right - it.left > 1]
    # A cell that is wider on the grid than on the page would push the next out of its column.
    column = max(2, min(0.9 * statistics.median(widths or [size]), 0.5 * size))
    words = [
        {"text": it.text, "x0": it.left - left, "x1": it.left - left, "upright": True}
        | {"top": top - it.baseline, "doctop": top - it.baseline, "bottom": top - it.baseline + size}
        for it in runs
    ]
    box = (0, 0, max(it.left for it in runs) - left, top - min(it.baseline for it in runs) + size)
    grid: dict[str, Any] = {"x_density": column, "x_tolerance": 0, "y_tolerance": 0.4 * size}
    lines = [line.rstrip() for line in extract_text(words, layout=True, layout_bbox=box, **grid).split("\n")]
    return textwrap.dedent("\n".join(_with_words_joined(lines)))


def _with_words_joined(lines: Sequence[str]) -> list[str]:
    """Join each line of prose that ends in a hyphen to the next. The hyphen stays, since it may be part of a name."""
    joined: list[str] = []
    for line in filter(None, lines):
        is_broken = joined and re.search(r"\w-$", joined[-1][-2:]) and line.lstrip()[0].isalnum()
        if is_broken and not any(map(_HAS_COLUMNS.search, (joined[-1], line))):
            joined[-1] += line.lstrip()
        else:
            joined.append(line)
    return joined
