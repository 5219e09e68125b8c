"""Finds which of a row's columns hold its text, chat, or prompt and reply, and makes a document of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from hf_qat.data.examples import IGNORED_LABEL, Chat, Completion, Document, Record, Text, TokenIds
from hf_qat.data.readers.cells import Row, as_switch, as_text, is_blank, looks_like_a_name, parsed, plain_name
from hf_qat.data.readers.chats import CHAT_COLUMNS, is_chat, is_turns, make_chat
from hf_qat.data.readers.metadata import is_named_as_metadata
from hf_qat.data.readers.reading import Reading
from hf_qat.data.readers.unused import MASKS, UnusedFields
from hf_qat.data.tally import EMPTY, Tally
from hf_qat.errors import QATError

_TOKEN_COLUMN = "input_ids"
PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input")
REPLIES = ("response", "output", "completion", "solution", "answer")
CHATS = ("messages", "conversations", "conversation")
_SAMPLED_ROWS = 64
_PROMPT_PARTS = ("context", "input")


@dataclass(frozen=True)
class ColumnLayout:
    main: str
    """The column with the text, chat or token ids or, if there is a prompt, with the reply."""
    prompt: tuple[str, ...] = ()

    def __str__(self) -> str:
        prompt = f"prompt in {' and '.join(map(repr, self.prompt))}, reply in " if self.prompt else "column "
        return f"{prompt}{self.main!r}"

    def is_among(self, names: frozenset[str]) -> bool:
        return names.issuperset(map(plain_name, (self.main, *self.prompt)))


_KNOWN = [
    *map(ColumnLayout, CHATS),
    ColumnLayout("completion", ("prompt",)),
    ColumnLayout("response", ("prompt",)),
    ColumnLayout("output", ("instruction",)),
    ColumnLayout("text"),
    ColumnLayout(_TOKEN_COLUMN),
    *(ColumnLayout(reply, (prompt,)) for prompt in PROMPTS for reply in REPLIES),
]
MAIN_NAMES = frozenset(layout.main for layout in _KNOWN)


def _known_layout(row: Row) -> ColumnLayout | None:
    """The first known layout that the row fills. A `text` does not stand in for a reply that is missing."""
    lacks_reply = False
    for layout in _known_among(row.names):
        main = row.get(layout.main)
        is_text = all(
            is_chat(each) or not each or as_text(each) for each in (main, *map(row.get, layout.prompt))
        )
        if is_chat(main) if layout.main in CHATS else not is_blank(main) and (is_text or not layout.prompt):
            if layout.prompt or not lacks_reply:
                return layout
        elif layout.prompt and not is_blank(row.get(layout.prompt[0])):
            lacks_reply = True
    return None


def _usual_layout(rows: Sequence[Row], learns: bool) -> ColumnLayout | None:
    """The layout of a file's first rows: a known one, or else their only column with words.

    Where no reply is text, only a fine-tune insists on the replies.
    """
    names = frozenset().union(*(row.names for row in rows))
    filled = next(filter(None, map(_known_layout, rows)), None)
    named = next((layout for layout in _known_among(names) if layout.main not in CHATS), None)
    usable = _usable(rows)
    only = ColumnLayout(usable[0]) if len(usable) == 1 and looks_like_a_name(usable[0]) else None
    plain = ColumnLayout("text") if "text" in map(plain_name, usable) else only
    return filled or ((named or plain) if learns else (plain or named))


def _no_layout(rows: Sequence[Row], name: str, chosen: ColumnLayout | None) -> QATError:
    if not (usable := _usable(rows)):
        names = sorted({key for row in rows for key in row.names})
        return QATError(f"{name} has no column of text among {names[:20]}: give rows with a 'text'.")
    if not chosen and ({"role", "content"} <= rows[0].names or {"from", "value"} <= rows[0].names):
        return QATError(
            f"{name} has a message in each row: put each chat's in a list named 'messages', or pass "
            f"--text_column with one of {usable[:20]} to read them as plain text."
        )
    problem = f"has no {chosen}" if chosen else "has no column that is clearly its text"
    pair = ", or --prompt_column and --completion_column with two" if len(usable) > 1 else ""
    return QATError(f"{name} {problem}: pass --text_column with one of {usable[:20]}{pair}.")


@lru_cache(maxsize=64)
def _known_among(names: frozenset[str]) -> list[ColumnLayout]:
    return [layout for layout in _KNOWN if layout.is_among(names)]


def _usable(rows: Sequence[Row]) -> list[str]:
    keys = (key for row in rows for key, value in row.cells.items() if _has_words(key, value))
    return list({plain_name(key): key for key in keys}.values())


def _has_words(key: str, value: Any) -> bool:
    has_letters = isinstance(value, str) and any(map(str.isalpha, value))
    return has_letters or is_chat(value) or plain_name(key) == _TOKEN_COLUMN


class RowReader:
    """Makes documents of rows, in one pass. Of `several` sources, only one need have the named columns."""

    def __init__(self, reading: Reading, tally: Tally, learns: bool, several: bool = False) -> None:
        self._tally, self._several = tally, several
        main = reading.text_column or reading.completion_column
        self._chosen = ColumnLayout(main, tuple(reading.prompt_column or ())) if main else None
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
            layout = usual if is_chosen else _known_layout(row) or usual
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
            self._lacking = self._lacking or _no_layout(sample, name, self._chosen)
        if (self._chosen and not self._several) or not (layout := _usual_layout(sample, self._learns)):
            raise _no_layout(sample, name, self._chosen)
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
        if plain_name(layout.main) == _TOKEN_COLUMN:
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
        raise QATError(f"{row.place} has {_TOKEN_COLUMN} that are not a list of integers: correct that row.")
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
            f"{row.place} has {len(ids)} {_TOKEN_COLUMN} and {len(value)} {name}: correct that row."
        )
    row.take(name)
    return value
