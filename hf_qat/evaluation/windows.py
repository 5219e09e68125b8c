"""The windows of a text that are scored."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from hf_qat.data.tokenizing import Tokenized
from hf_qat.errors import QATError
from hf_qat.evaluation.scored import Unit


class Tokens(Protocol):
    """An array of token ids, in memory or on disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> np.ndarray: ...


def spread_windows(tokens: Tokens, length: int, count: int, bos: int | None) -> list[Unit]:
    """Windows whose starts are evenly spaced from the text's first token to the last possible one.

    In a short text they overlap, and those that start within one length of it make one unit.
    """
    last = max(0, len(tokens) - length)
    count = min(count, last + 1)
    starts = sorted({last * index // max(1, count - 1) for index in range(count)})
    groups = groupby(starts, lambda start: start // length)
    return [[window(tokens[start : start + length], None, bos) for start in group] for _, group in groups]


class StridedWindows(Sequence[Unit]):
    """Windows over a whole text, read when they are wanted. The last one ends with the text.

    A token counts in the first window that has it and something before it. At `stride == length`, a window's
    first token is never scored, as in the usual protocol of separate windows.
    """

    def __init__(self, tokens: Tokens, length: int, stride: int, bos: int | None) -> None:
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
        return [window(self._tokens[start : start + self._length], mask, self._bos)]


def require_stride(stride: int, length: int) -> None:
    if length < 2 or not 0 < stride <= length:
        raise QATError(f"A stride of {stride} cannot work in windows of {length}: use 1 to {length}.")


def window(ids: np.ndarray, mask: np.ndarray | None, bos: int | None) -> Tokenized:
    """With exactly one BOS at its start. It takes the place of the first token, which is never scored."""
    if bos is None:
        return Tokenized(ids, mask, "")
    start = 1
    while start < len(ids) - 1 and ids[start] == bos:
        start += 1
    return Tokenized(
        np.insert(ids[start:], 0, bos), mask if mask is None else np.insert(mask[start:], 0, 0), ""
    )
