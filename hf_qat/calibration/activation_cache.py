"""The activation cache: the hidden states between two blocks, for every batch."""

import tempfile
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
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
            self._entries.append(tensor if room >= 0 else self._write(tensor))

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

    def _write(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Appends the tensor to the file, and returns the function that reads it back."""
        file, shape, dtype, device = self._file, tensor.shape, tensor.dtype, tensor.device
        offset = file.tell()
        file.write(tensor.cpu().flatten().view(torch.uint8).numpy().data)

        def read() -> Tensor:
            tensor = torch.empty(shape, dtype=dtype)
            file.seek(offset)
            file.readinto(tensor.flatten().view(torch.uint8).numpy())  # type: ignore[attr-defined]
            return tensor.to(device)

        return read
