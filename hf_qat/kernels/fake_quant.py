"""`fake_quantize` in one pass over the weight each way. `grid.quantize` has its plain reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from hf_qat.grid.quantize import MAX_SCALE, MIN_SCALE, fake_quantize, learned_scale, to_levels
from hf_qat.grid.scheme import Scheme
from hf_qat.kernels import compiling
from hf_qat.kernels.device import computing_in

_SMALLEST_FUSED = 1 << 16
"""A weight below this size stays in the cache between passes, and is not worth a compilation."""


def fused_fake_quantize(
    weight: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    scheme: Scheme,
    step: Tensor,
    dtype: torch.dtype,
    known: Tensor | None = None,
) -> Tensor:
    """In `dtype`. If the result is `known` from an earlier call, only its gradient is set up."""
    if torch.compiler.is_compiling() or weight.ndim != 2 or not (known is not None or _pays(weight)):
        return fake_quantize(weight, scale, zero, scheme, step).to(dtype)
    return _Fused.apply(weight, scale, zero, scheme, step, dtype, known)


def can_project(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and _pays(weight) and not torch.compiler.is_compiling()


def quantized_linear(
    inputs: Tensor,
    weight: Tensor,
    log_gain: Tensor,
    zero: Tensor | None,
    scheme: Scheme,
    step: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """`project` for a weight that is rounded as it is. One node in the graph costs less than its several."""
    outputs = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), bias, scheme, weight, log_gain, zero, step)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _pays(weight: Tensor) -> bool:
    return weight.numel() >= _SMALLEST_FUSED and weight.device.type in compiling.FUSING_DEVICES


def _forward(
    weight: Tensor, scale: Tensor, zero: Tensor | None, step: Tensor, scheme: Scheme, dtype: torch.dtype
) -> Tensor:
    return (to_levels(weight, step, zero, scheme) * scale).to(dtype)


def _backward(
    weight: Tensor, scale: Tensor, zero: Tensor | None, step: Tensor, scheme: Scheme, grad: Tensor
) -> tuple[Tensor, Tensor]:
    levels = to_levels(weight, step, zero, scheme)
    is_inside = (weight / step).round() == levels
    return torch.where(is_inside, grad * (scale / step), 0), (levels * grad).sum(1)


def _both_ways(
    grad: Tensor,
    log_gain: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    step: Tensor,
    scheme: Scheme,
) -> tuple[Tensor, Tensor, Tensor]:
    """The quantized weight, and the gradients of `weight` and `log_gain`."""
    weight_grad, scale_grad = _backward(weight, scale, zero, step, scheme, grad)
    unrounded = (step * log_gain.exp()).squeeze(1)
    gain_grad = torch.where(unrounded == unrounded.clamp(MIN_SCALE, MAX_SCALE), scale_grad * unrounded, 0)
    return _forward(weight, scale, zero, step, scheme, grad.dtype), weight_grad, gain_grad


def _run(kernel: Callable[..., Any], weight: Tensor, *others: Any) -> Any:
    return compiling.run_fused(kernel, weight, *others) if _pays(weight) else kernel(weight, *others)


class _Groups:
    """Views with each group along dimension 1, in the order of memory. Conv1D's weight is transposed."""

    def __init__(self, weight: Tensor, scale: Tensor) -> None:
        self.is_transposed = not weight.is_contiguous() and weight.T.is_contiguous()
        self._rows, self._groups = scale.shape

    def split(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        if self.is_transposed:
            return tensor.T.contiguous().view(self._groups, -1, self._rows).detach()
        return tensor.contiguous().view(self._rows * self._groups, -1).detach()

    def join(self, tensor: Tensor) -> Tensor:
        return tensor.view(-1, self._rows).T if self.is_transposed else tensor.view(self._rows, -1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        scale: Tensor,
        zero: Tensor | None,
        scheme: Scheme,
        step: Tensor,
        dtype: torch.dtype,
        known: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(weight, scale, zero, step)
        ctx.scheme, groups = scheme, _Groups(weight, scale)
        if known is not None:
            return known.detach()
        return groups.join(_run(_forward, *map(groups.split, (weight, scale, zero, step)), scheme, dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        groups = _Groups(*saved[:2])
        grads = _run(_backward, *map(groups.split, saved), ctx.scheme, groups.split(grad))
        return *map(groups.join, grads), None, None, None, None, None


class _Linear(torch.autograd.Function):
    """Quantizes again in the backward pass, so that no copy of the weight is kept for it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, scheme: Scheme, *state: Any) -> Tensor:
        weight, log_gain, zero, step = state
        ctx.scheme, ctx.groups = scheme, _Groups(weight, step)
        # Not inside the kernel, whose exp may differ in the last bit from the one that saving uses.
        scale = learned_scale(step, log_gain)
        grid = list(map(ctx.groups.split, (weight, scale, zero, step)))
        ctx.save_for_backward(inputs, ctx.groups.split(log_gain), *grid)
        quantized = compiling.run_fused(_forward, *grid, scheme, inputs.dtype)
        return linear(inputs, ctx.groups.join(quantized), bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *state = ctx.saved_tensors
        groups, (needs_input, needs_bias, *_) = ctx.groups, ctx.needs_input_grad
        with computing_in(torch.float32, grad.device):
            weight_grad = groups.split((inputs.T @ grad).T if groups.is_transposed else grad.T @ inputs)
            results = compiling.run_fused(_both_ways, weight_grad, *state, ctx.scheme)
            quantized, *grads = map(groups.join, results)
            input_grad = grad @ quantized if needs_input else None
        return input_grad, grad.sum(0) if needs_bias else None, None, *grads, None, None
