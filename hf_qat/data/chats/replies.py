"""Finds the replies in a rendered chat.

A template with {% generation %} blocks says where they are. In any other, a reply starts after what the
template writes to prompt it, and ends after what it writes to close it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from hf_qat.data.chats.marks import Marked, unmarked
from hf_qat.data.chats.template import TAG, Span
from hf_qat.data.examples import Chat

_RECENT_MESSAGES = 8
"""A reply's header and closing are rendered after about this many, so that a long chat takes linear time."""


class Rendered(NamedTuple):
    text: str
    replies: list[Span]


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many characters or tokens both start with."""
    count = min(len(first), len(second))
    return next((index for index in range(count) if first[index] != second[index]), count)


def with_replies(marked: Marked, replies: list[int]) -> Iterator[Rendered]:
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
        before, message = recent(messages, turn), messages[turn]
        start = starts.get(turn, len(marked.text))
        if before:
            start = min(start, _reach(marked, marked.marked_chat._replace(messages=before), prompts=True))
        yield start, max(start, _reach(marked, marked.marked_chat._replace(messages=[*before, message])))


def recent(messages: list[dict[str, Any]], turn: int) -> list[dict[str, Any]]:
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
