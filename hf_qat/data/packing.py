"""Cuts plain text into rows of one length."""

from collections.abc import Iterable, Iterator

import numpy as np

from hf_qat.data.tokenizing import Tokenized


def packed(documents: Iterable[Tokenized], length: int, bos: int | None) -> Iterator[Tokenized]:
    """Text runs on from row to row, and its last row may be short. An example is a row of its own.

    A row of text opens with exactly one `bos`, if there is one.
    """
    opening, rest = np.array([] if bos is None else [bos], np.int32), np.empty(0, np.int32)
    room = length - len(opening)
    for document in documents:
        if document.mask is not None:
            yield document
            continue
        rest = np.concatenate([rest, document.ids])
        while len(rest := _without_leading(bos, rest)) >= room:
            yield Tokenized(np.concatenate([opening, rest[:room]]), None, "")
            rest = rest[room:]
    if len(rest):
        yield Tokenized(np.concatenate([opening, rest]), None, "")


def _without_leading(token: int | None, ids: np.ndarray) -> np.ndarray:
    while len(ids) and ids[0] == token:
        ids = ids[1:]
    return ids
