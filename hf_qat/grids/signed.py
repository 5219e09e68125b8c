"""llama.cpp's types with one signed fp16 scale to 32 weights: Q4_0, Q5_0, Q8_0 and IQ4_NL.

Their levels reach further below zero than above, so the sign of a scale chooses between two mirrored sets.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_qat.grids.grid import Grid, GridParams, Spec
from hf_qat.grids.levels import Levels, TableLevels, ends
from hf_qat.grids.search import search_steps, signed_peaks

NON_LINEAR = TableLevels((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
"""The levels of IQ4_NL and IQ4_XS. They lie closer together near zero, where most weights are."""
_SCALE = Spec(32, torch.float16, -65504, 65504, is_learned=True)


def peak_levels(levels: Levels) -> list[float]:
    """Where the search tries a group's largest weight: around either end of the levels."""
    lowest, highest = ends(levels)
    reach = levels.spacing * (levels.reach / 8) ** 0.5
    beyond = [reach * each / 4 for each in range(-4, 7)]
    return [*(lowest - each for each in beyond), *(highest + each for each in beyond)]


def nearby_factors(levels: Levels) -> tuple[float, ...]:
    """On a step, with either sign. The more levels, the less it takes to give the weights other ones."""
    gap = 0.022 * (8 / levels.reach) ** 0.5
    mirrored = (-1 - 2 * gap * each for each in range(-3, 4))
    return *(1 + gap * each for each in sorted(range(-6, 7), key=abs)), *mirrored


@dataclass(frozen=True)
class SignedGrid(Grid):
    name: str
    bits: int
    levels: Levels
    group_size = _SCALE.block
    specs = {"scale": _SCALE}  # noqa: RUF012

    def __post_init__(self) -> None:
        if self.bits < 8:  # there the error is too small to be worth the time
            vars(self).update(nearby_changes=nearby_factors(self.levels))

    def round_to_nearest(self, weight: Tensor, shared: Tensor | None = None) -> GridParams:
        return GridParams(_SCALE.round_outwards(signed_peaks(weight, self.group_size) / ends(self.levels)[0]))

    def fit(self, weight: Tensor, importance: Tensor, shared: Tensor | None = None) -> GridParams:
        step, _ = search_steps(weight, importance, self.group_size, self.levels, peak_levels(self.levels))
        return self.best_of(
            weight, importance, self.round_to_nearest(weight), [GridParams(_SCALE.round(step))]
        )
