"""Rounding and its straight-through gradient, written once for every grid.

    weight = step * level[code - zero] - offset

Weights are `[..., out, in]`. A group is a run of inputs of one row, and has one step, offset and zero.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_qat.grids.levels import Levels


class Scales(NamedTuple):
    """The `[..., out, groups]` numbers that place a grid's levels. Few grids have an offset or a zero.

    The methods take values that broadcast against those, as `by_group` gives them.
    """

    levels: Levels
    step: Tensor
    offset: Tensor | None = None
    zero: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Scales":
        offset, zero = (None if each is None else change(each) for each in (self.offset, self.zero))
        return Scales(self.levels, change(self.step), offset, zero)

    def by_group(self, weight: Tensor) -> tuple[Tensor, "Scales"]:
        """The weight in fp32 as `[..., out, groups, group_size]`, and these scales to match."""
        return grouped(weight.float(), self.step.shape[-1]), self.map(lambda each: each.unsqueeze(-1))

    def in_steps(self, weight: Tensor) -> Tensor:
        """The weight on the scale of the levels, unrounded."""
        return weight / self.step if self.offset is None else (weight + self.offset).div_(self.step)

    def from_steps(self, steps: Tensor) -> Tensor:
        """The inverse of `in_steps`, in place."""
        steps.mul_(self.step)
        return steps if self.offset is None else steps.sub_(self.offset)

    def nearest_level(self, weight: Tensor) -> Tensor:
        return self.levels.nearest(self.in_steps(weight), self.zero)

    def nearest_weight(self, weight: Tensor) -> Tensor:
        return self.from_steps(self.nearest_level(weight))

    def weight_gradient(self, weight: Tensor, level: Tensor, learned_step: Tensor, grad: Tensor) -> Tensor:
        """The straight-through estimator, for a weight that was rounded to `level` and then rescaled."""
        return self.levels.is_inside(self.in_steps(weight), level).mul_(grad).mul_(learned_step / self.step)


def grouped(weight: Tensor, groups: int) -> Tensor:
    """A `[..., out, groups, group_size]` view."""
    return weight.unflatten(-1, (groups, -1))


def quantize(weight: Tensor, scales: Scales) -> Tensor:
    """The int8 code nearest to each weight."""
    weight, scales = scales.by_group(weight)
    return _positions_of(scales.nearest_level(weight), scales).to(torch.int8)


def positions(weight: Tensor, scales: Scales) -> Tensor:
    """The codes before they are rounded and clipped."""
    weight, scales = scales.by_group(weight)
    return _positions_of(scales.in_steps(weight), scales)


def dequantize(codes: Tensor, scales: Scales) -> Tensor:
    """The fp32 weights that the codes stand for, as every format's own decoder gives them."""
    return from_positions(codes.to(torch.float32, copy=True), scales)


def from_positions(positions: Tensor, scales: Scales) -> Tensor:
    """The inverse of `positions`, in place."""
    view, scales = grouped(positions, scales.step.shape[-1]), scales.map(lambda each: each.unsqueeze(-1))
    scales.from_steps(scales.levels.value(view if scales.zero is None else view.sub_(scales.zero)))
    return positions


def fake_quantize(weight: Tensor, learned: Scales, frozen: Scales) -> Tensor:
    """`dequantize(quantize(weight, frozen), learned)`, differentiable in `weight` and `learned`.

    Rounding passes the gradient straight through to the weights that are not clipped. Steps and offsets get
    the exact gradient at fixed codes. Since the codes come from frozen scales, learning the scales leaves the
    calibrated codes in place.
    """
    return _FakeQuantize.apply(weight, learned.step, learned.offset, *frozen)


def _positions_of(steps: Tensor, scales: Scales) -> Tensor:
    found = scales.levels.position(steps)
    return (found if scales.zero is None else found.add_(scales.zero)).flatten(-2)


class _FakeQuantize(torch.autograd.Function):
    """Works out the codes again in the backward pass, so that no mask or codes are kept for it."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, step: Tensor, offset: Tensor | None, levels: Levels, *fixed: Any
    ) -> Tensor:
        ctx.save_for_backward(weight, step, *fixed)
        ctx.levels = levels
        weight, frozen = Scales(levels, *fixed).by_group(weight)
        learned = Scales(levels, step, offset).map(lambda each: each.unsqueeze(-1))
        return learned.from_steps(frozen.nearest_level(weight)).flatten(-2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, step, *fixed = ctx.saved_tensors
        weight, frozen = Scales(ctx.levels, *fixed).by_group(weight)
        grad, level = grouped(grad, step.shape[-1]), frozen.nearest_level(weight)
        needs_weight, needs_step, needs_offset, *_ = ctx.needs_input_grad
        weight_grad = None
        if needs_weight:
            weight_grad = frozen.weight_gradient(weight, level, step.unsqueeze(-1), grad).flatten(-2)
        step_grad = level.mul_(grad).sum(-1) if needs_step else None
        return weight_grad, step_grad, -grad.sum(-1) if needs_offset else None, None, None, None, None
