"""How large and how deep a row may be. Input past these is refused before it can fill the memory."""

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


def check_nesting(value: Any, place: str) -> None:
    level = [value]
    for _ in range(NESTING + 1):
        containers = [each for each in level if isinstance(each, (dict, list))]
        if not containers:
            return
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise too_deep(place)
