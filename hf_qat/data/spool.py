"""A list on disk, in which documents wait so that each takes only 8 bytes of memory."""

import pickle
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


class Spool:
    """All items are appended before any is read. The file has no name, so no one can plant a pickle."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._starts = file, array("q")

    def append(self, item: Any) -> None:
        self._starts.append(self._file.tell())
        pickle.dump(item, self._file)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._starts[index])
        return pickle.load(self._file)


@contextmanager
def spool(folder: Path) -> Iterator[Spool]:
    with tempfile.TemporaryFile(dir=folder) as file:
        yield Spool(file)
