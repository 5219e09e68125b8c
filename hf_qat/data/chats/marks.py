"""Finds where the parts of a chat are in its rendering, and which of them the template leaves out.

Each text in the chat is put between two numbered marks, so that one rendering shows what became of all of
them. A part whose marks are missing is then changed, to see whether the template reads it in another way.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from hf_qat.data.chats.template import TAG, ChatTemplate, Span, TemplateRefusal
from hf_qat.data.examples import Chat
from hf_qat.data.readers.chats import REASONING_NAMES
from hf_qat.data.readers.metadata import is_media, texts_in

# Letters and digits pass through `tojson`, escaping and `trim` unchanged.
_MARK = re.compile(r"QZX(\d{1,9})XZQ", re.IGNORECASE)
_BETWEEN_TAGS = re.compile(f"({TAG.pattern})")


class Part(NamedTuple):
    """One field of one message, such as its content, reasoning or tool calls."""

    turn: int | None
    """The index of its message. None for the chat's tools."""
    field: str
    is_metadata: bool = False
    is_number: bool = False


def unmarked(rendering: str) -> tuple[str, dict[int, int]]:
    """The text without its marks, and where in it each of them last was."""
    places, removed = {}, 0
    for match in _MARK.finditer(rendering):
        places[int(match[1])] = match.start() - removed
        removed += len(match[0])
    return _MARK.sub("", rendering), places


class Marked:
    """A chat that is rendered twice: as it is, and with marks around each of its texts."""

    def __init__(self, template: ChatTemplate, chat: Chat) -> None:
        self.template, self.chat, self.text = template, chat, template.render(chat)
        self._pieces: dict[Part, dict[int, str]] = {}
        """For each part, the texts that are marked in it, by the number of their first mark."""
        self._marks = 0
        self.marked_chat = _changed(chat, self._mark)
        self._probe, self.places = "", dict[int, int]()
        with suppress(TemplateRefusal):  # it checks a value that is marked
            self._probe, self.places = unmarked(template.render(self.marked_chat))

    @property
    def has_true_places(self) -> bool:
        """Whether the marks changed nothing else, so that `places` hold for `text`."""
        return self._probe == self.text

    def starts(self) -> dict[int | None, int]:
        """For each message that is shown, where its first text is."""
        starts: dict[int | None, int] = {}
        for part, pieces in self._pieces.items():
            for mark in filter(self.places.__contains__, pieces):
                starts[part.turn] = min(self.places[mark], starts.get(part.turn, len(self.text)))
        return starts

    def tool_results(self) -> list[Span]:
        """Where the texts that tools returned are, in their order."""
        return sorted(
            (self.places[mark], self.places[mark + 1])
            for part, pieces in (self._pieces.items() if self.has_true_places else ())
            if part.turn is not None and self.chat.messages[part.turn]["role"] == "tool"
            for mark in pieces
            if part.field == "content" and mark in self.places and mark + 1 in self.places
        )

    def outside(self, spans: list[Span], turns: set[int]) -> Iterator[Part]:
        """The parts of these messages that are shown, but start in none of the `spans`."""
        bounds = [bound for span in spans for bound in span]
        for part, pieces in self._pieces.items() if self.has_true_places else ():
            starts = (self.places[mark] for mark in pieces if mark in self.places)
            if part.turn in turns and any(bisect_right(bounds, start) % 2 == 0 for start in starts):
                yield part

    def left_out(self) -> dict[Part, bool]:
        """The parts that the template does not show whole, and whether it shows some of each."""
        lost = {}
        unseen: defaultdict[Part, list[Part]] = defaultdict(list)
        for part, pieces in self._pieces.items():
            is_seen = any(mark in self.places or mark + 1 in self.places for mark in pieces)
            if not is_seen and not (pieces and part.field == "content"):
                unseen[part._replace(turn=None)].append(part)
            elif not all(self._is_shown(mark, text) for mark, text in pieces.items()):
                lost[part] = is_seen
        for parts in unseen.values():
            with suppress(TemplateRefusal):
                if self.template.render(_changed(self.chat, partial(_altered, set(parts)))) == self.text:
                    lost |= dict.fromkeys(parts, False)
        return lost

    def _is_shown(self, mark: int, text: str) -> bool:
        if mark not in self.places or mark + 1 not in self.places:
            return not self.has_true_places and text in self.text  # the marks may have caused the cut
        words, shown = text.split(), self._probe[self.places[mark] : self.places[mark + 1]].split()
        if sum(map(len, shown)) >= sum(map(len, words)):
            return True
        # A template takes out the words that switch it, such as /no_think.
        switches = set(words) - set(shown)
        return bool(switches) and all(word in self.template.text(self.chat) for word in switches)

    def _mark(self, part: Part, value: Any) -> Any:
        """Marks a text. Tags and outer spaces stay outside the marks, since templates cut and trim there."""
        pieces = self._pieces.setdefault(part, {})
        if part.is_metadata or part.is_number:
            return value
        runs = _BETWEEN_TAGS.split(value)
        if not "".join(runs[::2]).strip() and "</" not in value:  # a label, such as <yes>
            runs = [value]
        for index in range(0, len(runs), 2):
            if text := runs[index].strip():
                mark, self._marks = self._marks, self._marks + 2
                pieces[mark] = text
                runs[index] = runs[index].replace(text, f"QZX{mark}XZQ{text}QZX{mark + 1}XZQ")
        if not pieces:
            del self._pieces[part]
        return "".join(runs)


def _altered(parts: set[Part], part: Part, value: Any) -> Any:
    if part not in parts:
        return value
    return f"x{value}x" if isinstance(value, str) else not value if isinstance(value, bool) else value + 1


def _changed(chat: Chat, change: Callable[[Part, Any], Any]) -> Chat:
    """Applies `change` to each text and number in a chat. Of a tool's definition, only to its name."""

    def within(value: Any, turn: int | None, field: str, texts: set[str] | None = None) -> Any:
        if isinstance(value, dict):
            return {key: within(each, turn, field, texts) for key, each in value.items()}
        if isinstance(value, list):
            return [within(each, turn, field, texts) for each in value]
        if not isinstance(value, str | int | float) or not str(value).strip():
            return value
        is_metadata = texts is not None and str(value) not in texts
        return change(Part(turn, field, is_metadata, not isinstance(value, str)), value)

    def fields(record: dict[str, Any], turn: int) -> dict[str, Any]:
        return {name: one_field(name, value, turn) for name, value in record.items()}

    def one_field(name: str, value: Any, turn: int) -> Any:
        if name == "role" or (name, value) in (("type", "function"), ("weight", 0)):
            return value
        if name == "tool_calls":
            return [fields(call, turn) for call in value]
        if name in ("content", "function", *REASONING_NAMES) or is_media(name, value):
            return within(value, turn, "tool_calls" if name == "function" else name)
        return within(value, turn, name, set(texts_in(name, value)))

    def tool(value: Any) -> Any:
        key = next((key for key in ("function", "name") if isinstance(value, dict) and key in value), None)
        return {**value, key: tool(value[key])} if key else within(value, None, "tools")

    messages = [fields(message, turn) for turn, message in enumerate(chat.messages)]
    return chat._replace(messages=messages, tools=chat.tools and list(map(tool, chat.tools)))
