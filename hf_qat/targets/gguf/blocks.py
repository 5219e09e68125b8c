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
from hf_qat.grids.fp4 import e2m1_bits
from hf_qat.grids.grid import Grid, GridParams
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.quantize import grouped
from hf_qat.grids.scheme import QuantizedWeight
from hf_qat.serialization.reader import Entry, Piece, float_values

BLOCK_SIZE = 32
"""The weights in a block of the types that hold the int grid."""


def _half_bytes(values: Tensor) -> Tensor:
    return values.to(torch.float16).contiguous().view(torch.uint8)


def _fields(values: Tensor, bits: int, run: int) -> Tensor:
    """The low `bits` of each value. Each `run` of values is cut into parts, the first in the low bits."""
    parts = (values & (1 << bits) - 1).unflatten(-1, (-1, 8 // bits, run * bits // 8))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device).unsqueeze(-1)
    return (parts << shifts).sum(-2, dtype=torch.uint8).flatten(-2)


def _unsigned(values: Tensor | None, bits: int) -> Tensor:
    """Signed integers of this many bits, counted from the lowest."""
    assert values is not None
    return (values + (1 << bits - 1)).byte()


def _six_bit_pairs(scales: Tensor, minima: Tensor) -> Tensor:
    """Eight 6-bit sub-scales and eight sub-minima in 12 bytes.

    The first four of each kind have a byte apiece. The last four put their two high bits on top of those
    bytes, and share four more bytes for their low nibbles.
    """
    (scales, last_scales), (minima, last_minima) = (each.byte().chunk(2, -1) for each in (scales, minima))
    low_nibbles = last_scales & 15 | last_minima << 4
    return torch.cat([scales | last_scales >> 4 << 6, minima | last_minima >> 4 << 6, low_nibbles], -1)


def _scales_and_minima(params: GridParams) -> list[Tensor]:
    """The start of a block of Q4_K or Q5_K."""
    assert params.minimum is not None and params.sub_scale is not None and params.sub_minimum is not None
    factors = [_half_bytes(params.scale), _half_bytes(params.minimum)]
    return [*factors, _six_bit_pairs(params.sub_scale, params.sub_minimum)]


def _pack_q4_0(codes: Tensor, params: GridParams) -> list[Tensor]:
    return [_half_bytes(params.scale), _fields(_unsigned(codes, 4), 4, 32)]


def _pack_q5_0(codes: Tensor, params: GridParams) -> list[Tensor]:
    codes = _unsigned(codes, 5)
    return [_half_bytes(params.scale), _fields(codes >> 4, 1, 8), _fields(codes, 4, 32)]


def _pack_q8_0(codes: Tensor, params: GridParams) -> list[Tensor]:
    return [_half_bytes(params.scale), codes.view(torch.uint8)]


def _pack_iq4_xs(codes: Tensor, params: GridParams) -> list[Tensor]:
    subs, nibbles = _unsigned(params.sub_scale, 6), _fields(_unsigned(codes, 4), 4, 32)
    return [_half_bytes(params.scale), _fields(subs >> 4, 2, 4), _fields(subs, 4, 2), nibbles]


def _pack_q2_k(codes: Tensor, params: GridParams) -> list[Tensor]:
    assert params.minimum is not None and params.sub_scale is not None and params.sub_minimum is not None
    subs = params.sub_scale.byte() | params.sub_minimum.byte() << 4
    return [
        subs,
        _fields(_unsigned(codes, 2), 2, 128),
        _half_bytes(params.scale),
        _half_bytes(params.minimum),
    ]


def _pack_q3_k(codes: Tensor, params: GridParams) -> list[Tensor]:
    codes, subs = _unsigned(codes, 3), _unsigned(params.sub_scale, 6)
    scales = [_fields(subs, 4, 16), _fields(subs >> 4, 2, 16), _half_bytes(params.scale)]
    return [_fields(codes >> 2, 1, 256), _fields(codes, 2, 128), *scales]


def _pack_q4_k(codes: Tensor, params: GridParams) -> list[Tensor]:
    return [*_scales_and_minima(params), _fields(_unsigned(codes, 4), 4, 64)]


def _pack_q5_k(codes: Tensor, params: GridParams) -> list[Tensor]:
    codes = _unsigned(codes, 5)
    return [*_scales_and_minima(params), _fields(codes >> 4, 1, 256), _fields(codes, 4, 64)]


def _pack_q6_k(codes: Tensor, params: GridParams) -> list[Tensor]:
    assert params.sub_scale is not None
    codes, subs = _unsigned(codes, 6), params.sub_scale.char().view(torch.uint8)
    return [_fields(codes, 4, 128), _fields(codes >> 4, 2, 128), subs, _half_bytes(params.scale)]


def _pack_mxfp4(codes: Tensor, params: GridParams) -> list[Tensor]:
    return [params.scale.to(torch.float8_e8m0fnu).view(torch.uint8), _fields(e2m1_bits(codes), 4, 32)]


def _pack_nvfp4(codes: Tensor, params: GridParams) -> list[Tensor]:
    """The blocks lack the scale of the whole tensor, which is a tensor of its own in the file."""
    assert params.sub_scale is not None
    return [params.sub_scale.to(torch.float8_e4m3fn).view(torch.uint8), _fields(e2m1_bits(codes), 4, 16)]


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
    BlockType(GGMLQuantizationType.Q5_0, LlamaFileType.MOSTLY_Q5_0, "int", 5, _pack_q5_0),
    BlockType(GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0, "int", 8, _pack_q8_0),
    BlockType(GGMLQuantizationType.Q2_K, LlamaFileType.MOSTLY_Q2_K, "q2_k", 2, _pack_q2_k),
    BlockType(GGMLQuantizationType.Q3_K, LlamaFileType.MOSTLY_Q3_K_S, "q3_k", 3, _pack_q3_k),
    BlockType(GGMLQuantizationType.IQ4_XS, LlamaFileType.MOSTLY_IQ4_XS, "iq4_xs", 4, _pack_iq4_xs),
    BlockType(GGMLQuantizationType.IQ4_NL, LlamaFileType.MOSTLY_IQ4_NL, "iq4_nl", 4, _pack_q4_0),
    BlockType(GGMLQuantizationType.Q4_0, LlamaFileType.MOSTLY_Q4_0, "q4_0", 4, _pack_q4_0),
    BlockType(GGMLQuantizationType.Q4_K, LlamaFileType.MOSTLY_Q4_K_S, "q4_k", 4, _pack_q4_k),
    BlockType(GGMLQuantizationType.Q5_0, LlamaFileType.MOSTLY_Q5_0, "q5_0", 5, _pack_q5_0),
    BlockType(GGMLQuantizationType.Q5_K, LlamaFileType.MOSTLY_Q5_K_S, "q5_k", 5, _pack_q5_k),
    BlockType(GGMLQuantizationType.Q6_K, LlamaFileType.MOSTLY_Q6_K, "q6_k", 6, _pack_q6_k),
    BlockType(GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0, "q8_0", 8, _pack_q8_0),
    BlockType(GGMLQuantizationType.MXFP4, LlamaFileType.MOSTLY_MXFP4_MOE, "mxfp4", 4, _pack_mxfp4),
    BlockType(GGMLQuantizationType.NVFP4, LlamaFileType.MOSTLY_NVFP4, "nvfp4", 4, _pack_nvfp4),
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
    """Refuses a layer whose int grid does not fall into Q4_0, Q5_0 or Q8_0 blocks."""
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
        return block_type(entry.scheme.grid).kind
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
        block_type(piece.scheme.grid).pack(by_block(piece.codes), piece.params.map(by_block)), -1
    )


def block_type(grid: Grid) -> BlockType:
    """The smallest type that holds the grid."""
    return next(each for each in BLOCK_TYPES if each.grid == grid.name and each.bits >= grid.bits)
