"""Gets values out of a row, however its names are spelled."""

import json
import re
from typing import Any

from hf_qat.data.readers.limits import check_nesting, too_deep
from hf_qat.errors import QATError, first_line

_NAME = re.compile(r"[^\W\d][\w .:()/#%&-]{0,39}(?<![.:])")


def plain_name(name: str) -> str:
    return "_".join(name.replace("\ufeff", "").casefold().split())


def looks_like_a_name(text: str) -> bool:
    return len(text.split()) <= 4 and _NAME.fullmatch(text.strip()) is not None


def cell(row: dict[str, Any], name: str, place: str) -> Any:
    """None if the row lacks it. Letter case and stray spaces count only where two names differ by them."""
    if name in row:
        return row[name]
    wanted = plain_name(name)
    matches = [key for key in row if plain_name(key) == wanted]
    if len(matches) > 1:
        raise QATError(f"{place} has each of {matches}: pass --text_column with one of them.")
    return row[matches[0]] if matches else None


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def parsed(value: Any, place: str) -> Any:
    """Tables hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value) if value.strip() else None
    except RecursionError:
        raise too_deep(place) from None
    except ValueError as error:
        raise QATError(f"{place} has a field that is not JSON ({first_line(error)}): correct it.") from error
    check_nesting(value, place)
    return value
