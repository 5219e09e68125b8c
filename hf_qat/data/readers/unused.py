"""Accounts for the columns and message fields that no document uses, so that none is lost silently."""

import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

from hf_qat.data.examples import IGNORED_LABEL, Chat, Completion, Document, Text
from hf_qat.data.readers.cells import Row, as_switch, is_blank, plain_name, structured
from hf_qat.data.readers.metadata import is_media, is_metadata, is_named_as_metadata, texts_in
from hf_qat.data.readers.reading import Reading
from hf_qat.data.tally import METADATA, REPEATED, Tally
from hf_qat.errors import QATError

ON_PURPOSE = "by --ignore_columns"
NOT_NAMED = "because other columns are named"
UNUSED = "for having no place in a text or a chat"
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_MOST_FRAMES = 4
_FRAME_CHARACTERS = 1000
_NAME_THEM = ", or name the columns to learn with --prompt_column and --completion_column, or --text_column"


class UnusedFields:
    """Notes unused fields in the tally or, where a fine-tune would lose text, refuses them."""

    def __init__(self, reading: Reading, tally: Tally, learns: bool) -> None:
        self._tally, self._learns = tally, learns
        self._ignored = {plain_name(name): name for name in reading.ignore_columns or ()}
        tally.ignored = list(self._ignored.values())
        self._met: set[str] = set()
        self._ignored_columns: set[str] = set()
        self._frames: dict[str, set[frozenset[str]]] = {}

    def ignores(self, name: str, place: str) -> bool:
        if is_ignored := bool(self._ignored) and plain_name(name) in self._ignored:
            self._met.add(plain_name(name))
            self._tally.leave_out(name, ON_PURPOSE, place)
        return is_ignored

    def ignores_role(self, role: str, place: str) -> bool:
        """Whether to leave out a role's messages. If a column has its name, the user meant the column."""
        return role not in self._ignored_columns and self.ignores(role, place)

    def kept(self, fields: dict[str, Any], place: str) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if not self.ignores(name, place)}

    def row(self, place: str, cells: dict[str, Any]) -> Row:
        if self._ignored:
            self._ignored_columns.update(self._ignored.keys() & map(plain_name, cells))
            cells = self.kept(cells, place)
        return Row(place, cells)

    def lose(self, names: Sequence[str], what: str, place: str, other_fix: str = "") -> None:
        if self._learns:
            shown = [name[:60] for name in names[:20]]
            raise QATError(
                f"{place} has {what} {', '.join(map(repr, shown))}, which a fine-tune would not learn: "
                f"pass {self._tally.flag_to_ignore(*shown)} to do without{other_fix}."
            )
        for name in names:
            self._tally.leave_out(name, UNUSED, place)

    def check(
        self, row: Row, document: Document, is_chosen: bool, lacks_answer: bool, worded: Container[str]
    ) -> None:
        """Accounts for each column of the row that its document did not use.

        `lacks_answer` says that the document is only a question, which any bare value may answer. In the
        `worded` columns, a single word is text.
        """
        lost = []
        for name, given in row.cells.items():
            if name in row.used or is_blank(given):
                continue
            value = structured(given)
            if self._learns and _rejects(name, value, document):
                raise QATError(
                    f"{row.place} has {name!r} set to {value}, which marks its reply as bad: remove such "
                    f"rows, or pass {self._tally.flag_to_ignore(name)} to learn them too."
                )
            may_answer = lacks_answer and (plain_name(name) == "label" or not is_named_as_metadata(name))
            if may_answer or _is_needed(name, value, document):
                reason = None
            elif name in worded:
                whole = _squeezed(" ".join(_texts(document)))
                reason = REPEATED if _holds(whole, _squeezed(str(given))) else None
            elif is_metadata(name, value):
                reason = METADATA
            else:
                reason = REPEATED if self._repeats(name, value, document) else None
            if reason or is_chosen:
                self._tally.leave_out(name, reason or NOT_NAMED, row.place)
            else:
                lost.append(name)
        if lost:
            self.lose(lost, f"the column{'s' * (len(lost) > 1)}", row.place, _NAME_THEM)

    def remark_on_absent(self, source: str) -> None:
        if absent := [name for plain, name in self._ignored.items() if plain not in self._met]:
            remark = f"--ignore_columns names {', '.join(map(repr, absent))}, which {source} does not have"
            self._tally.remarks = [*(each for each in self._tally.remarks if each != remark), remark]

    def _repeats(self, name: str, value: Any, document: Document) -> bool:
        parts = [part for part in map(_squeezed, _texts(document)) if part]
        whole = f" {' '.join(parts)} "
        if all(_holds(whole, _squeezed(text)) for text in texts_in(name, value)):
            return True
        return isinstance(value, str) and bool(parts) and self._renders(name, _squeezed(value), parts)

    def _renders(self, name: str, text: str, parts: list[str]) -> bool:
        """Whether `text` is just the `parts` in a frame, such as "### Instruction:". A column has few."""
        for part in sorted(parts, key=len, reverse=True):
            if part not in text:
                return False
            text = text.replace(part, "", 1)
        frames = self._frames.setdefault(name, set())
        # Its characters identify a frame, whatever the number of turns and wherever a short part was found.
        frame = frozenset(text)
        if len(frames) < _MOST_FRAMES:
            frames.add(frame)
        return frame in frames and len(text) <= _FRAME_CHARACTERS * len(parts)


def _rejects(name: str, value: Any, document: Document) -> bool:
    """Whether a column marks the reply as bad, as in KTO's data. A `label` of 0 is more often a class."""
    if not isinstance(document, Chat | Completion) or as_switch(value) is not False:
        return False
    return plain_name(name) in ("kto_tag", "weight") or (
        plain_name(name) == "label" and str(value).strip().lower() == "false"
    )


def _is_needed(name: str, value: Any, document: Document) -> bool:
    """Whether a value is not text and yet affects what is learned: a chat's picture, or a loss mask."""
    if isinstance(document, Chat | Completion):
        return is_media(name, value)
    if not isinstance(document, Text) or not isinstance(value, list):
        return False
    return (
        IGNORED_LABEL in value if plain_name(name) == "labels" else plain_name(name) in MASKS and 0 in value
    )


def _texts(document: Document) -> Iterator[str]:
    if isinstance(document, Text):
        yield document.text
    elif isinstance(document, Completion):
        yield from document.prompt.split("\n\n")
        yield document.completion
    elif isinstance(document, Chat):
        for message in document.messages:
            yield from str(message.get("reasoning_content", "")).split("\n\n")
            yield from message["content"].split("\n\n")


def _holds(whole: str, text: str) -> bool:
    """Whether `whole` contains `text`. A short text must match whole words: 4 is not in "42"."""
    return (
        text in whole if len(text) > 20 else re.search(rf"(?<!\w){re.escape(text)}(?!\w)", whole) is not None
    )


def _squeezed(text: str) -> str:
    return " ".join(text.casefold().split())
