"""Which columns hold a row's text, its chat, or its prompt and reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from hf_qat.data.readers.cells import Row, as_text, is_blank, looks_like_a_name, plain_name
from hf_qat.data.readers.chats import is_chat
from hf_qat.data.readers.reading import Reading
from hf_qat.errors import QATError

TOKEN_COLUMN = "input_ids"
PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input")
REPLIES = ("response", "output", "completion", "solution", "answer")
CHATS = ("messages", "conversations", "conversation")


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
    ColumnLayout(TOKEN_COLUMN),
    *(ColumnLayout(reply, (prompt,)) for prompt in PROMPTS for reply in REPLIES),
]
MAIN_NAMES = frozenset(layout.main for layout in _KNOWN)


def chosen_layout(reading: Reading) -> ColumnLayout | None:
    name = reading.text_column or reading.completion_column
    return ColumnLayout(name, tuple(reading.prompt_column or ())) if name else None


def known_layout(row: Row) -> ColumnLayout | None:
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


def usual_layout(rows: Sequence[Row], learns: bool) -> ColumnLayout | None:
    """The layout of a file's first rows: a known one, or else their only column with words.

    Where no reply is text, only a fine-tune insists on the replies.
    """
    names = frozenset().union(*(row.names for row in rows))
    filled = next(filter(None, map(known_layout, rows)), None)
    named = next((layout for layout in _known_among(names) if layout.main not in CHATS), None)
    usable = _usable(rows)
    only = ColumnLayout(usable[0]) if len(usable) == 1 and looks_like_a_name(usable[0]) else None
    plain = ColumnLayout("text") if "text" in map(plain_name, usable) else only
    return filled or ((named or plain) if learns else (plain or named))


def no_layout(rows: Sequence[Row], name: str, chosen: ColumnLayout | None) -> QATError:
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
    return has_letters or is_chat(value) or plain_name(key) == TOKEN_COLUMN
