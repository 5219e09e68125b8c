"""GGUF files through the gguf package, a band of rows at a time, so that no large tensor is held whole."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, cast

import numpy as np
import torch
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType, GGUFWriter, quants
from torch import Tensor

from hf_qat.log import progress
from hf_qat.serialization.reader import Piece, float_values
from hf_qat.targets.base import misread, require_same
from hf_qat.targets.gguf.blocks import encode
from hf_qat.targets.tensor_file import raw_bytes

_MAGIC = b"GGUF"
# The package would guess INT32 for a Python int, and llama.cpp reads most keys only as UINT32.
_INTEGER_TYPES = {int: GGUFValueType.UINT32, np.int32: GGUFValueType.INT32}


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is encoded while it is written. `GGUFWriter` needs only `nbytes` and `tofile` of it."""

    kind: GGMLQuantizationType
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[Piece]]
    adapt: Callable[[Tensor], Tensor] = lambda rows: rows
    """Turns transformers' tensor into llama.cpp's. It may move encoded rows, as no block spans two rows."""

    @property
    def nbytes(self) -> int:
        return prod(quants.quant_shape_to_byte_shape(self.shape, self.kind))

    @property
    def padded_bytes(self) -> int:
        return _padded(self.nbytes)

    def tofile(self, file: BinaryIO) -> None:
        for piece in self.pieces():
            file.write(raw_bytes(self.adapt(encode(piece, self.kind))))


def write_file(
    path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, LazyTensor]
) -> None:
    """Writes a file, and then compares it with what was to be written."""
    with _after_header(path, architecture, metadata, tensors) as writer:
        for tensor in progress(tensors.values(), "Writing", "tensor"):
            writer.write_tensor_data(cast(np.ndarray, tensor))
    _verify(path, metadata, tensors)


def written_bytes(architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> int:
    """The size of the file that `write_file` would write. It reads no tensor."""
    with TemporaryDirectory() as scratch:
        with _after_header(path := Path(scratch, "header"), architecture, metadata, tensors):
            pass
        return _padded(path.stat().st_size) + sum(tensor.padded_bytes for tensor in tensors.values())


@contextmanager
def _after_header(
    path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, LazyTensor]
) -> Iterator[GGUFWriter]:
    """A writer that has written all but the tensors' data."""
    writer = GGUFWriter(path, architecture)
    for key, value in metadata.items():
        writer.add_key_value(key, value, _INTEGER_TYPES.get(type(value)) or GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, raw_dtype=tensor.kind)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        yield writer


def _padded(size: int) -> int:
    return GGUFWriter.ggml_pad(size, GGUF_DEFAULT_ALIGNMENT)


class GGUFFile:
    """A file's metadata and the shapes of its tensors, whose values are read on demand."""

    def __init__(self, path: Path) -> None:
        reader = GGUFReader(path)
        self._path, self._tensors = path, {tensor.name: tensor for tensor in reader.tensors}
        self.metadata = {key: field.contents() for key, field in reader.fields.items()}
        self.kinds = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
        self.shapes = {tensor.name: tuple(reversed(tensor.shape.tolist())) for tensor in reader.tensors}

    def values(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        """Rows `start` to `stop` of a tensor, dequantized to fp32 by the gguf package.

        The rows of stacked matrices are counted through, as those of one matrix.
        """
        tensor = self._tensors[name]
        rows = tensor.data.reshape(-1, tensor.data.shape[-1]) if tensor.data.ndim > 2 else tensor.data
        mapped, offset = rows[start:stop], tensor.data_offset + start * rows.strides[0]
        # Read from the file, since the pages of the reader's memory map would stay in memory.
        data = np.fromfile(self._path, mapped.dtype, mapped.size, offset=offset)
        values = torch.from_numpy(quants.dequantize(data.reshape(mapped.shape), tensor.tensor_type))
        if tensor.tensor_type != GGMLQuantizationType.NVFP4 or scale_name(name) not in self._tensors:
            return values
        matrix_of_row = torch.arange(start, start + len(values)) // self.shapes[name][-2]
        return values * self.values(scale_name(name))[matrix_of_row, None]


def scale_name(name: str) -> str:
    """The tensor that holds a factor for each NVFP4 matrix in the named one."""
    return f"{name.removesuffix('.weight')}.scale"


def _verify(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> None:
    """Reads a file back with the decoders of the gguf package, so that bad packing shows."""
    file = GGUFFile(path)
    for key, value in metadata.items():
        if file.metadata.get(key) != as_stored(value):
            raise misread(key)
    for name, tensor in progress(tensors.items(), "Checking", "tensor"):
        if file.shapes.get(name) != tensor.shape:
            raise misread(name)
        start = 0
        for piece in tensor.pieces():
            expected = tensor.adapt(float_values(piece).float())
            require_same(name, file.values(name, start, start + len(expected)), expected)
            start += len(expected)


def as_stored(value: Any) -> Any:
    """A metadata value as it reads back: a GGUF file holds floats in 32 bits."""
    return float(np.float32(value)) if isinstance(value, float) else value


def is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False
