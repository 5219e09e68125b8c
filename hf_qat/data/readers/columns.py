"""Finds the columns to train on, and makes a document of each row."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from hf_qat.data.examples import IGNORED_LABEL, Completion, Document, Record, Text, TokenIds
from hf_qat.data.readers.cells import cell, is_blank, looks_like_a_name, parsed, plain_name
from hf_qat.data.readers.messages import is_chat, make_chat
from hf_qat.data.readers.reading import Reading
from hf_qat.data.tally import EMPTY, Tally
from hf_qat.errors import QATError

TOKEN_COLUMN = "input_ids"
_SAMPLED_ROWS = 64
_CHATS = ("messages", "conversations", "conversation")


@dataclass(frozen=True)
class Layout:
    main: str
    """The text, chat or token ids or, if there is a prompt, the completion."""
    prompt: tuple[str, ...] = ()

    def __str__(self) -> str:
        prompt = f"prompt in {' and '.join(map(repr, self.prompt))}, reply in " if self.prompt else "column "
        return f"{prompt}{self.main!r}"


_KNOWN = [
    *map(Layout, _CHATS),
    Layout("completion", ("prompt",)),
    Layout("response", ("prompt",)),
    Layout("text"),
    Layout("output", ("instruction", "input")),
    Layout("output", ("instruction",)),
    Layout(TOKEN_COLUMN),
]


def main_names(reading: Reading) -> set[str]:
    """What the column to train on may be called."""
    chosen = _chosen_layout(reading)
    return {plain_name(layout.main) for layout in ([chosen] if chosen else _KNOWN)}


def _chosen_layout(reading: Reading) -> Layout | None:
    name = reading.text_column or reading.completion_column
    return Layout(name, tuple(reading.prompt_column or ())) if name else None


def documents_of(records: Iterable[Record], name: str, reading: Reading, tally: Tally) -> Iterator[Document]:
    filled = _filled(records, tally)
    sample = list(islice(filled, _SAMPLED_ROWS))
    if not sample:
        return
    layout = _find_layout([row for _, row in sample], name, _chosen_layout(reading))
    tally.found(name, str(layout))
    for place, row in chain(sample, filled):
        main = cell(row, layout.main, place)
        if is_blank(main):
            tally.count(EMPTY, place)
        elif layout.prompt:
            yield _pair(place, row, layout, main)
        elif plain_name(layout.main) == TOKEN_COLUMN:
            yield _token_ids(place, row, parsed(main, place))
        elif is_chat(main) and (layout.main != "text" or isinstance(main, list)):
            yield make_chat(place, row, None, main)
        else:
            yield Text(place, _string(main, layout.main, place))


def _filled(records: Iterable[Record], tally: Tally) -> Iterator[Record]:
    for place, row in records:
        if all(map(is_blank, row.values())):
            tally.count(EMPTY, place)
        else:
            yield place, row


def _find_layout(rows: list[dict[str, Any]], name: str, chosen: Layout | None) -> Layout:
    names = {plain_name(key) for row in rows for key in row}
    chats = {plain_name(key) for row in rows for key, value in row.items() if is_chat(value)}
    for layout in [chosen] if chosen else _KNOWN:
        is_meant = chosen or layout.main not in _CHATS or layout.main in chats
        if is_meant and names.issuperset(map(plain_name, (layout.main, *layout.prompt))):
            return layout

    usable = {plain_name(key): key for row in rows for key, value in row.items() if _is_usable(key, value)}
    candidates = list(usable.values())
    if not candidates:
        raise QATError(f"{name} has no column of text among {sorted(names)[:20]}: give rows with a 'text'.")
    if chosen is None and len(candidates) == 1 and looks_like_a_name(candidates[0]):
        return Layout(candidates[0])
    problem = f"has no {chosen}" if chosen else "has no column that is clearly its text"
    pair = ", or --prompt_column and --completion_column with two" if len(candidates) > 1 else ""
    raise QATError(f"{name} {problem}: pass --text_column with one of {candidates[:20]}{pair}.")


def _is_usable(key: str, value: Any) -> bool:
    has_words = isinstance(value, str) and any(map(str.isalpha, value))
    return has_words or is_chat(value) or plain_name(key) == TOKEN_COLUMN


def _pair(place: str, row: dict[str, Any], layout: Layout, reply: Any) -> Document:
    parts = {name: part for name in layout.prompt if not is_blank(part := cell(row, name, place))}
    if is_chat(reply) or any(map(is_chat, parts.values())):
        context = [turn for name, part in parts.items() for turn in _turns(part, "user", name, place)]
        return make_chat(place, row, context, _turns(reply, "assistant", layout.main, place))
    prompt = "\n\n".join(_string(part, name, place) for name, part in parts.items())
    is_dialogue = plain_name(layout.main) != "completion"
    return Completion(place, prompt, _string(reply, layout.main, place), is_dialogue)


def _turns(value: Any, role: str, name: str, place: str) -> list[Any]:
    return (
        parsed(value, place) if is_chat(value) else [{"role": role, "content": _string(value, name, place)}]
    )


def _string(value: Any, name: str, place: str) -> str:
    if type(value) is int:  # such as the answer to a sum
        return str(value)
    if not isinstance(value, str):
        raise QATError(
            f"{place} has no text in {name!r}, but {repr(value)[:40]}: correct or remove that row."
        )
    return value


def _token_ids(place: str, row: dict[str, Any], ids: Any) -> TokenIds:
    if not isinstance(ids, list) or set(map(type, ids)) - {int}:
        raise QATError(f"{place} has {TOKEN_COLUMN} that are not a list of integers: correct that row.")
    labels, attended = (_beside(ids, row, name, place) for name in ("labels", "attention_mask"))
    kept = [index for index in range(len(ids)) if attended is None or attended[index]]
    has_mask = labels is not None and IGNORED_LABEL in labels
    mask = [labels[index] != IGNORED_LABEL for index in kept] if labels and has_mask else None
    return TokenIds(place, [ids[index] for index in kept], mask)


def _beside(ids: list[int], row: dict[str, Any], name: str, place: str) -> list[Any] | None:
    """A field with a value for each token. A single label is a classifier's, and of no use here."""
    value = cell(row, name, place)
    if isinstance(value, str) and value.startswith("["):
        value = parsed(value, place)
    if isinstance(value, list) and len(value) != len(ids):
        raise QATError(f"{place} has {len(ids)} {TOKEN_COLUMN} and {len(value)} {name}: correct that row.")
    return value if isinstance(value, list) else None
