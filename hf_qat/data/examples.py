"""The kinds of document that a row can become. Each has a `place`: its file and line, for messages."""

from typing import Any, NamedTuple

IGNORED_LABEL = -100


class Text(NamedTuple):
    place: str
    text: str
    is_complete: bool = True
    """True for a row's text, which gets an end token. False for a passage of a text file, which runs on."""


class TokenIds(NamedTuple):
    place: str
    ids: list[int]
    mask: list[bool] | None


class Completion(NamedTuple):
    place: str
    prompt: str
    completion: str
    is_dialogue: bool
    """True for a question and its answer, which a chat template wraps. False for a plain continuation."""

    def as_chat(self) -> "Chat":
        turns = [{"role": "user", "content": self.prompt}, {"role": "assistant", "content": self.completion}]
        return Chat(self.place, turns, None, [1])


class Chat(NamedTuple):
    place: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    replies: list[int]
    """The indices of the messages that fine-tuning learns."""
    template_arguments: dict[str, Any] | None = None
    """The row's `chat_template_kwargs`."""
    columns: dict[str, str] | None = None
    """For each of reasoning_content, history, tools and chat_template_kwargs, the column that gave it."""
    plain: Completion | None = None
    """What a model without a chat template reads, if the row is a prompt and its reply: no `columns`."""


Document = Text | TokenIds | Completion | Chat
Record = tuple[str, dict[str, Any]]
"""The place and the cells of a row of a table or of JSON."""
