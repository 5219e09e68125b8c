"""The byte layouts of ggml's block types, filled with the trained codes and scales.

The quantizers of gguf and llama.cpp would find new scales, and move the codes. Their decoders are the
specification: every export is compared with `gguf.dequantize`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType
from torch import Tensor

from hf_qat.errors import QATError
from hf_qat.grids.grid import Grid, GridParams
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.quantize import grouped
from hf_qat.grids.scheme import QuantizedWeight
from hf_qat.serialization.reader import Entry, Piece, float_values

BLOCK_SIZE = 32
"""The weights in a block of the types that hold the int grid."""


def _half_bytes(values: Tensor) -> Tensor:
    return values.to(torch.float16).contiguous().view(torch.uint8)


def _nibbles(codes: Tensor, run: int) -> Tensor:
    """4-bit codes plus 8, two to a byte: of each `run` codes, the first half takes the low nibbles."""
    low, high = (codes + 8).view(torch.uint8).unflatten(-1, (-1, run)).chunk(2, -1)
    return (low | high << 4).flatten(-2)


def _six_bit_pairs(scales: Tensor, minima: Tensor) -> Tensor:
    """Eight 6-bit sub-scales and eight sub-minima in 12 bytes.

    The first four of each kind have a byte apiece. The last four put their two high bits on top of those
    bytes, and share four more bytes for their low nibbles.
    """
    (scales, last_scales), (minima, last_minima) = (each.byte().chunk(2, -1) for each in (scales, minima))
    low_nibbles = last_scales & 15 | last_minima << 4
    return torch.cat([scales | last_scales >> 4 << 6, minima | last_minima >> 4 << 6, low_nibbles], -1)


def _pack_q4_0(codes: Tensor, params: GridParams) -> list[Tensor]:
    return [_half_bytes(params.scale), _nibbles(codes, 32)]


def _pack_q8_0(codes: Tensor, params: GridParams) -> list[Tensor]:
    return [_half_bytes(params.scale), codes.view(torch.uint8)]


def _pack_q4_k(codes: Tensor, params: GridParams) -> list[Tensor]:
    assert params.minimum is not None and params.sub_scale is not None and params.sub_minimum is not None
    factors = [_half_bytes(params.scale), _half_bytes(params.minimum)]
    return [*factors, _six_bit_pairs(params.sub_scale, params.sub_minimum), _nibbles(codes, 64)]


@dataclass(frozen=True)
class BlockType:
    """One of ggml's quantized types."""

    kind: GGMLQuantizationType
    file_type: LlamaFileType
    """The label of a file whose matrices are mostly of this type."""
    grid: str
    """The name of the grid that it holds."""
    bits: int
    """The most bits of a code that it holds."""
    pack: Callable[[Tensor, GridParams], list[Tensor]]
    """From codes and parameters, each `[rows, blocks, values]`, the bytes of each field of the blocks."""


BLOCK_TYPES = (
    BlockType(GGMLQuantizationType.Q4_0, LlamaFileType.MOSTLY_Q4_0, "int", 4, _pack_q4_0),
    BlockType(GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0, "int", 8, _pack_q8_0),
    BlockType(GGMLQuantizationType.IQ4_NL, LlamaFileType.MOSTLY_IQ4_NL, "iq4_nl", 4, _pack_q4_0),
    BlockType(GGMLQuantizationType.Q4_K, LlamaFileType.MOSTLY_Q4_K_S, "q4_k", 4, _pack_q4_k),
)
"""A grid is written as the first type that holds it."""
FILE_TYPES = {
    GGMLQuantizationType.F32: LlamaFileType.ALL_F32,
    GGMLQuantizationType.F16: LlamaFileType.MOSTLY_F16,
    GGMLQuantizationType.BF16: LlamaFileType.MOSTLY_BF16,
    **{each.kind: each.file_type for each in BLOCK_TYPES},
}
_FLOAT_TYPES = {torch.float16: GGMLQuantizationType.F16, torch.bfloat16: GGMLQuantizationType.BF16}


def require_blocks(name: str, grid: IntegerGrid, width: int) -> None:
    """Refuses a layer whose int grid does not fall into Q4_0 or Q8_0 blocks."""
    if not grid.symmetric:
        raise QATError(f"GGUF cannot hold the zero points of {name} exactly: train with symmetric=True.")
    if width % BLOCK_SIZE:
        raise QATError(
            f"GGUF's blocks of {BLOCK_SIZE} do not divide the {width} inputs of {name}: "
            "name it in modules_to_not_convert."
        )
    if width // grid.groups(width) % BLOCK_SIZE:
        raise QATError(
            f"GGUF has one scale to {BLOCK_SIZE} inputs, and {name} has groups of {grid.group_size}: "
            f"train with group_size={BLOCK_SIZE}."
        )


def tensor_type(entry: Entry) -> GGMLQuantizationType:
    """The type that holds a tensor of the saved model exactly."""
    if entry.scheme is not None:
        return _block_type(entry.scheme.grid).kind
    if len(entry.shape) == 1:  # llama.cpp takes norms and biases in nothing else
        return GGMLQuantizationType.F32
    return _FLOAT_TYPES.get(entry.dtype, GGMLQuantizationType.F32)


def encode(piece: Piece, kind: GGMLQuantizationType) -> Tensor:
    """A tensor with the rows of `piece`, whose bytes are those of the file."""
    if kind == GGMLQuantizationType.F32:
        return float_values(piece).float()
    if not isinstance(piece, QuantizedWeight):
        return piece
    blocks = piece.width // GGML_QUANT_SIZES[kind][0]

    def by_block(values: Tensor) -> Tensor:
        """A group that is wider than a block gives its scale to each of its blocks."""
        if values.shape[-1] < blocks:
            values = values.repeat_interleave(blocks // values.shape[-1], -1)
        return grouped(values.contiguous(), blocks)

    return torch.cat(
        _block_type(piece.scheme.grid).pack(by_block(piece.codes), piece.params.map(by_block)), -1
    )


def _block_type(grid: Grid) -> BlockType:
    return next(each for each in BLOCK_TYPES if each.grid == grid.name and each.bits >= grid.bits)
