"""Writes and reads what comes before the tensors' data in a GGUF file."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
    GGUFWriter,
    Keys,
)

MAGIC = b"GGUF"
_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    np.int32: GGUFValueType.INT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}
_NUMBERS = {
    GGUFValueType.BOOL: "?",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.FLOAT32: "f",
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
        size = info.bytes_of(int(np.prod(info.shape)))
        writer.add_tensor_info(name, info.shape, np.dtype(np.float32), size, raw_dtype=info.kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def padding(file: BinaryIO) -> int:
    return -file.tell() % GGUF_DEFAULT_ALIGNMENT


def read_header(file: BinaryIO) -> tuple[dict[str, Any], dict[str, TensorInfo], dict[str, int]]:
    """The settings, the tensors and where their data starts. `GGUFReader` makes two arrays of every token."""
    _, _, tensor_count, setting_count = _numbers(file, "4sIQQ")
    settings, tensors, offsets = {}, {}, {}
    for _ in range(setting_count):
        key = _value(file, GGUFValueType.STRING)
        settings[key] = _value(file, *_numbers(file, "I"))
    for _ in range(tensor_count):
        name = _value(file, GGUFValueType.STRING)
        *shape, kind, offsets[name] = _numbers(file, f"{_numbers(file, 'I')[0]}QIQ")
        tensors[name] = TensorInfo(GGMLQuantizationType(kind), tuple(reversed(shape)))
    start = file.tell() + padding(file)
    return settings, tensors, {name: start + offset for name, offset in offsets.items()}


def _value(file: BinaryIO, kind: int) -> Any:
    if kind == GGUFValueType.STRING:
        return file.read(*_numbers(file, "Q")).decode()
    if kind == GGUFValueType.ARRAY:
        item_kind, count = _numbers(file, "IQ")
        return [_value(file, item_kind) for _ in range(count)]
    return _numbers(file, _NUMBERS[GGUFValueType(kind)])[0]


def _numbers(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))
