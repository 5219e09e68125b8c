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
# Python writes these, where ijson takes only strict JSON.
_NOT_A_NUMBER = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity')
_LAST_COMMA = re.compile(r",(?=\s*\]\s*\Z)")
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
    """Parses JSONL. From the first line that is not one whole row, the streaming parser reads on."""
    lines = lines_of(chunks, name)
    for number, line in enumerate(lines, 1):
        if not (row := line.strip().strip(",")):
            continue
        try:
            value = _DECODER.decode(row)
        except (ValueError, RecursionError):
            yield from _streamed(chain([line], lines), name, number)
            return
        place = f"{name}, line {number}"
        if row.count("[") + row.count("{") > NESTING:
            check_nesting(value, place)
        if isinstance(value, list):
            yield from ((f"{place}, row {count}", each) for count, each in enumerate(value, 1))
        else:
            yield place, value


def _streamed(chunks: Iterable[str], name: str, line: int) -> Iterator[tuple[str, Any]]:
    """Parses with ijson, which gets a line at a time, or less, so that each row's first line is known.

    A line between rows starts it afresh, so commas there are as optional as they are in JSONL.
    """
    events, parser = ijson.sendable_list(), None
    builder, place, open_list = ijson.ObjectBuilder(), "", None
    depth = size = rows_in_line = 0
    for piece in chain(_without_nan(_pieces(chunks)), [""]):
        here = f"{name}, line {line}"
        if not piece and open_list and not depth:
            raise QATError(f"{open_list} opens a list that is never closed: check that the file is whole.")
        if (size := size + len(piece)) > _MOST_HELD:
            raise too_long(place if depth else here)
        if parser is None:
            if not (piece := piece.lstrip(", \t")):
                continue
            parser = ijson.basic_parse_coro(events, multiple_values=True)
            parser.send(b"[" if open_list else b" ")
            events.clear()
        if depth or piece != ",\n":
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
            line, rows_in_line, parser = line + 1, 0, parser if depth else None


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
    """Cuts text into pieces that end at a line's end or before a comma, which splits no word or escape."""
    held: list[str] = []
    size = 0
    for chunk in chunks:
        end = chunk.rfind(",")
        if end < 0 and chunk.strip(" \t\n]"):
            end = chunk.rfind("\n")
        if end < 0 and (size := size + len(chunk)) <= _MOST_HELD:
            held.append(chunk)
        else:
            yield from _split("".join([*held, chunk[:end]]))
            held, size = [chunk[end:]], 0
    yield from _split(_LAST_COMMA.sub("", "".join(held)))


def _split(text: str) -> list[str]:
    """Splits at the ends of lines, and before a comma that ends one after a bracket."""
    *whole, rest = text.split("\n")
    pieces = []
    for line in whole:
        pieces += [line[:-1], ",\n"] if line.endswith(("},", "],")) else [f"{line}\n"]
    return pieces + [rest] * bool(rest)


def _without_nan(pieces: Iterable[str]) -> Iterator[str]:
    """Writes null for NaN and Infinity, but not in a string, which may have begun in an earlier piece."""
    quote = ""
    for piece in pieces:
        text = quote + piece
        if "NaN" in piece or "Infinity" in piece:
            piece = _NOT_A_NUMBER.sub(lambda match: match[1] or "null", text)[len(quote) :]
        yield piece
        quote = "" if text[-1] == "\n" else '"' * (text.replace("\\\\", "").replace('\\"', "").count('"') % 2)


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
        raise QATError(f"{place} is not valid JSON ({cause}{where}): correct or remove that row.") from error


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
