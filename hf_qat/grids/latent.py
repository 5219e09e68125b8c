"""What a layer holds while it trains: a latent float weight, and the grid that it is rounded to.

A frozen weight is held in one byte (LR-QAT, Bondarenko et al. 2024). The byte's high bits are the code.
Its low bits say where between two codes the weight lay, so that a small update moves those near an edge.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_qat.grids.grid import Grid, GridParams
from hf_qat.grids.levels import Levels, TableLevels, look_up
from hf_qat.grids.quantize import Scales, grouped, positions, quantize

LARGEST_RANK = 256
BASES = {
    "scale": "base_scale",
    "zero_point": "zero_point",
    "sub_scale": "sub_scale",
    "minimum": "base_minimum",
    "sub_minimum": "sub_minimum",
}
"""What `LatentState` calls the calibrated value of each of a grid's parameters."""
GAINS = {"scale": "scale_log_gain", "minimum": "minimum_log_gain"}
"""What `LatentState` calls the logarithm of the learned factor on a parameter."""


class LatentState(NamedTuple):
    """A layer's tensors, under their names in a checkpoint. All but the last have a row for each output."""

    weight: Tensor
    """`[..., out, in]`, in float or from `compact`."""
    scale_log_gain: Tensor | None
    minimum_log_gain: Tensor | None
    base_scale: Tensor
    zero_point: Tensor | None
    sub_scale: Tensor | None
    base_minimum: Tensor | None
    sub_minimum: Tensor | None
    lora_b: Tensor | None
    lora_a: Tensor | None
    """`[rank, in]`, or `[layers, rank, in]` in a `joined` state."""

    @classmethod
    def of(cls, tensors: Mapping[str, Any]) -> "LatentState":
        return cls._make(map(tensors.get, cls._fields))

    @classmethod
    def joined(cls, states: Sequence["LatentState"]) -> "LatentState":
        """The rows of layers that have one shape and grid, as those of a single layer."""
        *by_rows, lora_a = zip(*states, strict=True)
        joined: list[Any] = [None if parts[0] is None else torch.cat(parts) for parts in by_rows]
        return cls._make([*joined, None if lora_a[0] is None else torch.stack(lora_a)])

    @property
    def frozen(self) -> GridParams:
        """The parameters that the codes come from."""
        return GridParams(
            self.base_scale, self.zero_point, self.sub_scale, self.base_minimum, self.sub_minimum
        )

    def learned(self, grid: Grid) -> GridParams:
        """The parameters that the values come from, and that are saved."""
        return grid.with_gains(self.frozen, self.scale_log_gain, self.minimum_log_gain)

    def latent(self, grid: Grid) -> Tensor:
        """weight + lora_b @ lora_a in fp32: what is rounded."""
        lora_a, lora_b = self.lora_a, self.lora_b
        is_compact = self.weight.dtype == torch.int8
        weight = expand(self.weight, grid.rounding_scales(self.frozen)) if is_compact else self.weight.float()
        if lora_a is None or lora_b is None:
            return weight
        if lora_a.ndim == 3:
            return _update(lora_a, lora_b.unflatten(0, (len(lora_a), -1))).flatten(0, 1).add(weight)
        # The update takes the weight's order in memory: adding across orders is many times slower.
        is_transposed = weight.ndim == 2 and not weight.is_contiguous()
        return (_update(lora_b.T, lora_a.T).T if is_transposed else _update(lora_a, lora_b)).add_(weight)


def compact(weight: Tensor, grid: Grid, params: GridParams) -> Tensor:
    """An int8 base with the same codes as `weight`."""
    places, scales = _places(grid.levels), grid.rounding_scales(params)
    codes = quantize(weight, scales)
    place = positions(weight, scales).sub_(codes).add_(0.5).mul_(places).clamp_(0, places - 1).to(torch.int8)
    return place.add_(codes, alpha=places)


def expand(base: Tensor, scales: Scales) -> Tensor:
    """The fp32 weights at the places that `compact` kept."""
    return weights_of(
        grouped(base, scales.step.shape[-1]), scales.map(lambda each: each.unsqueeze(-1))
    ).flatten(-2)


def weights_of(base: Tensor, scales: Scales) -> Tensor:
    """`expand`, for `scales` that broadcast against the base."""
    levels, places = scales.levels, _places(scales.levels)

    def in_steps(values: Tensor) -> Tensor:
        found = values.float().div_(places).sub_(0.5 - 0.5 / places)
        return levels.value(found if scales.zero is None else found.sub_(scales.zero))

    if not isinstance(levels, TableLevels) or torch.compiler.is_compiling():
        return scales.from_steps(in_steps(base))
    # Interpolating between levels is slow, so it is done once for each value of a byte.
    every_byte = torch.arange(256, dtype=torch.uint8, device=base.device).view(torch.int8)
    return scales.from_steps(look_up(in_steps(every_byte), base.view(torch.uint8).int()))


def levels_of(base: Tensor, scales: Scales) -> Tensor:
    """The level of each code in a base from `compact`. `scales` must broadcast against it."""
    codes = base.float().mul_(1 / _places(scales.levels)).floor_()
    return scales.levels.of_codes(codes if scales.zero is None else codes.sub_(scales.zero))


def _places(levels: Levels) -> int:
    """How many values of a byte fall to each code."""
    return 128 // max(-levels.min_code, levels.max_code + 1)


def _update(lora_a: Tensor, lora_b: Tensor) -> Tensor:
    """A product that is the same number on every device, in every precision mode and for any subset of rows.

    Otherwise a weight on the edge between two codes would get one in training and the other in the file.
    """
    with torch.autocast(lora_a.device.type, enabled=False):
        return _coarse(lora_b, lora_b.detach().abs().amax(-1, keepdim=True)) @ _coarse(
            lora_a, lora_a.detach().abs().amax(-2, keepdim=True)
        )


def _coarse(factor: Tensor, largest: Tensor) -> Tensor:
    """Whole multiples, up to 256, of a power of two. LARGEST_RANK products of those sum exactly in fp32."""
    # The power of two below each, from its exponent's bits: MPS has no frexp, and CUDA's pow is not exact.
    unit = (largest.float().clamp_min(2.0**-40).view(torch.int32) & 0x7F800000).view(torch.float32) * 2.0**-7
    return (factor.detach() / unit).round() * unit + (factor - factor.detach())
