"""Reads CSV and TSV a row at a time. Every cell stays text, so that `NA` and `007` are not lost."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Set
from itertools import chain, islice, pairwise
from typing import NamedTuple

from hf_qat.data.examples import Record
from hf_qat.data.readers.cells import looks_like_a_name, plain_name
from hf_qat.data.readers.limits import COLUMNS, ROW_CHARACTERS, lines_of, take, too_long
from hf_qat.data.readers.reading import Reading
from hf_qat.data.tally import EMPTY, Tally
from hf_qat.errors import QATError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
"""The delimiter for a table of one column, whose writer quotes only its own locale's separator."""
_FIRST_LINES = 40
_FIRST_CHARACTERS = 1 << 20
_FENCE = "```"


class _Row(NamedTuple):
    """One of a file's first rows, under one separator."""

    line: int
    """The number of the line that the row ends on."""
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [each.strip().strip('"') for each in self.cells]

    @property
    def width(self) -> int:
        return _filled_width(self.cells)

    @property
    def is_names(self) -> bool:
        return all(looks_like_a_name(each) for each in self.names if each)

    def holds(self, names: Set[str]) -> bool:
        return not names.isdisjoint(map(plain_name, self.names))

    def lies_under(self, headers: list["_Row"], lines: list[str]) -> "_Row | None":
        """The first of `headers` that this row could belong to: as wide, with no empty row between."""
        for above in headers:
            is_alike = (above.delimiter, above.width) == (self.delimiter, self.width)
            between = (each.replace(self.delimiter, "").strip() for each in lines[above.line : self.line])
            if above.line < self.line and is_alike and all(between):
                return above
        return None


def csv_records(
    chunks: Iterator[str], name: str, names: Set[str], reading: Reading, tally: Tally
) -> Iterator[Record]:
    """Reads the rows of a file's text. `names` are what the column to train on may be called."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * ROW_CHARACTERS))
    lines = lines_of(chunks, name)
    sample = take(islice(lines, _FIRST_LINES), _FIRST_CHARACTERS)
    if not any(line.strip() for line in sample):
        return
    header = _header(sample, name, names, reading)
    is_padded = header.width > 1 and _is_padded(header, sample[header.line :])
    is_one_column = len(header.cells) == 1 and not reading.delimiter
    if not is_one_column:
        tally.found(name, f"separated by {header.delimiter!r}{' and spaces' * is_padded}")
    tally.found(name, f"header on line {header.line}")
    columns, width = _distinct(header.names), header.width
    repeated = list(map(plain_name, header.names[:width]))
    is_fenced = any(line.startswith(_FENCE) for line in sample[: header.line])
    place, size = f"{name}, line {header.line + 1}", 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in islice(chain(sample, lines), header.line, None):
            if (size := size + len(line)) > ROW_CHARACTERS:
                raise too_long(place)
            yield line

    reader = csv.reader(
        measured(),
        delimiter=_NO_SEPARATOR if is_one_column else header.delimiter,
        quotechar=_quote(reading),
        skipinitialspace=is_padded,
        strict=True,
    )
    try:
        for cells in reader:
            if len(cells) > COLUMNS:
                raise QATError(f"{place} has over {COLUMNS:,} cells: quote its text, or pass --delimiter.")
            if size < 4096 and list(map(plain_name, cells[:width])) == repeated:
                tally.count("dropped for repeating the header", place)
            elif is_fenced and "".join(cells).strip() == _FENCE:
                tally.count("dropped as the end of a Markdown fence", place)
            elif filled := _filled_width(cells):
                if filled > len(columns) or len(cells) < width:
                    raise QATError(
                        f"{place} has {len(cells)} cell(s) where the header has {width}: quote the cells "
                        "that hold separators or line breaks, or pass --delimiter."
                    )
                yield place, dict(zip(columns, cells, strict=False))
            elif cells:
                tally.count(EMPTY, place)
            place, size = f"{name}, line {header.line + reader.line_num + 1}", 0
    except csv.Error as error:
        raise QATError(
            f"{place} has a stray or unclosed quotation mark: correct it, or pass --literal_quotes if this "
            "file never quotes its cells."
        ) from error


def _header(lines: list[str], name: str, names: Set[str], reading: Reading) -> _Row:
    """Finds the header: the first row with the requested column, else a known one, else only names."""
    declared = re.fullmatch(r'"?sep=([^"\n])"?\s*', lines[0])  # Excel's convention
    rows, aligned, unknown = list[_Row](), list[_Row](), list[_Row]()
    for delimiter in reading.delimiter or (declared[1] if declared else _SEPARATORS):
        reader = csv.reader(lines, delimiter=delimiter, quotechar=_quote(reading))
        found = [_Row(reader.line_num, delimiter, cells) for cells in reader if len(cells) <= COLUMNS]
        found = [row for row in found if row.width]
        fit = [row for row, after in pairwise(found) if after.width <= row.width <= len(after.cells)]
        first_of_width = {row.width: row for row in reversed(found)}
        unknown += [row for row in fit if row.width > 1 and row is first_of_width[row.width] and row.is_names]
        rows, aligned = rows + found, aligned + fit
    named = [row for row in rows if row.holds(reading.main_names())]
    known = named or [
        row for row in rows if row.holds(names) and (row.is_names or not row.lies_under(unknown, lines))
    ]
    known = [row for row in known if row in aligned] or known
    # A lone name right above a header is a title, such as the sheet's.
    titles = {row.line - gap for row in known if row.width > 1 for gap in (1, 2)}
    known = [row for row in known if row.width > 1 or row.line not in titles]
    header = min(known or unknown, key=lambda row: (row.line, -len(row.cells)), default=None)
    if header is None:
        first = next(line.strip()[:60] for line in lines if line.strip())
        raise QATError(
            f"{name} has no clear header (it starts with {first!r}): pass --text_column with the name of a "
            "column and, for an unusual separator, --delimiter; "
            f"or add a header of at most {COLUMNS:,} columns."
        )
    # Under a header of unknown names, a row of data may happen to hold a word like "text".
    if not named and (above := header.lies_under(unknown, lines)):
        raise QATError(
            f"{name} may have its header on line {above.line} or on line {header.line}: "
            f"pass --text_column with one of {above.names + header.names}."
        )
    return header


def _is_padded(header: _Row, later: list[str]) -> bool:
    """Whether a space follows the separators. Some writers leave it out before a quote."""
    starts = [row[1][:1] for row in csv.reader(later, delimiter=header.delimiter) if len(row) > 1]
    return all(each[:1] in " " for each in header.cells[1:]) and 3 * starts.count(" ") >= len(starts)


def _filled_width(cells: list[str]) -> int:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _quote(reading: Reading) -> str | None:
    return None if reading.literal_quotes else '"'


def _distinct(names: list[str]) -> list[str]:
    """Numbers the columns that share a name, so that none of them is taken unasked."""
    counts = Counter(map(plain_name, names))
    return [
        name if counts[plain_name(name)] == 1 else f"{name} ({index})" for index, name in enumerate(names, 1)
    ]
