"""Packs tokenized documents into rows of one length."""

from collections.abc import Iterable, Iterator

import numpy as np

from hf_qat.data.tokenizing import Tokenized

_OPEN_ROWS = 16
Row = tuple[np.ndarray, np.ndarray, int]
"""Its tokens, its loss mask, and how many of the tokens are not padding."""


def packed(documents: Iterable[Tokenized], length: int) -> Iterator[Row]:
    """Text runs on from row to row. A masked document stays whole, since its reply needs its prompt."""
    rest, everything = np.empty(0, np.int32), np.ones(length, bool)
    open_rows: list[list[Tokenized]] = []
    room: list[int] = []
    for document in documents:
        if document.mask is None:
            stream = np.concatenate([rest, document.ids])
            full, rest = np.split(stream, [len(stream) // length * length])
            yield from ((row, everything, length) for row in full.reshape(-1, length))
            continue
        index = next((at for at, free in enumerate(room) if free >= len(document.ids)), len(room))
        if index == len(room):
            open_rows.append([])
            room.append(length)
        open_rows[index].append(document)
        room[index] -= len(document.ids)
        if len(room) > _OPEN_ROWS:
            fullest = room.index(min(room))
            del room[fullest]
            yield _padded(open_rows.pop(fullest), length)
    yield from (_padded(row, length) for row in open_rows)


def _padded(documents: list[Tokenized], length: int) -> Row:
    """The padding repeats the row. Calibration sees every position, and a run of pad tokens would skew it."""
    ids = np.concatenate([each.ids for each in documents])
    mask = np.concatenate([each.mask for each in documents if each.mask is not None])
    return np.resize(ids, length), np.pad(mask, (0, length - len(mask))), len(ids)
