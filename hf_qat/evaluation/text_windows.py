"""Chooses the windows of plain text that are scored. The text and its tokens wait on disk, not in memory."""

import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any, cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_qat.data.examples import Document, Text, TokenIds
from hf_qat.data.spool import Spool
from hf_qat.data.tally import Tally
from hf_qat.data.tokenizing import DocumentTokenizer, Tokenized, added_bos
from hf_qat.errors import QATError
from hf_qat.evaluation.scored import Unit
from hf_qat.log import progress

_CHARACTERS_IN_A_PART = 1 << 16
_MOST_PARTS_TOKENIZED = 256
"""Windows of a longer text are spread over its characters, so that little of it needs tokenizing."""
_CHARACTERS_PER_TOKEN = 4
# Up to the last gap between two words or, in a script without gaps, the last letter before punctuation.
_BREAKS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\w(?= \w)", r".*[^\W\d_](?=[^\w'])", r".*")]
_CHARACTERS_BEFORE = 64


class TokenFile:
    """Token ids in a temporary file. Unlike a memory map, it does not grow resident as it is read."""

    def __init__(self, parts: Iterable[np.ndarray]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._count = sum(self._file.write(part.astype(np.int32).tobytes()) // 4 for part in parts)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, span: slice) -> np.ndarray:
        self._file.seek(4 * span.start)
        return np.frombuffer(self._file.read(4 * (span.stop - span.start)), np.int32).copy()


class SpooledText:
    """The plain documents of a file, in their order, stored in parts of a similar size."""

    def __init__(
        self,
        documents: Iterable[Text | TokenIds],
        store: Spool,
        tokenizer: PreTrainedTokenizerBase,
        tally: Tally,
    ) -> None:
        self._parts, self._tokenizer, self._bos = store, tokenizer, added_bos(tokenizer)
        self._tokenize = DocumentTokenizer(tokenizer, tally)
        part, size = [], 0
        for each in documents:
            part.append(each)
            size += len(each.text) if isinstance(each, Text) else _CHARACTERS_PER_TOKEN * len(each.ids)
            if size >= _CHARACTERS_IN_A_PART:
                store.append(part)
                part, size = [], 0
        store.append(part)

    def tokens(self) -> TokenFile:
        parts = range(len(self._parts))
        return TokenFile(
            self._tokens(progress(parts, "Tokenizing", "part", len(parts) > _MOST_PARTS_TOKENIZED))
        )

    def windows(self, length: int, count: int) -> list[Unit]:
        """Up to `count` windows of `length` tokens, spread evenly over the text."""
        parts = len(self._parts)
        parts_in_a_window = 1 + 2 * _CHARACTERS_PER_TOKEN * length // _CHARACTERS_IN_A_PART
        if parts <= max(_MOST_PARTS_TOKENIZED, count * parts_in_a_window):
            tokens = self.tokens()
            return _spread_windows(tokens, length, count, self._bos) if len(tokens) > 1 else []
        found = (self._opening(range(parts * index // count, parts), length) for index in range(count))
        return [[_window(ids, None, self._bos)] for ids in found if len(ids) > 1]

    def _opening(self, parts: range, length: int) -> np.ndarray:
        ids = np.empty(0, np.int32)
        for more in self._tokens(parts):
            ids = np.concatenate([ids, more[: length - len(ids)]])
            if len(ids) == length:
                break
        return ids

    def _tokens(self, parts: Iterable[int]) -> Iterator[np.ndarray]:
        documents = chain.from_iterable(self._parts[index] for index in parts)
        for runs_on, group in groupby(documents, _runs_on):
            if runs_on:
                yield from self._running(cast(Text, each).text for each in group)
            else:
                yield from (each.ids for each in self._tokenize(group))

    def _running(self, passages: Iterable[str]) -> Iterator[np.ndarray]:
        """The tokens that the passages would have as one string.

        Each piece ends where no token can span, and is tokenized after the end of the last, because some
        tokenizers put a space before a string.
        """
        if self._bos is not None:
            yield np.array([self._bos], np.int32)
        before = rest = ""
        for passage in chain(passages, [None]):
            text = rest + (passage or "")
            end = len(text) if passage is None else next(filter(None, (p.match(text) for p in _BREAKS))).end()
            piece, rest = text[:end], text[end:]
            known, ids = self._encode(before), self._encode(before + piece)
            yield np.array(ids[len(known) :] if ids[: len(known)] == known else self._encode(piece), np.int32)
            before = piece[-_CHARACTERS_BEFORE:]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _runs_on(document: Document) -> bool:
    return isinstance(document, Text) and not document.is_complete


def _spread_windows(tokens: TokenFile, length: int, count: int, bos: int | None) -> list[Unit]:
    """Windows whose starts are evenly spaced from the text's first token to the last possible one.

    In a short text they overlap, and those that start within one length of it make one unit.
    """
    last = max(0, len(tokens) - length)
    count = min(count, last + 1)
    starts = sorted({last * index // max(1, count - 1) for index in range(count)})
    groups = groupby(starts, lambda start: start // length)
    return [[_window(tokens[start : start + length], None, bos) for start in group] for _, group in groups]


class StridedWindows(Sequence[Unit]):
    """Windows over a whole text, read when they are wanted. The last one ends with the text.

    A token counts in the first window that has it and something before it. At `stride == length`, a window's
    first token is never scored, as in the usual protocol of separate windows.
    """

    def __init__(self, tokens: np.ndarray | TokenFile, length: int, stride: int, bos: int | None) -> None:
        require_stride(stride, length)
        if len(tokens) < 2:
            raise QATError("The text has fewer than two tokens: give more text to score on.")
        self._tokens, self._length, self._bos = tokens, min(length, len(tokens)), bos
        self._last = len(tokens) - self._length
        self._starts = range(0, self._last + stride, stride)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        start = min(self._starts[index], self._last)
        scored_until = self._starts[index - 1] + self._length if start else 0
        mask = np.arange(start, start + self._length) >= max(scored_until, start + 1)
        return [_window(self._tokens[start : start + self._length], mask, self._bos)]


def require_stride(stride: int, length: int) -> None:
    if length < 2 or not 0 < stride <= length:
        raise QATError(f"A stride of {stride} cannot work in windows of {length}: use 1 to {length}.")


def _window(ids: np.ndarray, mask: np.ndarray | None, bos: int | None) -> Tokenized:
    """Makes a window open with exactly one BOS, in the place of its first token, which is never scored."""
    if bos is None:
        return Tokenized(ids, mask, "")
    start = 1
    while start < len(ids) - 1 and ids[start] == bos:
        start += 1
    mask = None if mask is None else np.insert(mask[start:], 0, 0)
    return Tokenized(np.insert(ids[start:], 0, bos), mask, "")
