"""Renders each chat and finds its replies, so that every part is learned, masked on purpose, or refused.

A template with {% generation %} blocks says where the replies are. In any other, a reply starts after what
the template writes to prompt it, and ends after what it writes to close it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from hf_qat.data.chats.marks import Marked, Part, unmarked
from hf_qat.data.chats.template import TAG, ChatTemplate, Span, arguments_of
from hf_qat.data.examples import Chat
from hf_qat.data.readers.cells import is_blank
from hf_qat.data.readers.chats import REASONING, REASONING_NAMES
from hf_qat.data.tally import METADATA, Tally
from hf_qat.errors import QATError

SPLIT = "split into several examples, since the chat template hides the reasoning of earlier replies"
NOT_SHOWN = "by the chat template"
NOT_IN_LOSS = "of the loss by the chat template"
HIDDEN_IN_PROMPT = "of a prompt's earlier turns by the chat template, as at inference"
_RECENT_MESSAGES = 8
"""A reply's header and closing are rendered after about this many, so that a long chat takes linear time."""


class Rendered(NamedTuple):
    text: str
    replies: list[Span]


class ChatRenderer:
    def __init__(self, template: ChatTemplate, tally: Tally, learns: bool) -> None:
        """A fine-tune (`learns`) refuses what the template leaves out. Other runs note it in the `tally`."""
        self._template, self._tally, self._learns = template, tally, learns

    def __call__(self, chat: Chat) -> Iterator[Rendered]:
        """Yields one example, or several if some replies are shown whole only while they end the chat."""
        adapted = self._template.adapted(chat)
        marked = Marked(self._template, adapted)
        self._check_arguments(chat)
        due, hidden, count = set(chat.replies), self._hidden_parts(chat, marked), 0
        while True:
            shown = due - {part.turn for part in hidden}
            if shown or not due:
                for example in _with_replies(marked, sorted(shown)):
                    count += 1
                    for part in marked.outside(example.replies, shown):
                        self._tally.leave_out(part.field, NOT_IN_LOSS, chat.place)
                    yield example
            if not (due := due - shown):
                break
            last = max(due)
            marked = Marked(self._template, adapted._replace(messages=adapted.messages[: last + 1]))
            hidden = {part for part in hidden & marked.left_out().keys() if part.turn != last}
        if count > 1:
            self._tally.count(SPLIT, chat.place)

    def _hidden_parts(self, chat: Chat, marked: Marked) -> set[Part]:
        """The parts of replies that later turns hide. Any other missing part is noted or refused."""
        hidden, replies = set(), set(chat.replies)
        for part, is_partial in marked.left_out().items():
            if part.is_metadata:
                self._tally.leave_out(part.field, METADATA, chat.place)
            elif part.turn is None or not self._is_shown_when_last(marked.chat, part, part.turn):
                self._lose(chat, *_described(chat, part, is_partial))
            elif part.turn in replies:
                hidden.add(part)
            else:
                self._tally.leave_out(part.field, HIDDEN_IN_PROMPT, chat.place)
        return hidden

    def _is_shown_when_last(self, chat: Chat, part: Part, turn: int) -> bool:
        if chat.messages[turn]["role"] != "assistant" or turn == len(chat.messages) - 1:
            return False
        messages = [*_recent(chat.messages, turn), chat.messages[turn]]
        lost = Marked(self._template, chat._replace(messages=messages)).left_out()
        return part._replace(turn=len(messages) - 1) not in lost

    def _check_arguments(self, chat: Chat) -> None:
        read = arguments_of(self._template.text(chat))
        for name, value in (chat.template_arguments or {}).items():
            if name not in read and not is_blank(value):
                self._lose(chat, name, f"the template argument {name[:60]!r}", name)

    def _lose(self, chat: Chat, name: str, what: str, ignorable: str | None) -> None:
        if self._learns:
            flag = self._tally.flag_to_ignore(ignorable) if ignorable else ""
            raise QATError(
                f"{chat.place} has {what}, which the chat template leaves out: pass a --chat_template that "
                f"takes it, or {f'{flag} to do without it' if flag else 'correct that row'}."
            )
        self._tally.leave_out(name, NOT_SHOWN, chat.place)


