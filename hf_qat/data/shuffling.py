"""Visits documents in a seeded random order, in the same memory however many there are."""

import pickle
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

_MOST_BLOCKS = 1 << 18
_BOUNDS = struct.Struct("<qq")


def random_order(count: int, seed: int) -> Iterator[int]:
    """Beyond `_MOST_BLOCKS`, blocks of neighbours are permuted, and each round takes one from every block."""
    size = max(1, -(-count // _MOST_BLOCKS))
    blocks = torch.randperm(-(-count // size), generator=torch.Generator().manual_seed(seed)).numpy()
    for turn in range(size):
        for position, block in enumerate(blocks):
            if (index := int(block) * size + (turn + position) % size) < count:
                yield index


class Spool:
    """A list on disk. Its files have no name, so nobody else writes what it unpickles."""

    def __init__(self, items: IO[bytes], index: IO[bytes]) -> None:
        self._items, self._index = items, index
        self._count = self._end = 0

    def append(self, item: Any) -> None:
        """Only before the first item is read."""
        size = self._items.write(pickle.dumps(item))
        self._index.write(_BOUNDS.pack(self._end, size))
        self._count, self._end = self._count + 1, self._end + size

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        self._index.seek(index * _BOUNDS.size)
        start, size = _BOUNDS.unpack(self._index.read(_BOUNDS.size))
        self._items.seek(start)
        return pickle.loads(self._items.read(size))


@contextmanager
def spool(folder: Path) -> Iterator[Spool]:
    with tempfile.TemporaryFile(dir=folder) as items, tempfile.TemporaryFile(dir=folder) as index:
        yield Spool(items, index)
