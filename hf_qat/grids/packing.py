"""Codes as a dense stream of bits in int32 words, lowest bits first: the compressed-tensors layout."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad


def packed_width(width: int, bits: int) -> int:
    return math.ceil(width * bits / 32)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Signed codes `[..., width]` to int32 `[..., packed_width]`. Each is stored plus 2^(bits-1)."""
    width = codes.shape[-1]
    per_run, run_bytes, dtype = _run(bits)
    unsigned = pad((codes.to(torch.int16) + (1 << (bits - 1))).to(dtype), (0, -width % 32))
    runs = (unsigned.unflatten(-1, (-1, per_run)) << _shifts(per_run, bits, unsigned)).sum(-1, dtype=dtype)
    stream = (runs.unsqueeze(-1) >> _shifts(run_bytes, 8, runs)).to(torch.uint8).flatten(-2)
    return stream.contiguous().view(torch.int32)[..., : packed_width(width, bits)].contiguous()


def unpack(packed: Tensor, bits: int, width: int) -> Tensor:
    """The int8 codes of packed words: the inverse of `pack`."""
    per_run, run_bytes, dtype = _run(bits)
    runs = packed.flatten().contiguous().view(torch.uint8).view(*packed.shape[:-1], 4 * packed.shape[-1])
    if run_bytes > 1:
        stream = pad(runs, (0, -runs.shape[-1] % run_bytes)).unflatten(-1, (-1, run_bytes)).to(dtype)
        runs = (stream << _shifts(run_bytes, 8, stream)).sum(-1, dtype=dtype)
    mask = (1 << bits) - 1
    unsigned = torch.stack([(runs >> (bits * place)) & mask for place in range(per_run)], -1).flatten(-2)
    # The subtraction wraps around in uint8, which is two's complement once viewed as int8.
    return (unsigned[..., :width].to(torch.uint8) - (1 << (bits - 1))).view(torch.int8)


def _run(bits: int) -> tuple[int, int, torch.dtype]:
    """The shortest run of codes that fills whole bytes: its codes, its bytes and a dtype that holds it."""
    run_bits = math.lcm(bits, 8)
    dtype = torch.uint8 if run_bits == 8 else torch.int32 if run_bits < 32 else torch.int64
    return run_bits // bits, run_bits // 8, dtype


def _shifts(count: int, bits: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device) * bits
