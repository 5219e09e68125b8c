"""Renders each chat so that every part of it is learned, masked on purpose, or refused by name."""

from collections.abc import Iterator

from hf_qat.data.chats.marks import Marked, Part
from hf_qat.data.chats.replies import Rendered, recent, with_replies
from hf_qat.data.chats.template import ChatTemplate, arguments_of
from hf_qat.data.examples import Chat
from hf_qat.data.readers.cells import is_blank
from hf_qat.data.readers.chats import REASONING, REASONING_NAMES
from hf_qat.data.tally import METADATA, Tally
from hf_qat.errors import QATError

SPLIT = "split into several examples, since the chat template hides the reasoning of earlier replies"
NOT_SHOWN = "by the chat template"
NOT_IN_LOSS = "of the loss by the chat template"
HIDDEN_IN_PROMPT = "of a prompt's earlier turns by the chat template, as at inference"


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
                for example in with_replies(marked, sorted(shown)):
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
        messages = [*recent(chat.messages, turn), chat.messages[turn]]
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
