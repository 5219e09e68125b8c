"""How large and how deep a row may be. Input past these is refused before it can fill the memory."""

from collections.abc import Iterable, Iterator
from typing import Any

from hf_qat.errors import QATError

ROW_CHARACTERS = 32_000_000
NESTING = 64
COLUMNS = 65_536


def too_long(place: str) -> QATError:
    return QATError(
        f"{place} starts a row of over {ROW_CHARACTERS:,} characters: split it, or close its quotes."
    )


def too_deep(place: str) -> QATError:
    return QATError(f"{place} is nested over {NESTING} levels deep: flatten it.")


def lines_of(chunks: Iterable[str], name: str) -> Iterator[str]:
    """Yields lines with their ends. One that is too long is refused before all of it is held."""
    parts: list[str] = []
    size = count = 0
    for chunk in chunks:
        *whole, rest = chunk.split("\n")
        for line in whole:
            if size + len(line) > ROW_CHARACTERS:
                raise too_long(f"{name}, line {count + 1}")
            yield "".join([*parts, line, "\n"])
            parts, size, count = [], 0, count + 1
        parts.append(rest)
        if (size := size + len(rest)) > ROW_CHARACTERS:
            raise too_long(f"{name}, line {count + 1}")
    yield "".join(parts)


def check_nesting(value: Any, place: str) -> None:
    level = [value]
    for _ in range(NESTING + 1):
        containers = [each for each in level if isinstance(each, (dict, list))]
        if not containers:
            return
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise too_deep(place)
