"""The activation cache: the hidden states between two blocks, for every batch."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import IO, NamedTuple

import torch
from torch import Tensor

from hf_qat.kernels.device import free_memory, processes_on_host
from hf_qat.serialization.cache import cache_root

_CACHES_AT_ONCE = 3
_ROOM_ON_A_CPU = 64 << 20
"""The system keeps a file in memory while it has room, so little is gained by holding more."""
HOST_SHARE = 0.5


class Room(NamedTuple):
    """The bytes that one cache may take on the device, and in the host's pinned memory."""

    device: int = 0
    pinned: int = 0

    @classmethod
    def beside(cls, work: int, device: torch.device, stacks: int = 1) -> "Room":
        """What is left when the device also needs `work` bytes. Each stack has a cache that waits."""
        if device.type != "cuda":
            return cls(_ROOM_ON_A_CPU)
        caches, host = _CACHES_AT_ONCE + stacks - 1, free_memory(torch.device("cpu")) // processes_on_host()
        return cls(int(0.85 * free_memory(device) - 1.25 * work) // caches, int(HOST_SHARE * host) // caches)


class ActivationCache:
    """A list of tensors, which fill their room on the device, then that on the host, then a file."""

    def __init__(self, tensors: Iterable[Tensor], room: Room) -> None:
        self._entries: list[Tensor | Callable[[], Tensor]] = []
        self.room, (self._on_device, self._pinned) = room, room
        for tensor in tensors:
            self.append(tensor)

    def append(self, tensor: Tensor) -> None:
        self._on_device -= tensor.nbytes
        if self._on_device >= 0:
            self._entries.append(tensor)
            return
        self._pinned -= 1 << (tensor.nbytes - 1).bit_length()  # torch pins powers of two
        if self._pinned >= 0:
            # Both copies queue behind the device's work, so neither waits for it.
            copy = tensor.to("cpu", non_blocking=True)
            self._entries.append(partial(copy.to, tensor.device, non_blocking=True))
        else:
            self._entries.append(self._write(tensor))

    def __len__(self) -> int:
        return len(self._entries)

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
        offset = file.seek(0, os.SEEK_END)
        file.write(tensor.cpu().flatten().view(torch.uint8).numpy().data)

        def read() -> Tensor:
            tensor = torch.empty(shape, dtype=dtype)
            file.seek(offset)
            file.readinto(tensor.flatten().view(torch.uint8).numpy())  # type: ignore[attr-defined]
            return tensor.to(device)

        return read
