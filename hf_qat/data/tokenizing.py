"""Turns documents into tokens and, where only a part of them is to be learned, a loss mask."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import dropwhile
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_qat.data.chats.rendering import ChatRenderer, shared_start
from hf_qat.data.chats.template import ChatTemplate, Span
from hf_qat.data.examples import Chat, Completion, Document, Text, TokenIds
from hf_qat.data.readers.passages import passages
from hf_qat.data.tally import EMPTY, Tally
from hf_qat.errors import QATError

CUT = "cut at --max_length"
NO_REPLY = "dropped for having no reply"
NOTHING_LEFT = "dropped because --max_length leaves nothing of the reply"
NOT_SCORED = "with no reply to score"
NO_END = "whose replies the chat template gives no end token to learn"
NO_TEMPLATE = "for want of a chat template"
_BATCH_DOCUMENTS = 256
_CHARACTERS_AT_ONCE = 1 << 18
"""A tokenizer takes over 100 bytes of memory for each character."""
_CHARACTERS_PER_TOKEN = 256
"""More than any token has, so that text past this many for each token of a cut example is never needed."""


class Tokenized(NamedTuple):
    """The tokens of a document, or of a sequence made from documents."""

    ids: np.ndarray
    mask: np.ndarray | None
    """True for the tokens of replies, but never for the first token. None for plain text."""
    place: str
    """The file and line, which all examples of one chat share. Empty for packed text and its windows."""


def unmasked(example: Tokenized) -> Tokenized:
    """The example with a loss on every token but the first, and not only on its replies."""
    return example._replace(mask=np.arange(len(example.ids)) > 0)


def added_bos(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The token that the tokenizer puts before every text, if it puts any."""
    first = tokenizer("a")["input_ids"][:1]
    return first[0] if first != tokenizer("a", add_special_tokens=False)["input_ids"][:1] else None


def with_one_bos(ids: list[int], bos: int | None) -> list[int]:
    if bos is None or not ids:
        return ids
    return [bos, *dropwhile(lambda token: token == bos, ids)]


