"""The activation cache: the hidden states between two blocks, for every batch."""

import tempfile
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import IO

import torch
from torch import Tensor

from hf_qat.kernels.device import working_memory
from hf_qat.serialization.cache import cache_root

_CACHES_AT_ONCE = 6
_ROOM_ON_A_CPU = 64 << 20
"""The system keeps a file in memory while it has room, so little is gained by holding more."""


class ActivationCache:
    """A list of tensors, which go to a temporary file once they have used up their share of memory."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._entries: list[Tensor | Callable[[], Tensor]] = []
        room = None
        for tensor in tensors:
            if room is None:
                room = _ROOM_ON_A_CPU if tensor.is_cpu else working_memory(tensor.device) // _CACHES_AT_ONCE
            room -= tensor.nbytes
            self._entries.append(tensor if room >= 0 else _write(self._file, tensor))

    def __getitem__(self, index: int) -> Tensor:
        entry = self._entries[index]
        return entry if isinstance(entry, Tensor) else entry()

    @cached_property
    def _file(self) -> IO[bytes]:
        # The system's temporary folder is often in memory.
        cache_root().mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def _write(file: IO[bytes], tensor: Tensor) -> Callable[[], Tensor]:
    """Appends the tensor to the file, and returns the function that reads it back."""
    read = partial(_read, file, file.tell(), tensor.shape, tensor.dtype, tensor.device)
    file.write(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return read


def _read(
    file: IO[bytes], offset: int, shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    file.seek(offset)
    file.readinto(tensor.flatten().view(torch.uint8).numpy())  # type: ignore[attr-defined]
    return tensor.to(device)
