"""The INT8 grid of a layer's inputs: symmetric, with a scale for each token or one for all."""

import torch
from torch import Tensor

HALF_RANGE = 127.5
"""In steps. The convention is compressed-tensors', so that its readers round as training did."""


def token_scale(inputs: Tensor) -> Tensor:
    scale = inputs.detach().abs().amax(-1, keepdim=True).float() / HALF_RANGE
    return scale.where(scale > 0, 1)


def input_codes(inputs: Tensor, scale: Tensor) -> Tensor:
    """In fp32."""
    return (inputs.detach().float() / scale).round_().clamp_(-128, 127)


def fake_quantize_inputs(inputs: Tensor, scale: Tensor | None) -> Tensor:
    """None is a scale for each token. The gradient passes straight through to what is not clipped."""
    passed = inputs if scale is None else inputs.clamp(-128.5 * scale.to(inputs), 127.5 * scale.to(inputs))
    scale = token_scale(inputs) if scale is None else scale
    rounded = input_codes(inputs, scale).mul_(scale).to(inputs.dtype)
    return rounded + (passed - passed.detach()) if torch.is_grad_enabled() else rounded
