"""Renders a chat with the model's template, and finds the replies in the result.

Few templates mark their replies, so these are found by rendering the chat without them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_qat.data.examples import Chat
from hf_qat.errors import QATError, first_line

_MARK = "\ue000"


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many characters or tokens both start with."""
    count = min(len(first), len(second))
    return next((index for index in range(count) if first[index] != second[index]), count)


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def ignores_tools(self, chat: Chat) -> bool:
        has_tools = chat.tools or any("tool_calls" in message for message in chat.messages)
        return bool(has_tools) and "tool" not in str(self._tokenizer.chat_template)

    def render(self, chat: Chat, messages: list[dict[str, Any]] | None = None, prompts: bool = False) -> str:
        if not self._tokenizer.chat_template:
            raise QATError(
                f"{chat.place} is a chat, and the model has no chat template: use an instruct model, save a "
                "chat_template with its tokenizer, or pass --text_column with a column of plain text."
            )
        try:
            return self._tokenizer.apply_chat_template(
                messages or chat.messages, tools=chat.tools, add_generation_prompt=prompts, tokenize=False
            )
        except Exception as error:  # a template can raise anything
            raise QATError(
                f"{chat.place} does not suit the model's chat template ({first_line(error)}): "
                "correct or remove that row."
            ) from error

    def replies(self, chat: Chat, text: str) -> Iterator[tuple[int, int]]:
        """Where in the rendered `text` each starts and ends: after its header, and after its end token."""
        for index in chat.replies:
            if index:
                before = self.render(chat, chat.messages[:index], prompts=True)
                through = self.render(chat, chat.messages[: index + 1])
                if text.startswith(through) and through.startswith(before):
                    yield len(before), len(through)
                    continue
            yield self._by_replacing(chat, text, index)

    def _by_replacing(self, chat: Chat, text: str, index: int) -> tuple[int, int]:
        """For templates that render a turn differently once others follow it, as those that reason do."""
        marked = [
            *chat.messages[:index],
            {"role": "assistant", "content": _MARK},
            *chat.messages[index + 1 :],
        ]
        before, mark, after = self.render(chat, marked).rpartition(_MARK)
        start = shared_start(text, before)
        if not mark:
            return start, start
        end = len(text) - shared_start(text[start:][::-1], after[::-1])
        closings = [(at, at + len(token)) for token in self._special if (at := text.find(token, end)) >= 0]
        return start, min(closings)[1] if closings else end
