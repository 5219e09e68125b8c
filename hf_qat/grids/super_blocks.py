"""llama.cpp's types with signed scales on two levels: Q3_K, Q6_K and IQ4_XS.

    weight = scale * sub_scale * level

A super-block of 256 weights has an fp16 scale. Each of its groups multiplies that by a small signed integer.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_qat.grids.grid import Grid, GridParams, Spec
from hf_qat.grids.levels import Levels, ends, integers
from hf_qat.grids.search import multiples, search_steps, signed_peaks
from hf_qat.grids.signed import nearby_factors, peak_levels

_SCALE = Spec(256, torch.float16, -65504, 65504, is_learned=True)


@dataclass(frozen=True)
class SuperBlockGrid(Grid):
    name: str
    bits: int
    levels: Levels
    group_size: int
    sub_bits: int
    """Of a sub-scale."""

    def __post_init__(self) -> None:
        subs = integers(self.sub_bits)
        sub_scale = Spec(self.group_size, torch.int8, subs.min_code, subs.max_code)
        vars(self).update(
            specs={"scale": _SCALE, "sub_scale": sub_scale}, nearby_changes=nearby_factors(self.levels)
        )

    def round_to_nearest(self, weight: Tensor, shared: Tensor | None = None) -> GridParams:
        step = signed_peaks(weight, self.group_size) / ends(self.levels)[0]
        peaks = signed_peaks(step, _SCALE.block // self.group_size)
        return self._params(step, _SCALE.round_outwards(peaks / self.specs["sub_scale"].lowest))

    def candidates(self, weight: Tensor, spanning: GridParams) -> Iterator[GridParams]:
        assert spanning.sub_scale is not None
        for change in -1, 1:
            yield spanning._replace(sub_scale=self.specs["sub_scale"].round(spanning.sub_scale + change))

    def fit(self, weight: Tensor, importance: Tensor, shared: Tensor | None = None) -> GridParams:
        """Finds each group's free step, then the scale whose multiples suit those, then the multiples."""
        step, cost = search_steps(weight, importance, self.group_size, self.levels, peak_levels(self.levels))
        subs = integers(self.sub_bits)
        trials = [subs.min_code + each / 3 for each in range(-2, 18)]
        scale, _ = search_steps(step, cost, _SCALE.block // self.group_size, subs, trials)
        found = self._params(step, _SCALE.round_outwards(scale))
        found = self.best_of(weight, importance, found, self.candidates(weight, found))
        return self.best_of(weight, importance, self.round_to_nearest(weight), [found], _SCALE.block)

    def _params(self, step: Tensor, scale: Tensor) -> GridParams:
        ratios = multiples(step, scale)
        # With a sub-scale of zero, no weight of a faint group could ever learn.
        sub_scale = self.specs["sub_scale"].round(ratios.abs().clamp_min_(1).copysign_(ratios))
        return GridParams(scale, sub_scale=sub_scale)
