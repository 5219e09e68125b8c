"""Writes safetensors a piece at a time. The library's own writer needs every tensor in memory at once."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

Spec = tuple[torch.dtype, tuple[int, ...]]
"""The dtype and shape of a tensor, which the header needs before any data is written."""

_DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


def write_tensors(
    path: Path, specs: Mapping[str, Spec], pieces: Iterable[tuple[str, Tensor]], metadata: Mapping[str, str]
) -> None:
    """Writes the tensors of `specs`. `pieces` come in any order of tensors, but the rows of each in order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    positions, end = {}, 0
    for name in sorted(specs, key=lambda name: -specs[name][0].itemsize):  # widest first keeps all aligned
        dtype, shape = specs[name]
        positions[name], end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [positions[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for name, piece in pieces:
            file.seek(start + positions[name])
            positions[name] += file.write(raw_bytes(piece))


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().flatten().view(torch.uint8).numpy().data


def byte_ranges(path: Path) -> dict[str, tuple[int, int]]:
    """Where each tensor's bytes start and stop in the file."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    offsets = {name: each["data_offsets"] for name, each in header.items() if name != "__metadata__"}
    return {name: (start + first, start + last) for name, (first, last) in offsets.items()}
