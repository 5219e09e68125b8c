"""The kinds of document, whatever file they came from. `place` names the file and line, for messages."""

from typing import Any, NamedTuple

IGNORED_LABEL = -100


class Text(NamedTuple):
    place: str
    text: str
    is_complete: bool = True
    """Records are complete texts and get an end token. Passages of a text file run on."""


class TokenIds(NamedTuple):
    place: str
    ids: list[int]
    mask: list[bool] | None


class Completion(NamedTuple):
    place: str
    prompt: str
    completion: str
    is_dialogue: bool
    """A question and its answer, which a chat template wraps. Otherwise the second continues the first."""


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
    """For a model without a chat template, if the row is a prompt and its reply. It lacks the `columns`."""


Document = Text | TokenIds | Completion | Chat
Record = tuple[str, dict[str, Any]]
"""A row of a table or of JSON, after its place."""
