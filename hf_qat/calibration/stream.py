"""The hidden states between two blocks, for every batch."""

import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor

from hf_qat.data.cache import cache_root
from hf_qat.kernels.device import working_memory

_STREAMS_AT_ONCE = 6
_ROOM_ON_A_CPU = 64 << 20
"""The system keeps a file in memory while it has room, so little is gained by holding more."""


@dataclass(frozen=True)
class _OnDisk:
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Stream:
    """Tensors that go to a temporary file once they have used up their share of memory."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._entries: list[Tensor | _OnDisk] = []
        self._file: IO[bytes] | None = None
        room = None
        for tensor in tensors:
            if room is None:
                room = _ROOM_ON_A_CPU if tensor.is_cpu else working_memory(tensor.device) // _STREAMS_AT_ONCE
            room -= tensor.nbytes
            self._entries.append(tensor if room >= 0 else self._write(tensor))

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Tensor:
        entry = self._entries[index]
        if isinstance(entry, Tensor):
            return entry
        tensor, file = torch.empty(entry.shape, dtype=entry.dtype), self._open()
        file.seek(entry.offset)
        file.readinto(tensor.flatten().view(torch.uint8).numpy())  # type: ignore[attr-defined]
        return tensor.to(entry.device)

    def _write(self, tensor: Tensor) -> _OnDisk:
        file = self._open()
        entry = _OnDisk(file.tell(), tensor.shape, tensor.dtype, tensor.device)
        file.write(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        return entry

    def _open(self) -> IO[bytes]:
        if self._file is None:
            # The system's temporary folder is often in memory.
            cache_root().mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        return self._file
