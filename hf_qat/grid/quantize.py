"""The grid's arithmetic. Training, packing and kernels all call it.

Weights are `[..., out, in]`; scales and zero points are `[..., out, groups]`. A symmetric grid has no zero.
"""

from typing import Any

import torch
from torch import Tensor

from hf_qat.grid.scheme import Scheme
from hf_qat.grids.scheme import QuantizedWeight  # noqa: F401

# Inside this range every bf16 number is an fp16 number too, so formats of either kind hold our scales.
MIN_SCALE = 2.0**-17
MAX_SCALE = 4096.0


def grouped(weight: Tensor, groups: int) -> Tensor:
    """A `[..., out, groups, group_size]` view."""
    return weight.unflatten(-1, (groups, -1))


def round_through(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The values that `dtype` would hold, in their own dtype, with an unrounded gradient."""
    return _RoundThrough.apply(values, dtype) if values.requires_grad else _rounded(values, dtype)


def round_scale(scale: Tensor) -> Tensor:
    """The nearest scale that can be saved."""
    return round_through(scale.clamp(MIN_SCALE, MAX_SCALE), torch.bfloat16)


def learned_scale(base_scale: Tensor, log_gain: Tensor) -> Tensor:
    """A scale is learned as a factor on its calibrated value: it stays positive, and one rate suits all."""
    return round_scale(base_scale * log_gain.exp())


def quantize(weight: Tensor, scale: Tensor, zero: Tensor | None, scheme: Scheme) -> Tensor:
    """The int8 code nearest to each weight."""
    levels = _grouped_levels(weight, scale, zero, scheme)
    codes = levels if zero is None else levels.add_(zero.unsqueeze(-1))
    return codes.flatten(-2).to(torch.int8)


def dequantize(codes: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """The weights that the codes stand for. They are exact in fp32."""
    return from_codes(codes.to(torch.float32, copy=True), scale, zero)


def from_codes(codes: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """`dequantize` in place, for codes in a float dtype."""
    levels = grouped(codes, scale.shape[-1])
    if zero is not None:
        levels.sub_(zero.unsqueeze(-1))
    levels.mul_(scale.unsqueeze(-1))
    return codes


def to_levels(values: Tensor, step: Tensor, zero: Tensor | None, scheme: Scheme) -> Tensor:
    """code - zero, as floats, for values that each have a step and a zero of their own."""
    steps = (values / step).round_()
    if zero is None:
        return steps.clamp_(scheme.min_code, scheme.max_code)
    return steps.clamp_(scheme.min_code - zero.float(), scheme.max_code - zero.float())


def nearest_level(values: Tensor, scale: Tensor, zero: Tensor | None, scheme: Scheme) -> Tensor:
    """Each value on the grid of its own scale and zero."""
    return to_levels(values, scale, zero, scheme).mul_(scale)


def fake_quantize(
    weight: Tensor, scale: Tensor, zero: Tensor | None, scheme: Scheme, step: Tensor | None = None
) -> Tensor:
    """`dequantize(quantize(weight, step), scale)`, differentiable in `weight` and `scale`.

    Rounding passes the gradient straight through to the weights that are not clipped. The scale gets the
    exact gradient at fixed codes. `step` defaults to `scale`; holding it still while the scale is learned
    keeps the calibrated codes in place.
    """
    return _FakeQuantize.apply(weight, scale, zero, scheme, scale.detach() if step is None else step)


def to_steps(weight: Tensor, scale: Tensor) -> Tensor:
    """The unrounded `code - zero` of each weight, as `[..., out, groups, group_size]`."""
    return grouped(weight.float(), scale.shape[-1]) / scale.unsqueeze(-1)


def step_limits(zero: Tensor | None, scheme: Scheme) -> tuple[Any, Any]:
    """The bounds within which steps round to a code of the scheme."""
    shift = 0 if zero is None else zero.unsqueeze(-1)
    return scheme.min_code - 0.49 - shift, scheme.max_code + 0.49 - shift


def from_steps(steps: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The weight for steps within their limits. Its gradient reaches them up to a positive factor."""
    return _FromSteps.apply(steps, scale, dtype)


def _grouped_levels(weight: Tensor, step: Tensor, zero: Tensor | None, scheme: Scheme) -> Tensor:
    zero = None if zero is None else zero.unsqueeze(-1)
    return to_levels(grouped(weight.float(), step.shape[-1]), step.unsqueeze(-1), zero, scheme)


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).to(values.dtype, copy=True)


class _RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, dtype: torch.dtype) -> Tensor:
        return _rounded(values, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _FromSteps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.levels = steps.round().to(dtype)
        return (ctx.levels * scale.to(dtype).unsqueeze(-1)).flatten(-2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grad = grad.contiguous().view_as(ctx.levels)
        return grad.float(), (grad * ctx.levels).sum(-1).float(), None


class _FakeQuantize(torch.autograd.Function):
    """Works out the codes again in the backward pass, so that no mask or codes are kept for it."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, scale: Tensor, zero: Tensor | None, scheme: Scheme, step: Tensor
    ) -> Tensor:
        ctx.save_for_backward(weight, scale, zero, step)
        ctx.scheme = scheme
        return _grouped_levels(weight, step, zero, scheme).mul_(scale.unsqueeze(-1)).flatten(-2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale, zero, step = ctx.saved_tensors
        grad = grouped(grad, scale.shape[-1])
        levels = _grouped_levels(weight, step, zero, ctx.scheme)
        weight_grad = scale_grad = None
        if ctx.needs_input_grad[0]:
            is_inside = to_steps(weight, step).round_().eq_(levels)
            weight_grad = is_inside.mul_(grad).mul_((scale / step).unsqueeze(-1)).flatten(-2)
        if ctx.needs_input_grad[1]:
            scale_grad = levels.mul_(grad).sum(-1)
        return weight_grad, scale_grad, None, None, None
