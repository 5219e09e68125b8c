"""Gets values out of a row, however its names are spelled."""

import json
import math
import re
from decimal import Decimal
from typing import Any

from hf_qat.data.readers.limits import check_nesting, too_deep
from hf_qat.errors import QATError, first_line

_SWITCHES = dict.fromkeys(["true", "on", "1", "1.0"], True) | dict.fromkeys(
    ["false", "off", "0", "0.0"], False
)
_NAME = re.compile(r"[^\W\d][\w .:()/#%&-]{0,39}(?<![.:])")


class WrittenFloat(float):
    """A number that prints as its file has it, so that the answer 2.50 is not learned as 2.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class Row:
    """A row's cells, and which of them went into its document."""

    def __init__(self, place: str, cells: dict[str, Any]) -> None:
        self.place, self.cells = place, cells
        self.names = frozenset(map(plain_name, cells))
        self.used: set[str] = set()

    def key(self, name: str) -> str | None:
        """A column's name as this row spells it. Case and spaces matter only if two names differ by them."""
        if name in self.cells:
            return name
        if (wanted := plain_name(name)) not in self.names:
            return None
        matches = [key for key in self.cells if plain_name(key) == wanted]
        if len(matches) > 1:
            raise QATError(f"{self.place} has each of {matches}: pass --text_column with one of them.")
        return matches[0]

    def get(self, name: str) -> Any:
        return None if (key := self.key(name)) is None else self.cells[key]

    def take(self, name: str) -> Any:
        """Gets a cell, and marks its column as used."""
        if (key := self.key(name)) is not None:
            self.used.add(key)
        return self.get(name)

    def spare(self, *names: str) -> str | None:
        """The key of the first of these columns that has a value and is not yet used."""
        keys = (key for name in names if name in self.names for key in self.cells if plain_name(key) == name)
        return next((key for key in keys if key not in self.used and not is_blank(self.cells[key])), None)


def plain_name(name: str) -> str:
    return "_".join(name.replace("\ufeff", "").casefold().split())


def looks_like_a_name(text: str) -> bool:
    return len(text.split()) <= 4 and _NAME.fullmatch(text.strip()) is not None


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    is_missing = isinstance(value, float) and math.isnan(value)  # as pandas writes it
    return value is None or value == [] or is_missing


def as_text(value: Any) -> str | None:
    """A cell as text, or None. Numbers and booleans are text too, such as the answer to a sum."""
    if isinstance(value, bool):
        return json.dumps(value)
    return str(value) if isinstance(value, str | int | float | Decimal) else None


def as_switch(value: Any) -> bool | None:
    """True or false, however a file writes them. None for anything else."""
    return _SWITCHES.get((as_text(value) or "").strip().lower())


def parsed(value: Any, place: str) -> Any:
    """Parses a cell that must be a list or an object, which a table holds as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value) if value.strip() else None
    except RecursionError:
        raise too_deep(place) from None
    except ValueError as error:
        raise QATError(
            f"{place} has {value[:30]!r}, which is not JSON ({first_line(error)}): write lists and objects "
            "with json.dumps, or save the rows as JSONL."
        ) from error
    check_nesting(value, place)
    return value


def structured(value: Any) -> Any:
    """The list or object that a cell holds as JSON text, or else the cell as it is."""
    try:
        return parsed(value, "") if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") else value
    except QATError:
        return value
