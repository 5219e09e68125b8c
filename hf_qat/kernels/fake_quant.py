"""`fake_quantize` in one pass over the weight each way. `grids.quantize` has its plain reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from hf_qat.grids.latent import expand, levels_of, weights_of
from hf_qat.grids.levels import Levels
from hf_qat.grids.quantize import Scales, fake_quantize
from hf_qat.kernels import compiling
from hf_qat.kernels.device import computing_in


def fused_fake_quantize(
    weight: Tensor, learned: Scales, frozen: Scales, dtype: torch.dtype, known: Tensor | None = None
) -> Tensor:
    """`fake_quantize` in `dtype`. If the result is `known` already, only its gradient is set up.

    The weight may be a base from `compact`, whose codes then need no rounding.
    """
    if torch.compiler.is_compiling() or weight.ndim != 2 or not (known is not None or _pays(weight)):
        latent = expand(weight, frozen) if weight.dtype == torch.int8 else weight
        return fake_quantize(latent, learned, frozen).to(dtype)
    return _Fused.apply(dtype, known, frozen.levels, weight, learned.step, learned.offset, *frozen[1:])


def fused_expand(base: Tensor, frozen: Scales) -> Tensor:
    """`expand` in one pass."""
    if torch.compiler.is_compiling() or base.ndim != 2 or not _pays(base):
        return expand(base, frozen)
    groups = _Groups(base, frozen.step)
    return groups.join(
        compiling.run_fused(_expanded, *map(groups.split, (base, *frozen[1:])), levels=frozen.levels)
    )


def can_project(weight: Tensor) -> bool:
    """Whether `quantized_linear` takes this latent weight."""
    return weight.dtype == torch.float32 and _pays(weight) and not torch.compiler.is_compiling()


def quantized_linear(
    inputs: Tensor, weight: Tensor, learned: Scales, frozen: Scales, bias: Tensor | None
) -> Tensor:
    """A linear layer on the fake-quantized weight. It is quicker than `project`: it has one node."""
    tensors = weight, learned.step, learned.offset, *frozen[1:]
    outputs = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), bias, frozen.levels, *tensors)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _pays(weight: Tensor) -> bool:
    return weight.numel() >= compiling.SMALLEST_FUSED and weight.device.type in compiling.FUSING_DEVICES


def _expanded(base: Tensor, *fixed: Any, levels: Levels) -> Tensor:
    return weights_of(base, Scales(levels, *fixed))


def _level(weight: Tensor, frozen: Scales) -> Tensor:
    return levels_of(weight, frozen) if weight.dtype == torch.int8 else frozen.nearest_level(weight)


# The kernels take the weight, its learned step and offset, and the tensors of its frozen `Scales`.


def _forward(
    weight: Tensor, step: Tensor, offset: Tensor | None, *fixed: Any, levels: Levels, dtype: torch.dtype
) -> Tensor:
    return Scales(levels, step, offset).from_steps(_level(weight, Scales(levels, *fixed))).to(dtype)


def _backward(
    weight: Tensor, step: Tensor, offset: Tensor | None, *fixed: Any, levels: Levels, grad: Tensor
) -> tuple[Tensor | None, Tensor, Tensor | None]:
    frozen, grad = Scales(levels, *fixed), grad.float()
    level = _level(weight, frozen)
    weight_grad = None if weight.dtype == torch.int8 else frozen.weight_gradient(weight, level, step, grad)
    offset_grad = None if offset is None else -grad.sum(1)
    return weight_grad, (level * grad).sum(1), offset_grad


def _both_ways(*tensors: Any, levels: Levels, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The quantized weight, then the gradients."""
    quantized = _forward(*tensors, levels=levels, dtype=grad.dtype)
    return quantized, *_backward(*tensors, levels=levels, grad=grad)


def _run(kernel: Callable[..., Any], *tensors: Any, **others: Any) -> Any:
    return (
        compiling.run_fused(kernel, *tensors, **others) if _pays(tensors[0]) else kernel(*tensors, **others)
    )


class _Groups:
    """Views with each group along dimension 1, in the order of memory. Conv1D's weight is transposed."""

    def __init__(self, weight: Tensor, step: Tensor) -> None:
        self.is_transposed = not weight.is_contiguous() and weight.T.is_contiguous()
        self._rows, self._groups = step.shape

    def split(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        if self.is_transposed:
            return tensor.T.contiguous().view(self._groups, -1, self._rows).detach()
        return tensor.contiguous().view(self._rows * self._groups, -1).detach()

    def join(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        return tensor.view(-1, self._rows).T if self.is_transposed else tensor.view(self._rows, -1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, known: Tensor | None, levels: Levels, *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.levels, groups = levels, _Groups(*tensors[:2])
        if known is not None:
            return known.detach()
        return groups.join(_run(_forward, *map(groups.split, tensors), levels=levels, dtype=dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        groups = _Groups(*tensors[:2])
        grads = _run(_backward, *map(groups.split, tensors), levels=ctx.levels, grad=groups.split(grad))
        return None, None, None, *map(groups.join, grads), None, None, None


class _Linear(torch.autograd.Function):
    """Quantizes again in the backward pass, so that no copy of the weight is kept for it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, levels: Levels, *tensors: Any) -> Tensor:
        ctx.levels, ctx.groups = levels, _Groups(*tensors[:2])
        split = list(map(ctx.groups.split, tensors))
        ctx.save_for_backward(inputs, *split)
        quantized = compiling.run_fused(_forward, *split, levels=levels, dtype=inputs.dtype)
        return linear(inputs, ctx.groups.join(quantized), bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *split = ctx.saved_tensors
        groups, (needs_input, needs_bias, *_) = ctx.groups, ctx.needs_input_grad
        with computing_in(torch.float32, grad.device):
            weight_grad = groups.split((inputs.T @ grad).T if groups.is_transposed else grad.T @ inputs)
            results = compiling.run_fused(_both_ways, *split, levels=ctx.levels, grad=weight_grad)
            quantized, *grads = map(groups.join, results)
            input_grad = grad @ quantized if needs_input else None
        return input_grad, grad.sum(0) if needs_bias else None, None, *grads, None, None, None
