"""Fits tokenized documents to a sequence length: text is packed, and a long example split into windows."""

from collections.abc import Iterable, Iterator

import numpy as np

from hf_qat.data.tokenizing import Tokenized


def packed(documents: Iterable[Tokenized], length: int, bos: int | None) -> Iterator[Tokenized]:
    """Packs plain text into sequences of `length`, of which the last may be short. Examples pass unchanged.

    A sequence of text opens with exactly one `bos`, if there is one.
    """
    opening, rest = np.array([] if bos is None else [bos], np.int32), np.empty(0, np.int32)
    room = length - len(opening)
    for document in documents:
        if document.mask is not None:
            yield document
            continue
        rest = np.concatenate([rest, document.ids])
        while len(rest := without_leading(bos, rest)) >= room:
            yield Tokenized(np.concatenate([opening, rest[:room]]), None, "")
            rest = rest[room:]
    if len(rest):
        yield Tokenized(np.concatenate([opening, rest]), None, "")


def without_leading(token: int | None, ids: np.ndarray) -> np.ndarray:
    while len(ids) and ids[0] == token:
        ids = ids[1:]
    return ids


def split_example(example: Tokenized, length: int, bos: int | None) -> Iterator[Tokenized]:
    """Splits an example into windows of at most `length` tokens, whose masks hold each reply token once.

    Each window reaches as far back as fits, and a reply token has at least half a window before it.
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
