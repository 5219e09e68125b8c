"""Reads JSON a row at a time: one a line, in a list, or in a list under a key."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hf_qat.data.examples import Record
from hf_qat.data.readers.cells import plain_name
from hf_qat.data.readers.columns import main_names
from hf_qat.data.readers.limits import ROW_CHARACTERS, check_nesting, too_deep, too_long
from hf_qat.data.readers.messages import is_chat
from hf_qat.data.readers.reading import Reading
from hf_qat.errors import QATError, first_line

# Files that were joined end to end have a byte order mark in the middle.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_DECODER = json.JSONDecoder()


def json_records(chunks: Iterator[str], name: str, reading: Reading) -> Iterator[Record]:
    for place, value, is_alone in _values(_Cursor(chunks, name)):
        inner = _wrapped_rows(value, main_names(reading)) if is_alone else None
        if inner is not None:
            for number, row in enumerate(inner, 1):
                yield _record(f"{name}, row {number}", row)
        else:
            yield _record(place, value)


class _Cursor:
    """A position in a text of which only the part near it is held."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self._chunks, self._name = chunks, name
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The first character of what comes next, or nothing at the end."""
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._at)
            self.skip(len(gap[0]) if gap else 0)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, characters: int) -> None:
        self._line += self._text.count("\n", self._at, self._at + characters)
        self._at += characters

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                line = self._line + self._text.count("\n", self._at, error.pos)
                if may_be_cut and len(self._text) - self._at > ROW_CHARACTERS:
                    raise too_long(self.place) from None
                if not (may_be_cut and self._read_more()):
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise self._invalid(cause if line == self._line else f"{cause} on line {line}") from error
            except ValueError as error:
                raise self._invalid(first_line(error)) from error
            except RecursionError:
                raise too_deep(self.place) from None
        if end - self._at > ROW_CHARACTERS:
            raise too_long(self.place)
        check_nesting(value, self.place)
        self.skip(end - self._at)
        return value

    def _read_more(self) -> bool:
        """At least doubles what is held, so that a long row is parsed only a few times."""
        parts, missing = [self._text[self._at :]], min(len(self._text) - self._at, ROW_CHARACTERS // 4)
        for chunk in self._chunks:
            parts.append(chunk)
            if (missing := missing - len(chunk)) < 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _invalid(self, cause: str) -> QATError:
        return QATError(f"{self.place} is not valid JSON ({cause}): correct or remove that row.")


def _values(cursor: _Cursor) -> Iterator[tuple[str, Any, bool]]:
    """Each with its place, and whether it is all that the file holds."""
    open_list, is_first = None, True
    while character := cursor.peek():
        if character == ("]" if open_list else "["):
            open_list = None if open_list else cursor.place
            cursor.skip(1)
        else:
            place, value = cursor.place, cursor.value()
            yield place, value, is_first and not cursor.peek()
        is_first = False
    if open_list:
        raise QATError(f"{open_list} opens a list that is never closed: check that the file is whole.")


def _wrapped_rows(value: Any, names: set[str]) -> list[Any] | None:
    """As in `{"version": 1, "data": [...]}`, but not the tags of a file that is itself one row."""
    fields = value if isinstance(value, dict) else {}
    lists = [each for each in fields.values() if isinstance(each, list) and each]
    texts = {plain_name(key): each for key, each in fields.items() if isinstance(each, str)}
    if any(map(is_chat, lists)) or names & texts.keys():
        return None
    found = [each for each in lists if isinstance(each[0], dict)] or lists
    if len(found) != 1 or not isinstance(found[0][0], dict | str):
        return None
    return found[0] if len(str(found[0])) > sum(map(len, texts.values())) else None


def _record(place: str, value: Any) -> Record:
    if isinstance(value, dict):
        return place, value
    if isinstance(value, str) or value is None:
        return place, {"text": value}
    raise QATError(f'{place} is neither an object nor a string: write rows such as {{"text": "..."}}.')
