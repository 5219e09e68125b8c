"""Reads JSON a row at a time: one a line, in a list, or in a list under a key."""

import json
import math
import re
from collections.abc import Iterator, Set
from itertools import chain, islice, starmap
from typing import Any

from hf_qat.data.examples import Record
from hf_qat.data.readers.cells import WrittenFloat, as_text, plain_name
from hf_qat.data.readers.chats import CHAT_COLUMNS, is_chat
from hf_qat.data.readers.limits import NESTING, ROW_CHARACTERS, check_nesting, take, too_deep, too_long
from hf_qat.data.readers.metadata import is_metadata
from hf_qat.data.readers.unused import UNUSED
from hf_qat.data.tally import METADATA, Tally
from hf_qat.errors import QATError, first_line

_SHARED = CHAT_COLUMNS | {"instruction", "prompt", "context"}
"""Keys beside a wrapped list of rows that become columns of every row."""
# NaN, which pandas writes for a missing value, becomes None.
_DECODER = json.JSONDecoder(
    parse_float=WrittenFloat, parse_constant={"Infinity": math.inf, "-Infinity": -math.inf}.get
)
_BETWEEN_ROWS = re.compile(r"[\s,]+")
_LONGEST_TOKEN = len(r"\ud83d\ude00")


def json_records(chunks: Iterator[str], name: str, names: Set[str], tally: Tally) -> Iterator[Record]:
    """Reads the rows of a file's text. `names` are what the column to train on may be called."""
    opening = next(chunks, "")
    values = _values(chain([opening], chunks), name)
    first = list(islice(values, 2))
    may_wrap = len(first) == 1 and not opening.lstrip().startswith("[")
    if not may_wrap or (key := _key_of_rows(wrapper := first[0][1], names)) is None:
        yield from starmap(_record, chain(first, values))
        return
    shared = {each: value for each, value in wrapper.items() if each != key and plain_name(each) in _SHARED}
    for each in wrapper:
        if each != key and each not in shared:
            tally.leave_out(each, METADATA if is_metadata(each, wrapper[each]) else UNUSED, name)
    for number, value in enumerate(wrapper[key], 1):
        place, row = _record(f"{name}, row {number}", value)
        yield place, shared | row


def _values(chunks: Iterator[str], name: str) -> Iterator[tuple[str, Any]]:
    """Yields the outermost values with their places, but of a list its items. Commas between are optional."""
    line, rows_in_line, open_list = 1, 0, None
    for text in chunks:
        start = 0
        while start < len(text):
            place = f"{name}, line {line}"
            if gap := _BETWEEN_ROWS.match(text, start):
                end = gap.end()
            elif text[start] == ("]" if open_list else "["):
                end, open_list = start + 1, None if open_list else place
            else:
                rows_in_line += 1
                place += f", row {rows_in_line}" * (rows_in_line > 1)
                value, text, start, end = _parse(text, start, chunks, place, line)
                yield place, value
            if breaks := text.count("\n", start, end):
                line, rows_in_line = line + breaks, 0
            start = end
    if open_list:
        raise QATError(f"{open_list} opens a list that is never closed: check that the file is whole.")


def _parse(text: str, start: int, chunks: Iterator[str], place: str, line: int) -> tuple[Any, str, int, int]:
    """Parses the value at `start`, reading on if the text ends in it. Returns it, the text, and its span."""
    while True:
        try:
            value, end = _DECODER.raw_decode(text, start)
            break
        except json.JSONDecodeError as error:
            may_go_on = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN >= len(text)
            if (held := len(text) - start) > ROW_CHARACTERS and may_go_on:
                raise too_long(place) from None
            # Doubling what is held keeps the time linear in a long row.
            more = take(chunks, min(held, ROW_CHARACTERS - held + 1)) if may_go_on else []
            if not more:
                later = text.count("\n", start, error.pos)
                cause = re.sub("( starting)? at$", "", error.msg) + f" on line {line + later}" * (later > 0)
                raise _invalid(place, cause) from error
            text, start = "".join([text[start:], *more]), 0
        except ValueError as error:  # a number of thousands of digits
            raise _invalid(place, first_line(error)) from error
        except RecursionError:
            raise too_deep(place) from None
    if end - start > ROW_CHARACTERS:
        raise too_long(place)
    if text.count("[", start, end) + text.count("{", start, end) > NESTING:
        check_nesting(value, place)
    return value, text, start, end


def _invalid(place: str, cause: str) -> QATError:
    return QATError(f"{place} is not valid JSON ({cause}): correct or remove that row.")


def _key_of_rows(value: Any, names: Set[str]) -> str | None:
    """The key that holds the rows, as in `{"version": 1, "data": [...]}`. None if `value` is one row."""
    fields = value if isinstance(value, dict) else {}
    lists = {key: each for key, each in fields.items() if isinstance(each, list) and each}
    texts = {plain_name(key): text for key, each in fields.items() if (text := as_text(each)) is not None}
    if any(map(is_chat, lists.values())) or names & texts.keys():
        return None
    keys = [key for key in lists if plain_name(key) != "tools"] or [*lists]
    found = [key for key in keys if isinstance(lists[key][0], dict)] or keys
    if len(found) != 1 or not isinstance(lists[found[0]][0], dict | str):
        return None
    own = (text for key, text in texts.items() if key not in _SHARED)
    return found[0] if len(str(lists[found[0]])) > sum(map(len, own)) else None


def _record(place: str, value: Any) -> Record:
    if isinstance(value, dict):
        return place, value
    if isinstance(value, str) or value is None:
        return place, {"text": value}
    raise QATError(f'{place} is neither an object nor a string: write rows such as {{"text": "..."}}.')
