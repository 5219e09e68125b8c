"""Splits an example that is longer than the model's context."""

from collections.abc import Iterator

import numpy as np

from hf_qat.data.tokenizing import Tokenized


def windows(example: Tokenized, length: int, bos: int | None) -> Iterator[Tokenized]:
    """Windows of at most `length` tokens, whose masks hold each reply token once.

    Each reaches as far back as fits, and a reply token has at least half a window before it.
    """
    ids, mask, place = example
    if mask is None or len(ids) <= length:
        yield example
        return
    wanted = np.flatnonzero(mask[1:]) + 1
    while len(wanted):
        count = int(np.searchsorted(wanted, max(length, wanted[0] + max(1, length // 2))))
        end = wanted[count - 1] + 1
        start = max(0, end - length)
        window = ids[start:end].copy()
        if bos is not None:
            window[0] = bos
        yield Tokenized(window, mask[start:end] & (np.arange(start, end) >= wanted[0]), place)
        wanted = wanted[count:]
