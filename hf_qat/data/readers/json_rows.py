"""Reads JSON a row at a time: one a line, in a list, or in a list under a key."""

import json
import re
from collections.abc import Iterable, Iterator, Set
from decimal import Decimal
from itertools import chain, islice, starmap
from typing import Any

import ijson

from hf_qat.data.examples import Record
from hf_qat.data.readers.cells import WrittenFloat, as_text, plain_name
from hf_qat.data.readers.chats import CHAT_COLUMNS, is_chat
from hf_qat.data.readers.limits import NESTING, ROW_CHARACTERS, check_nesting, lines_of, too_deep, too_long
from hf_qat.data.readers.metadata import is_metadata
from hf_qat.data.readers.unused import UNUSED
from hf_qat.data.tally import METADATA, Tally
from hf_qat.errors import QATError, first_line

_MOST_HELD = ROW_CHARACTERS + (1 << 17)
"""A row is measured with the rest of the chunks that it starts and ends in."""
_DEEPER = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_SHARED = CHAT_COLUMNS | {"instruction", "prompt", "context"}
"""Keys beside a wrapped list of rows that become columns of every row."""
_DECODER = json.JSONDecoder(parse_float=WrittenFloat)
_ESCAPE = re.compile(r"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))", re.IGNORECASE)


def json_records(chunks: Iterator[str], name: str, names: Set[str], tally: Tally) -> Iterator[Record]:
    """Reads the rows of a file's text. `names` are what the column to train on may be called."""
    text = chain([opening := next(chunks, "")], chunks)
    if opening.lstrip().startswith("["):  # the list may be one line of any length
        yield from starmap(_record, _streamed(text, name, 1))
        return
    values = _by_line(text, name)
    first = list(islice(values, 2))
    if len(first) != 1 or (key := _key_of_rows(wrapper := first[0][1], names)) is None:
        yield from starmap(_record, chain(first, values))
        return
    shared = {each: value for each, value in wrapper.items() if each != key and plain_name(each) in _SHARED}
    for each in wrapper:
        if each != key and each not in shared:
            tally.leave_out(each, METADATA if is_metadata(each, wrapper[each]) else UNUSED, name)
    for number, value in enumerate(wrapper[key], 1):
        place, row = _record(f"{name}, row {number}", value)
        yield place, shared | row


def _by_line(chunks: Iterable[str], name: str) -> Iterator[tuple[str, Any]]:
    """Parses JSONL. A file whose first line is not a whole value is indented JSON, and is streamed."""
    lines, is_jsonl = lines_of(chunks, name), False
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place = f"{name}, line {number}"
        try:
            value, is_jsonl = _DECODER.decode(line.strip()), True
        except RecursionError:
            raise too_deep(place) from None
        except ValueError as error:
            if is_jsonl:
                raise _invalid(place, getattr(error, "msg", first_line(error))) from error
            yield from _streamed(chain([line], lines), name, number)
            return
        if line.count("[") + line.count("{") > NESTING:
            check_nesting(value, place)
        yield place, value


def _streamed(chunks: Iterable[str], name: str, line: int) -> Iterator[tuple[str, Any]]:
    """Parses top-level values, or the items of top-level lists, with ijson. The text starts on `line`."""
    events = ijson.sendable_list()
    parser, place, open_list = ijson.basic_parse_coro(events, multiple_values=True), "", None
    depth = size = rows_in_line = 0
    for piece in chain(_pieces(chunks), [""]):
        here = f"{name}, line {line}"
        if not piece and open_list and not depth:
            raise QATError(f"{open_list} opens a list that is never closed: check that the file is whole.")
        if (size := size + len(piece)) > _MOST_HELD:
            raise too_long(place if depth else here)
        _send(parser, piece, place if depth else here, line)
        for event, value in events:
            if not depth and event == ("end_array" if open_list else "start_array"):
                open_list = None if open_list else here
                continue
            if not depth:
                builder, size, rows_in_line = ijson.ObjectBuilder(), 0, rows_in_line + 1
                place = here if rows_in_line == 1 else f"{here}, row {rows_in_line}"
            builder.event(event, WrittenFloat(str(value)) if isinstance(value, Decimal) else value)
            depth += _DEEPER.get(event, 0)
            if depth > NESTING:
                raise too_deep(place)
            if not depth:
                yield place, builder.value
        events.clear()
        if piece.endswith("\n"):
            line, rows_in_line = line + 1, 0


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
    """Cuts text into lines, to number the rows. A long line is cut at commas, which splits no escape."""
    held = ""
    for chunk in chain(chunks, [""]):
        end = 1 + max(chunk.rfind(","), chunk.rfind("\n"))
        if end or not chunk or len(held) > _MOST_HELD:
            yield from re.findall(r".+\n?|\n", held + chunk[:end])
            held = ""
        held += chunk[end:]


def _send(parser: Any, piece: str, place: str, line: int) -> None:
    """Gives ijson the next piece of text. An empty one ends the text."""
    # ijson would read a lone surrogate as a question mark.
    if "\\u" in piece and (half := next(filter(None, _ESCAPE.findall(piece)), None)):
        raise QATError(f"{place} holds '\\{half}', which is half of a character: remove it.")
    try:
        if piece:
            parser.send(piece.encode())
        else:
            parser.close()
    except (ijson.JSONError, ValueError, ArithmeticError, SystemError) as error:  # the last for huge numbers
        cause = first_line(error).removeprefix("b'").split("\\n")[0].rstrip(".")
        where = "" if place.endswith(f" {line}") or not piece else f" on line {line}"
        raise _invalid(place, cause + where + "; write null for NaN" * ("NaN" in str(error))) from error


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
