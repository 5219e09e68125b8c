"""How large and how deep a row may be. Input past these is refused before it can fill the memory."""

import io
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
    line, number = "", 1
    for chunk in chunks:
        for part in io.StringIO(chunk):
            line += part
            if len(line) > ROW_CHARACTERS:
                raise too_long(f"{name}, line {number}")
            if line.endswith("\n"):
                yield line
                line, number = "", number + 1
    yield line


def take(texts: Iterable[str], characters: int) -> list[str]:
    """The next texts, up to the one that reaches this many characters."""
    taken = []
    for text in texts:
        taken.append(text)
        if (characters := characters - len(text)) <= 0:
            break
    return taken


def check_nesting(value: Any, place: str) -> None:
    level = [value]
    for _ in range(NESTING + 1):
        containers = [each for each in level if isinstance(each, (dict, list))]
        if not containers:
            return
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise too_deep(place)