class DocumentTokenizer:
    """Tokenizes documents. Each opens with exactly one BOS, if the tokenizer adds one."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        tally: Tally,
        length: int | None = None,
        learns: bool = False,
    ) -> None:
        """Examples are cut at `length`. A fine-tune (`learns`) refuses what would be lost."""
        self._tokenizer, self._tally, self._length, self._learns = tokenizer, tally, length, learns
        self._template, self._vocabulary = ChatTemplate(tokenizer), len(tokenizer)
        self._render, self._bos = ChatRenderer(self._template, tally, learns), added_bos(tokenizer)
        self._added = set(tokenizer.added_tokens_decoder)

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
                    yield from self._tokenize(document, ids)

    def prompt(self, chat: Chat) -> list[int]:
        """The tokens that a reply to `chat` follows, as they are in training."""
        with _refusing_half_characters(chat.place):
            if self._tokenizer.chat_template:
                ids = self._encode(self._template.render(self._template.adapted(chat), prompts=True), False)
            else:
                ids = self._encode("\n\n".join(each["content"] for each in chat.messages) + "\n", True)
        return with_one_bos(ids, self._bos)

    def _tokenize(self, document: Document, ids: list[int] | None) -> Iterator[Tokenized]:
        if isinstance(document, TokenIds):
            yield from self._given(document)
        elif isinstance(document, Completion):
            yield from self._completion(document)
        elif isinstance(document, Chat):
            yield from (self._chat if self._tokenizer.chat_template else self._without_template)(document)
        elif not document.text.strip():
            self._tally.count(EMPTY, document.place)
        else:
            ids = with_one_bos(ids or self._encode(document.text, True), self._bos)
            ids = self._ended(ids) if document.is_complete else ids
            yield Tokenized(np.array(ids, np.int32), None, document.place)

    def _given(self, document: TokenIds) -> Iterator[Tokenized]:
        place, ids, mask = document
        if ids and not 0 <= min(ids) <= max(ids) < self._vocabulary:
            raise QATError(
                f"{place} has ids that the model's tokenizer lacks: tokenize it with that one, or give text."
            )
        if mask is None:
            yield Tokenized(np.array(with_one_bos(ids, self._bos), np.int32), None, place)
        else:
            yield from self._example(place, ids, np.array(mask, bool), any(mask))

    def _completion(self, document: Completion) -> Iterator[Tokenized]:
        place, prompt, completion, is_dialogue = document
        if is_dialogue and self._tokenizer.chat_template:
            return self._chat(document.as_chat())
        prompt += "\n" if is_dialogue else ""
        ids = self._ended(self._encode(self._clipped(prompt + completion), True))
        start = shared_start(ids, self._encode(self._clipped(prompt), True))
        return self._example(place, ids, np.arange(len(ids)) >= start, True)

    def _without_template(self, chat: Chat) -> Iterator[Tokenized]:
        if chat.plain is None:
            raise QATError(
                f"{chat.place} is a chat, and the model has no chat template: use an instruct model, pass "
                "--chat_template, or pass --text_column with a column of plain text."
            )
        for name in (chat.columns or {}).values():
            if self._learns:
                raise QATError(
                    f"{chat.place} has {name!r}, which takes a chat template, and the model has none: pass "
                    f"--chat_template, or {self._tally.flag_to_ignore(name)} to do without it."
                )
            self._tally.leave_out(name, NO_TEMPLATE, chat.place)
        return self._completion(chat.plain)

    def _chat(self, chat: Chat) -> Iterator[Tokenized]:
        for text, replies in self._render(chat):
            ids, mask = self._masked(self._clipped(text), replies)
            ending = np.array(ids)[mask][-2:]  # a line break may follow the end token
            if self._learns and len(ending) and self._added.isdisjoint(ending):
                self._tally.count(NO_END, chat.place)
            yield from self._example(chat.place, ids, mask, bool(replies))

    def _masked(self, text: str, spans: list[Span]) -> tuple[list[int], np.ndarray]:
        """The tokens, and which of them overlap a span."""
        if not self._tokenizer.is_fast:  # it has no offsets
            ids = self._encode(text, False)
            bounds = [[shared_start(ids, self._encode(text[:at], False)) for at in span] for span in spans]
        else:
            ids, offsets, at = [], [], 0
            for piece in _pieces(text):
                encoded = self._tokenizer(
                    piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False
                )
                ids += encoded["input_ids"]
                offsets.append(np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2) + at)
                at += len(piece)
            starts, ends = np.concatenate(offsets).T.copy()
            bounds = [
                [ends.searchsorted(start, "right"), starts.searchsorted(end)]
                for start, end in spans
                if start < end
            ]
        mask = np.zeros(len(ids), bool)
        for start, end in bounds:
            mask[start:end] = True
        return ids, mask

    def _example(self, place: str, ids: list[int], mask: np.ndarray, has_reply: bool) -> Iterator[Tokenized]:
        """Gives an example its BOS and cuts it. A fine-tune drops it if no reply is left."""
        ids = with_one_bos(ids, self._bos)
        mask = np.pad(mask, (1, 0))[len(mask) + 1 - len(ids) :][: self._length]
        mask[:1] = False  # nothing of its own predicts the first token
        is_cut = len(ids) > len(mask)
        if self._learns and not mask.any():
            self._tally.count(NOTHING_LEFT if has_reply and is_cut else NO_REPLY, place)
            return
        if is_cut:
            self._tally.count(CUT, place)
        if not mask.any():
            self._tally.count(NOT_SCORED, place)
        yield Tokenized(np.array(ids[: self._length], np.int32), mask, place)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = []
        for piece in _pieces(text):
            special = add_special_tokens and not ids
            ids += self._tokenizer(piece, add_special_tokens=special, verbose=False)["input_ids"]
        return ids

    def _ended(self, ids: list[int]) -> list[int]:
        end = self._tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def _clipped(self, text: str) -> str:
        return text if self._length is None else text[: _CHARACTERS_PER_TOKEN * self._length]


def _pieces(text: str) -> Iterable[str]:
    text.encode()  # raises for half a character, where tokenizers differ in what they raise
    return passages([text], _CHARACTERS_AT_ONCE) if len(text) > _CHARACTERS_AT_ONCE else [text]


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """Batches for the tokenizer. They start small and double, so that a small budget reads little."""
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
