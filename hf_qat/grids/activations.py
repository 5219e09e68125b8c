"""The INT8 grid of a layer's inputs: symmetric, with a scale for each token or one for all."""

import torch
from torch import Tensor

from hf_qat.grids.grid import PER_TENSOR
from hf_qat.grids.integer import scale_spec

DYNAMIC, STATIC = "int8", "int8-static"
HALF_RANGE = 127.5
"""The steps between zero and the end of a static range."""
DYNAMIC_V1 = "int8-v1"
"""What "int8" means in files of format version 1: a token's peak is 127.5 steps, where vLLM takes 127."""


def static_scale(input_range: Tensor) -> Tensor:
    """The scale that is saved for inputs whose largest unclipped size is `input_range`."""
    return scale_spec(PER_TENSOR).round(input_range / HALF_RANGE)


def round_inputs(inputs: Tensor, scale: Tensor | None, activations: str | None) -> tuple[Tensor, Tensor]:
    """The codes, in fp32, and their scale. Without a static `scale`, each token gets its own."""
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
    """Rounds inputs, with a straight-through gradient. Without a static `scale`, each token gets its own."""
    passed = inputs if scale is None else inputs.clamp(-128.5 * scale.to(inputs), 127.5 * scale.to(inputs))
    codes, scale = round_inputs(inputs, scale, activations)
    rounded = codes.mul_(scale).to(inputs.dtype)
    return rounded + (passed - passed.detach()) if torch.is_grad_enabled() else rounded
