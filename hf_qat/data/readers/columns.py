"""Makes a document of each row, by that row's own columns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from hf_qat.data.examples import IGNORED_LABEL, Chat, Completion, Document, Record, Text, TokenIds
from hf_qat.data.readers.cells import Row, as_switch, as_text, is_blank, parsed, plain_name
from hf_qat.data.readers.chats import CHAT_COLUMNS, is_chat, is_turns, make_chat
from hf_qat.data.readers.layouts import (
    PROMPTS,
    TOKEN_COLUMN,
    ColumnLayout,
    chosen_layout,
    known_layout,
    no_layout,
    usual_layout,
)
from hf_qat.data.readers.metadata import is_named_as_metadata
from hf_qat.data.readers.reading import Reading
from hf_qat.data.readers.unused import MASKS, UnusedFields
from hf_qat.data.tally import EMPTY, Tally
from hf_qat.errors import QATError

_SAMPLED_ROWS = 64
_PROMPT_PARTS = ("context", "input")


class RowReader:
    """Makes documents of rows, in one pass. Of `several` sources, only one need have the named columns."""

    def __init__(self, reading: Reading, tally: Tally, learns: bool, several: bool = False) -> None:
        self._tally, self._several, self._chosen = tally, several, chosen_layout(reading)
        self._unused, self._learns = UnusedFields(reading, tally, learns), learns
        self._lacking: QATError | None = None
        self._has_met_chosen = False

    def documents(self, records: Iterable[Record], name: str) -> Iterator[Document]:
        rows = self._filled(records)
        sample = list(islice(rows, _SAMPLED_ROWS))
        if not sample:
            return
        usual = self._layout(sample, name)
        is_chosen, asks = usual is self._chosen, _holds_only_questions(sample, usual)
        worded = _worded_columns(sample)
        for row in chain(sample, rows):
            layout = usual if is_chosen else known_layout(row) or usual
            document = self._document(row, layout)
            self._unused.check(row, document, is_chosen, asks and isinstance(document, Text), worded)
            if is_blank(row.get(layout.main)) or (isinstance(document, Chat) and not document.messages):
                self._tally.count(EMPTY, row.place)
            else:
                self._describe(name, row, layout)
                yield document

    def finish(self, name: str) -> None:
        if self._lacking and not self._has_met_chosen:
            raise self._lacking
        self._unused.remark_on_absent(name)

    def _filled(self, records: Iterable[Record]) -> Iterator[Row]:
        for place, cells in records:
            if all(map(is_blank, cells.values())):
                self._tally.count(EMPTY, place)
            else:
                yield self._unused.row(place, cells)

    def _layout(self, sample: list[Row], name: str) -> ColumnLayout:
        if self._chosen:
            if self._chosen.is_among(frozenset().union(*(row.names for row in sample))):
                self._has_met_chosen = True
                return self._chosen
            self._lacking = self._lacking or no_layout(sample, name, self._chosen)
        if (self._chosen and not self._several) or not (layout := usual_layout(sample, self._learns)):
            raise no_layout(sample, name, self._chosen)
        return layout

    def _describe(self, name: str, row: Row, layout: ColumnLayout) -> None:
        self._tally.found(name, str(layout))
        for key in sorted(row.used - set(map(row.key, (layout.main, *layout.prompt)))):
            self._tally.found(name, f"with {key!r}")

    def _document(self, row: Row, layout: ColumnLayout) -> Document:
        """Makes a row's document, even if its main column is empty, so that the other columns are checked."""
        main = "" if is_blank(value := row.take(layout.main)) else value
        if layout.prompt:
            return self._pair(row, layout, main)
        if main == "":
            return make_chat(row, [], [], self._unused)
        if plain_name(layout.main) == TOKEN_COLUMN:
            return _token_ids(row, parsed(main, row.place))
        if is_chat(main) and (layout.main != "text" or isinstance(main, list)):
            return make_chat(row, [], main, self._unused)
        return Text(row.place, _string(main, layout.main, row.place))

    def _pair(self, row: Row, layout: ColumnLayout, reply: Any) -> Document:
        parts = {name: part for name in layout.prompt if not is_blank(part := row.take(name))}
        place, plain = row.place, None
        if any(map(is_turns, parts.values())):
            context = [turn for name, part in parts.items() for turn in _turns(part, "user", name, place)]
        else:
            prompt = "\n\n".join(
                _string(part, name, place) for name, part in _with_context(row, parts).items()
            )
            context = [{"role": "user", "content": prompt}] if prompt or not is_turns(reply) else []
            if not is_turns(reply):
                is_dialogue = plain_name(layout.main) != "completion"
                plain = Completion(place, prompt, _string(reply, layout.main, place), is_dialogue)
                if row.names.isdisjoint(CHAT_COLUMNS):
                    return plain
        chat = make_chat(row, context, _turns(reply, "assistant", layout.main, place), self._unused)
        if plain is None:
            return chat
        system = [each["content"] for each in chat.messages[:1] if each["role"] == "system"]
        if not system and not chat.columns:
            return plain
        return chat._replace(plain=plain._replace(prompt="\n\n".join([*system, plain.prompt])))


