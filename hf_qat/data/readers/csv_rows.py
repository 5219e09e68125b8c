"""Reads CSV and TSV a row at a time. Every cell stays text, so that `NA` and `007` are not lost."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from hf_qat.data.examples import Record
from hf_qat.data.readers.cells import plain_name
from hf_qat.data.readers.csv_header import ONE_COLUMN, filled_width, find_header, quoting
from hf_qat.data.readers.limits import COLUMNS, ROW_CHARACTERS, too_long
from hf_qat.data.readers.reading import Reading
from hf_qat.data.tally import EMPTY, Tally
from hf_qat.errors import QATError

_SAMPLED_LINES = 200
_SAMPLED_CHARACTERS = 1 << 20
_FENCE = "```"


def csv_records(chunks: Iterator[str], name: str, reading: Reading, tally: Tally) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * ROW_CHARACTERS))
    lines = _lines(chunks, name)
    sample = _sample(lines)
    if not any(line.strip() for line in sample):
        return
    header = find_header(sample, name, reading)
    if header.delimiter != ONE_COLUMN:
        tally.found(name, f"separated by {header.delimiter!r}{' and spaces' * header.is_padded}")
    tally.found(name, f"header on line {header.line}")
    names, width = _distinct(header.cells), header.width
    repeated = list(map(plain_name, header.cells[:width]))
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
        delimiter=header.delimiter,
        quotechar=quoting(reading),
        skipinitialspace=header.is_padded,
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
            elif filled := filled_width(cells):
                if filled > len(names) or len(cells) < width:
                    raise QATError(
                        f"{place} has {len(cells)} cell(s) where the header has {width}: quote the cells "
                        "that hold separators or line breaks, or pass --delimiter."
                    )
                yield place, dict(zip(names, cells, strict=False))
            elif cells:
                tally.count(EMPTY, place)
            place, size = f"{name}, line {header.line + reader.line_num + 1}", 0
    except csv.Error as error:
        raise QATError(
            f"{place} has a stray or unclosed quotation mark: correct it, or pass --literal_quotes if this "
            "file never quotes its cells."
        ) from error


def _lines(chunks: Iterator[str], name: str) -> Iterator[str]:
    parts: list[str] = []
    size = count = 0
    for chunk in chunks:
        *whole, rest = chunk.split("\n")
        for line in whole:
            yield "".join([*parts, line, "\n"])
            parts, size, count = [], 0, count + 1
        parts.append(rest)
        if (size := size + len(rest)) > ROW_CHARACTERS:
            raise too_long(f"{name}, line {count + 1}")
    yield "".join(parts)


def _sample(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        size += len(line)
        if len(sample) == _SAMPLED_LINES or size > _SAMPLED_CHARACTERS:
            break
    return sample


def _distinct(names: list[str]) -> list[str]:
    """Columns of one name are numbered, so that neither is taken unasked."""
    counts = Counter(map(plain_name, names))
    return [
        name if counts[plain_name(name)] == 1 else f"{name} ({index})" for index, name in enumerate(names, 1)
    ]
