"""llama.cpp's K-quants with a minimum: Q2_K, Q4_K and Q5_K.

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
from hf_qat.grids.search import multiples, search_affine, search_steps

_FACTOR = Spec(256, torch.float16, 0, 65504, is_learned=True)
_MARGINS = (-0.4, -0.1, 0.2, 0.5, 0.9)
"""How many steps beyond the lowest and the highest level the search tries a group's extremes."""


@dataclass(frozen=True)
class KQuantGrid(Grid):
    name: str
    bits: int
    group_size: int
    sub_bits: int
    """Of a sub-scale and of a sub-minimum."""
    nearby_changes = tuple(product((0, -1, 1, -2, 2), repeat=2))
    """What is added to a sub-scale and to its sub-minimum."""

    def __post_init__(self) -> None:
        half = 1 << (self.bits - 1)
        sub = Spec(self.group_size, torch.uint8, 0, (1 << self.sub_bits) - 1)
        specs = {"scale": _FACTOR, "sub_scale": sub, "minimum": _FACTOR, "sub_minimum": sub}
        vars(self).update(levels=UniformLevels(-half, half - 1, shift=half), specs=specs)

    def round_to_nearest(self, weight: Tensor, shared: Tensor | None = None) -> GridParams:
        low, high = self.group_ranges(weight)
        step, blocks = (high - low) / ((1 << self.bits) - 1), _FACTOR.blocks(weight.shape[-1])
        scale, minimum = (
            _FACTOR.round_outwards(grouped(each, blocks).amax(-1) / self._sub.highest)
            for each in (step, -low)
        )
        sub_minimum = self._sub.round(multiples(-low, minimum))
        return GridParams(scale, None, self._sub_scale(step, scale), minimum, sub_minimum)

    def nearby(self, params: GridParams) -> GridParams:
        return self._changed(params, *params.scale.new_tensor(self.nearby_changes).T[..., None, None])

    def candidates(self, weight: Tensor, spanning: GridParams) -> Iterator[GridParams]:
        return (self._changed(spanning, *change) for change in product((-1, 0, 1), repeat=2) if any(change))

    def fit(self, weight: Tensor, importance: Tensor, shared: Tensor | None = None) -> GridParams:
        """Finds each group's free step and offset, then the factors that suit those, then the multiples."""
        free = search_affine(weight, importance, self.group_size, self.levels, product(_MARGINS, _MARGINS))
        scale = self._factor(free.step, free.step_cost)
        found = GridParams(scale, sub_scale=self._sub_scale(free.step, scale))
        offset = (free.offset + free.mean_level * (self.scales(found).step - free.step)).clamp_min_(0)
        minimum = self._factor(offset, free.offset_cost)
        found = found._replace(minimum=minimum, sub_minimum=self._sub.round(multiples(offset, minimum)))
        found = self.best_of(weight, importance, found, self.candidates(weight, found))
        return self.best_of(weight, importance, self.round_to_nearest(weight), [found], _FACTOR.block)

    @property
    def _sub(self) -> Spec:
        return self.specs["sub_scale"]

    def _changed(self, params: GridParams, scale_by: Tensor | int, minimum_by: Tensor | int) -> GridParams:
        assert params.sub_scale is not None and params.sub_minimum is not None
        return params._replace(
            sub_scale=self._sub.round(params.sub_scale + scale_by).clamp_min_(1),
            sub_minimum=self._sub.round(params.sub_minimum + minimum_by),
        )

    def _factor(self, wanted: Tensor, cost: Tensor) -> Tensor:
        """For each super-block, the factor whose multiples come closest to what its groups want."""
        subs = UniformLevels(0, int(self._sub.highest))
        trials = [subs.max_code - each / 4 for each in range(-4, 16)]
        factor, _ = search_steps(wanted, cost, _FACTOR.block // self.group_size, subs, trials)
        return _FACTOR.round_outwards(factor)

    def _sub_scale(self, step: Tensor, scale: Tensor) -> Tensor:
        """With a sub-scale of zero, no weight of a faint group could ever learn."""
        return self._sub.round(multiples(step, scale)).clamp_min_(1)
