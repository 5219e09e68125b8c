"""llama.cpp's K-quants with a minimum, such as Q4_K.

    weight = scale * sub_scale * level - minimum * sub_minimum

A super-block of 256 weights has an fp16 scale and minimum. Each of its groups multiplies them by small
unsigned integers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from hf_qat.grids.grid import Grid, GridParams, Spec
from hf_qat.grids.levels import UniformLevels
from hf_qat.grids.quantize import grouped

_FACTOR = Spec(256, torch.float16, 0, 65504, is_learned=True)
_SHARES = (1.04, 0.97, 0.9, 0.8)
"""Where the search puts each end of the levels, as a share of the group's extreme on that side."""


@dataclass(frozen=True)
class KQuantGrid(Grid):
    name: str
    bits: int
    group_size: int
    sub_bits: int
    """Of a sub-scale and of a sub-minimum."""

    def __post_init__(self) -> None:
        half = 1 << (self.bits - 1)
        sub = Spec(self.group_size, torch.uint8, 0, (1 << self.sub_bits) - 1)
        specs = {"scale": _FACTOR, "sub_scale": sub, "minimum": _FACTOR, "sub_minimum": sub}
        vars(self).update(levels=UniformLevels(-half, half - 1, shift=half), specs=specs)

    def round_to_nearest(self, weight: Tensor, shared: Tensor | None = None) -> GridParams:
        low, high = self.group_ranges(weight)
        blocks, largest = _FACTOR.blocks(weight.shape[-1]), self.specs["sub_scale"].highest
        scale, minimum = (
            _at_least(grouped(each, blocks).amax(-1) / largest) for each in (self._step(low, high), -low)
        )
        return self._spanning(low, high, scale, minimum)

    def candidates(self, weight: Tensor, spanning: GridParams) -> Iterator[GridParams]:
        low, high = self.group_ranges(weight)
        assert spanning.minimum is not None
        for low_share, high_share in product(_SHARES, repeat=2):
            yield self._spanning(low * low_share, high * high_share, spanning.scale, spanning.minimum)

    def _step(self, low: Tensor, high: Tensor) -> Tensor:
        return (high - low) / ((1 << self.bits) - 1)

    def _spanning(self, low: Tensor, high: Tensor, scale: Tensor, minimum: Tensor) -> GridParams:
        """The sub-scales and sub-minima whose levels run from about `low` to `high`."""

        def multiples(values: Tensor, unit: Tensor) -> Tensor:
            ratios = grouped(values, unit.shape[-1]) / unit.unsqueeze(-1)
            return self.specs["sub_scale"].round(ratios.nan_to_num_(0).flatten(-2))

        # With a sub-scale of zero, no weight of a faint group could ever learn.
        sub_scale = multiples(self._step(low, high), scale).clamp_min_(1)
        return GridParams(scale, None, sub_scale, minimum, multiples(-low, minimum))


def _at_least(values: Tensor) -> Tensor:
    """Rounds up to fp16. Small factors are subnormal, and rounding those down would clip many weights."""
    nearest = _FACTOR.round(values)
    return nearest.where(nearest >= values, _FACTOR.round(nearest + 2.0**-24))
