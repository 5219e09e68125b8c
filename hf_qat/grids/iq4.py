"""llama.cpp's IQ4_NL: 16 levels that lie closer together near zero, and a signed scale to 32 weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_qat.grids.grid import Grid, GridParams, Spec
from hf_qat.grids.levels import TableLevels

_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_SCALE = Spec(32, torch.float16, -65504, 65504, is_learned=True)
_SHARES = (0.8, 0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.15)
"""Where the search puts the outermost level, as a share of the group's largest weight."""


@dataclass(frozen=True)
class NonLinearGrid(Grid):
    """The levels are not symmetric, so the sign of a scale chooses between two mirrored sets."""

    name = "iq4_nl"
    bits, group_size = 4, _SCALE.block
    levels = TableLevels(tuple(map(float, _LEVELS)))
    specs = {"scale": _SCALE}  # noqa: RUF012

    def round_to_nearest(self, weight: Tensor, shared: Tensor | None = None) -> GridParams:
        return GridParams(_SCALE.round(self._peaks(weight) / _LEVELS[0]))

    def candidates(self, weight: Tensor, spanning: GridParams) -> Iterator[GridParams]:
        peaks = self._peaks(weight)
        for outermost in _LEVELS[0], _LEVELS[-1]:
            for share in _SHARES:
                yield GridParams(_SCALE.round(peaks * (share / outermost)))

    def _peaks(self, weight: Tensor) -> Tensor:
        """Each group's weight of the largest size, with its sign."""
        low, high = self.group_ranges(weight)
        return high.where(high > -low, low)