def _described(chat: Chat, part: Part, is_partial: bool) -> tuple[str, str, str | None]:
    """A part's name in the file, words for it, and the name by which --ignore_columns leaves it out."""
    column = (chat.columns or {}).get(REASONING if part.field in REASONING_NAMES else part.field)
    name = column or part.field
    if part.turn is None or column:
        return name, repr(name[:60]), name
    role = chat.messages[part.turn]["role"]
    where = f"message {part.turn + 1} ({role})"
    if part.field != "content":
        return name, f"{name[:60]!r} in {where}", name
    if is_partial or role in ("user", "assistant"):
        return f"{role} content", f"text in the 'content' of {where}", None
    return role, f"the role {role!r} in message {part.turn + 1}", role


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many characters or tokens both start with."""
    count = min(len(first), len(second))
    return next((index for index in range(count) if first[index] != second[index]), count)


def _with_replies(marked: Marked, replies: list[int]) -> Iterator[Rendered]:
    """Yields renderings with the spans to learn. `replies` are the indices of those messages."""
    chat = marked.chat
    blocks = marked.template.generation_spans(chat)
    if blocks is not None and len(replies) == sum(each["role"] == "assistant" for each in chat.messages):
        yield Rendered(marked.text, blocks)
        return
    spans: list[Span] = []
    if marked.has_true_places:
        spans += _without(_by_marks(marked, replies), marked.tool_results())
    else:
        for text, span in _by_prefixes(marked, replies):
            if marked.text.startswith(text):
                spans.append(span)
            else:  # the template writes this reply differently once others follow
                yield Rendered(text, [span])
    if spans or not replies:
        yield Rendered(marked.text, spans if blocks is None else _overlapping(blocks, spans))


def _without(spans: Iterable[Span], holes: list[Span]) -> Iterator[Span]:
    """Cuts `holes` out of `spans`. Some templates write a tool's result inside the reply that called it."""
    for start, end in spans:
        bounds = [start, *chain(*holes[bisect_left(holes, (start,)) : bisect_left(holes, (end,))]), end]
        yield from zip(bounds[::2], bounds[1::2], strict=True)


def _overlapping(blocks: list[Span], spans: list[Span]) -> list[Span]:
    ends = [end for _, end in spans]
    following = (bisect_right(ends, start) for start, _ in blocks)
    return [
        block
        for block, at in zip(blocks, following, strict=True)
        if at < len(spans) and spans[at][0] < block[1]
    ]


def _by_prefixes(marked: Marked, replies: list[int]) -> Iterator[tuple[str, Span]]:
    """Finds each reply by rendering the chat up to it, and through it. Yields that text with the span."""
    chat, render = marked.chat, marked.template.render
    for turn in replies:
        before = render(chat._replace(messages=chat.messages[:turn]), prompts=True) if turn else ""
        through = render(chat._replace(messages=chat.messages[: turn + 1]))
        yield through, (shared_start(before, through), len(through))


def _by_marks(marked: Marked, replies: list[int]) -> Iterator[Span]:
    """Finds each reply in the whole chat's rendering, from the places of the marks."""
    starts, messages = marked.starts(), marked.marked_chat.messages
    for turn in replies:
        before, message = _recent(messages, turn), messages[turn]
        start = starts.get(turn, len(marked.text))
        if before:
            start = min(start, _reach(marked, marked.marked_chat._replace(messages=before), prompts=True))
        yield start, max(start, _reach(marked, marked.marked_chat._replace(messages=[*before, message])))


def _recent(messages: list[dict[str, Any]], turn: int) -> list[dict[str, Any]]:
    """A short chat that leads to `turn`: the instructions, the last question, and the last calls to tools."""
    if turn <= _RECENT_MESSAGES:
        return messages[:turn]
    question = next((at for at in range(turn - 1, 0, -1) if messages[at]["role"] == "user"), 0)
    instructions = [each for each in messages[: min(1, question)] if each["role"] in ("system", "developer")]
    call = next(
        (at for at in range(turn - 1, question, -1) if messages[at]["role"] == "assistant"), question + 1
    )
    return [*instructions, messages[question], *messages[call:turn]]


def _reach(marked: Marked, excerpt: Chat, prompts: bool = False) -> int:
    """Where the rendering of an `excerpt` of the marked chat ends, in the rendering of the whole."""
    text, places = unmarked(marked.template.render(excerpt, prompts))
    last = max(
        filter(marked.places.__contains__, places), key=lambda mark: (places[mark], mark), default=None
    )
    at, tail = (0, text) if last is None else (marked.places[last], text[places[last] :])
    tail = tail if prompts else tail.removesuffix(marked.template.stray_header)
    shared = shared_start(marked.text[at : at + len(tail)], tail)
    if prompts or shared == len(tail):
        return at + shared
    # The template ends a chat with another token than a turn, or with one more.
    parted = next((tag.start() for tag in TAG.finditer(tail) if tag.start() <= shared < tag.end()), shared)
    own_end = TAG.match(marked.text, at + parted) if tail[parted:] == marked.template.closing else None
    return own_end.end() if own_end else at + parted
