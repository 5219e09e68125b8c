"""The grids of a layer's inputs: symmetric INT8, with a scale for each token or one for all, and FP4."""

import torch
from torch import Tensor

from hf_qat.grids.fp4 import next_power_of_two
from hf_qat.grids.grid import PER_TENSOR
from hf_qat.grids.integer import scale_spec
from hf_qat.grids.quantize import grouped

DYNAMIC, STATIC, FP4 = "int8", "int8-static", "fp4"
HALF_RANGE = 127.5
"""The steps between zero and the end of a static range."""
DYNAMIC_V1 = "int8-v1"
"""What "int8" means in files of format version 1: a token's peak is 127.5 steps, where vLLM takes 127."""
_LARGEST_E2M1, _LARGEST_E4M3 = 6, 448
_NVFP4_RANGE = _LARGEST_E2M1 * _LARGEST_E4M3 / 2
"""In tensor scales. Inputs twice as large as any that were observed still fit."""
_EXPONENT_BITS = 0x7F800000


def static_scale(input_range: Tensor, activations: str | None) -> Tensor:
    """The scale that is saved for inputs whose observed range is `input_range`.

    NVFP4's is a power of two, so that rounded inputs are exact in bf16, and a new range seldom changes them.
    """
    if activations == FP4:
        return next_power_of_two(input_range / _NVFP4_RANGE)
    return scale_spec(PER_TENSOR).round(input_range / HALF_RANGE)


def static_range(scale: Tensor, activations: str | None) -> Tensor:
    """A range from which `static_scale` gives this scale."""
    return scale * (_NVFP4_RANGE if activations == FP4 else HALF_RANGE)


def round_inputs(inputs: Tensor, scale: Tensor | None, activations: str | None) -> tuple[Tensor, Tensor]:
    """The INT8 codes, in fp32, and their scale. Without a static `scale`, each token gets its own."""
    values = inputs.detach().float()
    if scale is None:
        peak = values.abs().amax(-1, keepdim=True)
        peak = peak.where(peak > 1e-30, 1)
        if activations != DYNAMIC_V1:
            # In the order of vLLM's kernel, since 16-bit inputs often lie halfway between two codes.
            steps = torch.full_like(peak, 127)
            return (values * (steps / peak)).round_(), peak / steps
        scale = peak / HALF_RANGE
    return (values / scale).round_().clamp_(-128, 127), scale


def fake_quantize_inputs(inputs: Tensor, scale: Tensor | None, activations: str | None = DYNAMIC) -> Tensor:
    """Rounds inputs, with a straight-through gradient.

    Without a static `scale`, INT8 has one for each token, and FP4 is MXFP4. With one, FP4 is NVFP4.
    """
    passed = inputs
    if activations == FP4:
        rounded = _nearest_fp4(inputs.detach().float(), scale).to(inputs.dtype)
    else:
        if scale is not None:
            passed = inputs.clamp(-128.5 * scale.to(inputs), 127.5 * scale.to(inputs))
        codes, scale = round_inputs(inputs, scale, activations)
        rounded = codes.mul_(scale).to(inputs.dtype)
    return rounded + (passed - passed.detach()) if torch.is_grad_enabled() else rounded


def fake_quantize_blocks(inputs: Tensor, block_size: int) -> Tensor:
    """Rounds inputs as llama.cpp's kernels do: to INT8, with a scale for each block."""
    return fake_quantize_inputs(inputs.unflatten(-1, (-1, block_size)), None).flatten(-2)


def _nearest_fp4(values: Tensor, tensor_scale: Tensor | None) -> Tensor:
    """As vLLM's kernels round inputs: each block's scale follows from its largest size alone."""
    blocks = grouped(values, values.shape[-1] // (32 if tensor_scale is None else 16))
    spanning = blocks.abs().amax(-1, keepdim=True) * (1 / _LARGEST_E2M1)
    if tensor_scale is None:
        step = next_power_of_two(spanning)
    else:
        block_scale = (spanning / tensor_scale).clamp_max_(_LARGEST_E4M3).to(torch.float8_e4m3fn)
        step = block_scale.float() * tensor_scale
    levels = (blocks * step.reciprocal().where(step > 0, 0)).clamp_(-_LARGEST_E2M1, _LARGEST_E2M1)
    # E2M1 has two levels to an octave, and goes on evenly below 1. `round_` sends ties to the even code.
    gaps = (levels.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_min_(1).mul_(0.5)
    return levels.div_(gaps).round_().mul_(gaps).mul_(step).flatten(-2)
