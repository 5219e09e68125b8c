"""Writes and reads what comes before the tensors' data in a GGUF file."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    GGUFWriter,
    Keys,
    dequantize,
)
from torch import Tensor

_MAGIC = b"GGUF"
_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    np.int32: GGUFValueType.INT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}


@dataclass(frozen=True)
class TensorInfo:
    kind: GGMLQuantizationType
    shape: tuple[int, ...]

    def bytes_of(self, values: int) -> int:
        block_values, block_bytes = GGML_QUANT_SIZES[self.kind]
        return values // block_values * block_bytes


def write_header(path: Path, settings: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> None:
    writer = GGUFWriter(path, settings[Keys.General.ARCHITECTURE])
    for key, value in settings.items():
        if key != Keys.General.ARCHITECTURE:
            writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
    for name, info in tensors.items():
        size = info.bytes_of(prod(info.shape))
        writer.add_tensor_info(name, info.shape, np.dtype(np.float32), size, raw_dtype=info.kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def as_stored(value: Any) -> Any:
    """A setting as it reads back: a GGUF file holds floats in 32 bits."""
    return float(np.float32(value)) if isinstance(value, float) else value


def padding(file: BinaryIO) -> int:
    return -file.tell() % GGUF_DEFAULT_ALIGNMENT


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, TensorInfo], dict[str, int]]:
    """The settings, the tensors and where their data starts."""
    reader = GGUFReader(path)
    settings = {key: field.contents() for key, field in reader.fields.items()}
    tensors = {
        tensor.name: TensorInfo(tensor.tensor_type, tuple(reversed(tensor.shape.tolist())))
        for tensor in reader.tensors
    }
    return settings, tensors, {tensor.name: tensor.data_offset for tensor in reader.tensors}


def read_values(file: BinaryIO, info: TensorInfo) -> Tensor:
    """The floats at the file's position. They are read, since mapped pages would stay in memory."""
    data = np.fromfile(file, np.uint8, info.bytes_of(prod(info.shape)))
    return torch.from_numpy(dequantize(data.reshape(*info.shape[:-1], -1), info.kind))


def is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False
