"""A list on disk, in which documents wait so that memory does not grow with the data."""

import pickle
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

_BOUNDS = struct.Struct("<qq")


class Spool:
    """All items are appended before any is read. The files have no name, so no one can plant a pickle."""

    def __init__(self, items: IO[bytes], index: IO[bytes]) -> None:
        self._items, self._index, self._count = items, index, 0

    def append(self, item: Any) -> None:
        self._index.write(_BOUNDS.pack(self._items.tell(), self._items.write(pickle.dumps(item))))
        self._count += 1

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
