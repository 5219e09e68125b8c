"""Turns documents into tokens and, where only a part of them is to be learned, a loss mask."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_qat.data.chat import ChatTemplate, shared_start
from hf_qat.data.examples import Chat, Completion, Document, Text, TokenIds
from hf_qat.data.readers.passages import passages
from hf_qat.data.tally import EMPTY, Tally
from hf_qat.errors import QATError

CUT = "cut at --max_length"
NO_REPLY = "dropped for having no reply"
NOTHING_LEFT = "dropped because --max_length leaves nothing of the reply"
TOOLS_IGNORED = "with tools that the model's chat template leaves out"
_BATCH_DOCUMENTS = 256
_CHARACTERS_AT_ONCE = 1 << 18
"""A tokenizer takes over 100 bytes of memory for each."""
_CHARACTERS_PER_TOKEN = 256
"""More than any token has, so that text past this many for each token of a row cannot reach the row."""


class Tokenized(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray | None
    """Which tokens are learned. A document that has one fits in a row, and has some that are."""


class DocumentTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, tally: Tally, masked_length: int | None) -> None:
        """With a `masked_length`, documents with replies are masked and cut to that length."""
        self._tokenizer, self._tally, self._length = tokenizer, tally, masked_length
        self._template, self._vocabulary = ChatTemplate(tokenizer), len(tokenizer)

    def __call__(self, documents: Iterable[Document]) -> Iterator[Tokenized]:
        for batch in _batches(documents):
            texts = [each.text for each in batch if isinstance(each, Text)]
            try:
                is_short = texts and max(map(len, texts)) <= _CHARACTERS_AT_ONCE
                encoded = iter(self._tokenizer(texts, verbose=False)["input_ids"] if is_short else [])
            except (TypeError, UnicodeError):  # one at a time finds the row
                encoded = iter([])
            for document in batch:
                with _refusing_half_characters(document.place):
                    ids = next(encoded, None) if isinstance(document, Text) else None
                    result = self._tokenize(document, ids)
                if result is not None:
                    yield result

    def _tokenize(self, document: Document, ids: list[int] | None) -> Tokenized | None:
        if isinstance(document, TokenIds):
            return self._given(document)
        if isinstance(document, Completion):
            return self._completion(document)
        if isinstance(document, Chat):
            return self._chat(document)
        if not document.text.strip():
            self._tally.count(EMPTY, document.place)
            return None
        ids = ids or self._encode(document.text, True)
        return Tokenized(np.array(self._ended(ids) if document.is_complete else ids, np.int32), None)

    def _given(self, document: TokenIds) -> Tokenized | None:
        if document.ids and not 0 <= min(document.ids) <= max(document.ids) < self._vocabulary:
            raise QATError(
                f"{document.place} has ids that the model's tokenizer lacks: tokenize it with that one, "
                "or give text."
            )
        if self._length is None or document.mask is None:
            return Tokenized(np.array(document.ids, np.int32), None)
        return self._cut(document.place, document.ids, np.array(document.mask, bool), any(document.mask))

    def _completion(self, document: Completion) -> Tokenized | None:
        place, prompt, completion, is_dialogue = document
        if is_dialogue and self._tokenizer.chat_template:
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
            return self._chat(Chat(place, turns, None, [1]))
        prompt += "\n" if is_dialogue else ""
        ids = self._ended(self._encode(self._clipped(prompt + completion), True))
        if self._length is None:
            return Tokenized(np.array(ids, np.int32), None)
        start = shared_start(ids, self._encode(self._clipped(prompt), True))
        return self._cut(place, ids, np.arange(len(ids)) >= start, True)

    def _chat(self, chat: Chat) -> Tokenized | None:
        text = self._template.render(chat)
        if self._template.ignores_tools(chat):
            self._tally.count(TOOLS_IGNORED, chat.place)
        clipped = self._clipped(text)
        ids = self._encode(clipped, False)
        if self._length is None:
            return Tokenized(np.array(ids, np.int32), None)
        mask = np.zeros(len(ids), bool)
        for span in self._template.replies(chat, text):
            start, end = (shared_start(ids, self._encode(clipped[:at], False)) for at in span)
            mask[start:end] = True
            if end >= self._length:
                break
        return self._cut(chat.place, ids, mask, bool(chat.replies))

    def _cut(self, place: str, ids: list[int], mask: np.ndarray, has_reply: bool) -> Tokenized | None:
        mask = mask[: self._length]
        mask[:1] = False  # nothing of its own predicts the first token
        if not mask.any():
            self._tally.count(NOTHING_LEFT if has_reply and len(ids) > len(mask) else NO_REPLY, place)
            return None
        if len(ids) > len(mask):
            self._tally.count(CUT, place)
        return Tokenized(np.array(ids[: self._length], np.int32), mask)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        text.encode()  # raises for half a character, where tokenizers differ in what they raise
        ids: list[int] = []
        for piece in passages([text], _CHARACTERS_AT_ONCE) if len(text) > _CHARACTERS_AT_ONCE else [text]:
            special = add_special_tokens and not ids
            ids += self._tokenizer(piece, add_special_tokens=special, verbose=False)["input_ids"]
        return ids

    def _ended(self, ids: list[int]) -> list[int]:
        end = self._tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def _clipped(self, text: str) -> str:
        return text if self._length is None else text[: _CHARACTERS_PER_TOKEN * self._length]


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """They start small and double, so that a small budget reads little more than it uses."""
    batch: list[Document] = []
    size, characters = 1, 0
    for document in documents:
        batch.append(document)
        characters += len(document.text) if isinstance(document, Text) else _CHARACTERS_AT_ONCE
        if len(batch) == size or characters >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size, characters = [], min(2 * size, _BATCH_DOCUMENTS), 0
    yield batch


@contextmanager
def _refusing_half_characters(place: str) -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise QATError(f"{place} holds {half}, which is half of a character: remove it.") from error
