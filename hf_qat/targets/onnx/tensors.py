"""The operands of `MatMulNBits`. They lie in a safetensors file, into which the graph points."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from hf_qat.grids.packing import pack, unpack
from hf_qat.grids.scheme import QuantizedWeight
from hf_qat.serialization.reader import Entry, SavedModel, float_values
from hf_qat.serialization.source import Source
from hf_qat.serialization.weight_files import WeightFiles
from hf_qat.targets.base import kernel_group, require_same
from hf_qat.targets.model_folder import TensorWriter
from hf_qat.targets.tensor_file import Spec

BLOCK_SIZES = (16, 32, 64, 128, 256)
CODES, SCALES, ZEROS = "codes", "scales", "zero_points"


class OperandWriter(TensorWriter):
    """Writes a float tensor under its name in the model, and a quantized one as codes, scales and zeros."""

    def __init__(self, model: SavedModel, entry: Entry) -> None:
        super().__init__(model, entry, entry.dtype)
        self.block = kernel_group(entry.scheme.grid, entry.shape[1], BLOCK_SIZES) if entry.scheme else 0

    def specs(self) -> dict[str, Spec]:
        if self.entry.scheme is None:
            return {self.entry.name: (self.dtype, self.entry.shape)}
        grid, (rows, width) = self.entry.scheme.grid, self.entry.shape
        blocks = width // self.block
        specs: dict[str, Spec] = {CODES: (torch.uint8, (rows, blocks, self.block * grid.bits // 8))}
        specs[SCALES] = (torch.float16, (rows, blocks))
        if "zero_point" in grid.specs:
            specs[ZEROS] = (torch.uint8, (rows, -(-blocks * grid.bits // 8)))
        return {f"{self.entry.module}.{leaf}": spec for leaf, spec in specs.items()}

    def pieces(self) -> Iterator[tuple[str, Tensor]]:
        for piece in self.model.pieces(self.entry):
            if not isinstance(piece, QuantizedWeight):
                yield self.entry.name, piece
                continue
            module, bits = self.entry.module, piece.scheme.grid.bits
            repeats = piece.width // self.block // piece.params.scale.shape[1]
            params = piece.params.map(partial(torch.repeat_interleave, repeats=repeats, dim=1))
            yield f"{module}.{CODES}", _bytes(piece.codes, bits)
            yield f"{module}.{SCALES}", params.scale.half()
            if params.zero_point is not None:
                yield f"{module}.{ZEROS}", _bytes(params.zero_point.to(torch.int8), bits)

    def verify(self, written: WeightFiles) -> None:
        for rows, piece in zip(self.entry.spans(), self.model.pieces(self.entry), strict=True):
            found = _decoded(written, self.entry.name, self.entry.shape[-1], rows)
            require_same(self.entry.name, found, float_values(piece).float())


def read_tensors(stored: WeightFiles, source: Source, skeleton: PreTrainedModel) -> dict[str, Tensor]:
    """The tensors of an export, as those of the float model."""
    return {
        key: _decoded(stored, key, each.shape[-1])
        for key, each in skeleton.state_dict().items()
        if stored.specs.keys() & {key, key.removesuffix("weight") + CODES}
    }


def _bytes(codes: Tensor, bits: int) -> Tensor:
    return pack(codes, bits).view(torch.uint8)[:, : -(-codes.shape[1] * bits // 8)]


def _codes(stream: Tensor, bits: int, count: int) -> Tensor:
    return unpack(pad(stream, (0, -stream.shape[1] % 4)).view(torch.int32), bits, count).float()


def _decoded(stored: WeightFiles, key: str, width: int, rows: slice | None = None) -> Tensor:
    if key in stored.specs:
        return stored.read(key, rows).float()
    prefix = key.removesuffix("weight")
    stream, scales = stored.read(prefix + CODES, rows).flatten(1), stored.read(prefix + SCALES, rows)
    bits, blocks = 8 * stream.shape[1] // width, scales.shape[1]
    codes = _codes(stream, bits, width).unflatten(1, (blocks, -1))
    if prefix + ZEROS in stored.specs:
        codes -= _codes(stored.read(prefix + ZEROS, rows), bits, blocks).unsqueeze(-1)
    return codes.mul_(scales.unsqueeze(-1)).flatten(1)
