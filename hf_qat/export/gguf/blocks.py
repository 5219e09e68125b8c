"""Our codes and scales as GGUF blocks. Its own quantizer would find new scales, and move the codes."""

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from hf_qat.errors import QATError
from hf_qat.formats.reader import Entry, Piece, float_values
from hf_qat.grid.quantize import QuantizedWeight, grouped
from hf_qat.grid.scheme import Scheme

BLOCK_SIZE = 32
_FLOAT_TYPES = {torch.float16: GGMLQuantizationType.F16, torch.bfloat16: GGMLQuantizationType.BF16}


def require_blocks(name: str, scheme: Scheme, width: int) -> None:
    """Refuses a layer whose grid is not one of Q4_0 or Q8_0 blocks."""
    if not scheme.symmetric:
        raise QATError(f"GGUF cannot hold the zero points of {name} exactly: train with symmetric=True.")
    if width % BLOCK_SIZE:
        raise QATError(
            f"GGUF's blocks of {BLOCK_SIZE} do not divide the {width} inputs of {name}: "
            "name it in modules_to_not_convert."
        )
    if width // scheme.groups(width) % BLOCK_SIZE:
        raise QATError(
            f"GGUF has one scale to {BLOCK_SIZE} inputs, and {name} has groups of {scheme.group_size}: "
            f"train with group_size={BLOCK_SIZE}."
        )


def tensor_type(entry: Entry) -> GGMLQuantizationType:
    if entry.scheme is not None:
        return GGMLQuantizationType.Q8_0 if entry.scheme.bits == 8 else GGMLQuantizationType.Q4_0
    if len(entry.shape) == 1:  # llama.cpp takes norms and biases in nothing else
        return GGMLQuantizationType.F32
    return _FLOAT_TYPES.get(entry.dtype, GGMLQuantizationType.F32)


def encode(piece: Piece, kind: GGMLQuantizationType) -> Tensor:
    """A tensor whose bytes are those of the file. A block is an fp16 scale, then 32 codes."""
    if kind == GGMLQuantizationType.F32:
        return float_values(piece).float()
    if not isinstance(piece, QuantizedWeight):
        return piece
    blocks = piece.codes.shape[-1] // BLOCK_SIZE
    scale = piece.scale.half().repeat_interleave(blocks // piece.scale.shape[-1], -1)
    codes = grouped(piece.codes.contiguous(), blocks).view(torch.uint8)
    if kind == GGMLQuantizationType.Q4_0:  # byte j holds codes j and j + 16, each plus 8
        low, high = (codes + 8).chunk(2, -1)
        codes = low | high << 4
    return torch.cat([scale.flatten().view(torch.uint8).view(*scale.shape, 2), codes], -1)
