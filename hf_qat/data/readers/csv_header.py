"""Finds a table's separator and its header, which may have a title above it."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass

from hf_qat.data.readers.cells import looks_like_a_name, plain_name
from hf_qat.data.readers.columns import main_names
from hf_qat.data.readers.limits import COLUMNS
from hf_qat.data.readers.reading import Reading
from hf_qat.errors import QATError

ONE_COLUMN = "\x1f"
"""Stands for no separator: a spreadsheet of one column does not quote the separators of other locales."""
_SEPARATORS = (ONE_COLUMN, ",", ";", "\t", "|")
_TITLE_ROWS = 20


@dataclass(frozen=True)
class Header:
    cells: list[str]
    delimiter: str
    line: int
    """The one that it ends on."""
    is_named: bool
    """It has a column that was asked for, or that is known by name."""
    fit: float
    """The share of the later rows that are as wide."""
    is_padded: bool
    """A space follows every separator."""

    @property
    def width(self) -> int:
        return filled_width(self.cells)


def find_header(lines: list[str], name: str, reading: Reading) -> Header:
    """From the first `lines` of a file."""
    chosen, wanted = reading.text_column or reading.completion_column, main_names(reading)
    declared = re.fullmatch(r'"?sep=([^"\n])"?\s*', lines[0])  # Excel's convention
    delimiters = reading.delimiter or (declared[1] if declared else _SEPARATORS)
    found = [each for delimiter in delimiters for each in _candidates(lines, delimiter, wanted, reading)]
    best = max(found, key=lambda h: (h.is_named, h.fit >= 0.5, h.width > 1, -h.line, h.fit), default=None)
    if best is None or not (best.is_named or best.width > 1):
        first = next(line.strip()[:60] for line in lines if line.strip())
        raise QATError(
            f"{name} has no clear header (it starts with {first!r}): pass --text_column with the name of a "
            "column and, for an unusual separator, --delimiter; "
            f"or add a header of at most {COLUMNS:,} columns."
        )
    alike = [each for each in found if (each.delimiter, each.width) == (best.delimiter, best.width)]
    # A header above the best one would make that a row of data, which happens to hold a name like "text".
    is_title = best.is_named and (chosen or _is_set_apart(lines, alike[0].line, best))
    if best.width > 1 and alike[0] is not best and not is_title:
        raise QATError(
            f"{name} may have its header on line {alike[0].line} or on line {best.line}: "
            f"pass --text_column with one of {alike[0].cells + best.cells}."
        )
    return best


def filled_width(cells: list[str]) -> int:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def quoting(reading: Reading) -> str | None:
    return None if reading.literal_quotes else '"'


def _candidates(lines: list[str], delimiter: str, wanted: set[str], reading: Reading) -> Iterator[Header]:
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quoting(reading))
    try:
        rows = [(reader.line_num, cells) for cells in reader if len(cells) <= COLUMNS and filled_width(cells)]
    except csv.Error:  # a field past the limit, by this separator
        return
    for index, (line, cells) in enumerate(rows[:_TITLE_ROWS]):
        width, later = filled_width(cells), [row for _, row in rows[index + 1 :]]
        names = [each.strip().strip('"') for each in cells]
        is_named = not wanted.isdisjoint(map(plain_name, names))
        fit = sum(filled_width(row) <= width <= len(row) for row in later) / max(1, len(later))
        # Rows as wide above it mean that it is itself a row of data.
        is_first = all(filled_width(row) != width for _, row in rows[:index])
        if is_named or (is_first and all(looks_like_a_name(each) for each in names if each)):
            starts = [each[:1] for row in later for each in row[1:2]]
            is_padded = width > 1 and all(each[:1] in " " for each in cells[1:]) and _mostly_spaces(starts)
            yield Header(names, delimiter, line, is_named, fit, is_padded)


def _mostly_spaces(starts: list[str]) -> bool:
    """Not all: some writers leave the space out before a quote."""
    return 3 * starts.count(" ") >= len(starts)


def _is_set_apart(lines: list[str], line: int, header: Header) -> bool:
    """Whether an empty row lies between that line and the header."""
    return any(not each.replace(header.delimiter, "").strip() for each in lines[line : header.line - 1])