def _holds_only_questions(sample: Sequence[Row], layout: ColumnLayout) -> bool:
    if layout.prompt or layout.main == "text":
        return False
    asked = sum(str(row.get(layout.main)).rstrip().endswith(("?", "\uff1f", "=")) for row in sample)
    return plain_name(layout.main) in PROMPTS or 2 * asked > len(sample)


def _worded_columns(sample: Sequence[Row]) -> set[str]:
    """The columns of single words that mostly differ from row to row, and so are text, not categories."""
    columns = defaultdict(list)
    for row in sample:
        for name, value in row.cells.items():
            if not is_blank(value):
                columns[name].append(value)
    worded = set()
    for name, values in columns.items():
        words = {
            each for each in values if isinstance(each, str) and each.isalpha() and as_switch(each) is None
        }
        if len(words) > max(2, len(values) / 2) and not is_named_as_metadata(name):
            worded.add(name)
    return worded


def _with_context(row: Row, parts: dict[str, Any]) -> dict[str, Any]:
    """Adds the row's context to a prompt: after an instruction, as in Alpaca, and before a question."""
    context, follows = {}, "instruction" in map(plain_name, parts)
    for key in filter(None, map(row.spare, _PROMPT_PARTS)):
        value = row.get(key)
        texts = [as_text(each) for each in (value if isinstance(value, list) else [value])]
        if None in texts or is_turns(value):
            continue
        text = "\n\n".join(map(str, texts))
        if follows or not any(text.strip() in str(part) and len(text.split()) > 2 for part in parts.values()):
            row.take(key)
            context[key] = text
    return parts | context if follows else context | parts


def _turns(value: Any, role: str, name: str, place: str) -> list[Any]:
    return (
        parsed(value, place) if is_turns(value) else [{"role": role, "content": _string(value, name, place)}]
    )


def _string(value: Any, name: str, place: str) -> str:
    if (text := as_text(value)) is None:
        raise QATError(f"{place} has no text in {name!r}, but {repr(value)[:40]}: write it as a string.")
    return text


def _token_ids(row: Row, ids: Any) -> TokenIds:
    if not isinstance(ids, list) or set(map(type, ids)) - {int}:
        raise QATError(f"{row.place} has {TOKEN_COLUMN} that are not a list of integers: correct that row.")
    labels, attended, *masks = (_beside(ids, row, name) for name in ("labels", "attention_mask", *MASKS))
    masks.append(labels and [label != IGNORED_LABEL for label in labels])
    given = [mask for mask in masks if mask and not all(mask)]
    kept = [index for index in range(len(ids)) if attended is None or attended[index]]
    learned = [all(mask[index] for mask in given) for index in kept] if given else None
    return TokenIds(row.place, [ids[index] for index in kept], learned)


def _beside(ids: list[int], row: Row, name: str) -> list[Any] | None:
    """Takes a column with a value for each token. A single label is a classifier's, and is not taken."""
    value = row.get(name)
    if isinstance(value, str) and value.startswith("["):
        value = parsed(value, row.place)
    if not isinstance(value, list):
        return None
    if len(value) != len(ids):
        raise QATError(
            f"{row.place} has {len(ids)} {TOKEN_COLUMN} and {len(value)} {name}: correct that row."
        )
    row.take(name)
    return value
