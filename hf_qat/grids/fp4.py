"""The grids of E2M1 floats.

NVIDIA's NVFP4 has an E4M3 scale to 16 weights, and one fp32 scale to the tensor. The Open Compute Project's
MXFP4 has a power of two to 32 weights.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_qat.grids.grid import PER_TENSOR, Grid, GridParams, Spec
from hf_qat.grids.levels import TableLevels
from hf_qat.grids.search import signed_peaks

_SIZES = (0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEVELS = TableLevels((*(-size for size in reversed(_SIZES)), 0.0, *_SIZES))
_POWER_OF_TWO = Spec(32, torch.float8_e8m0fnu, 2.0**-40, 2.0**40)
_TENSOR_SCALE = Spec(PER_TENSOR, torch.float32, 2.0**-40, 2.0**40)
# Marlin can flush subnormal scales to zero, and misreads negative ones.
_BLOCK_SCALE = Spec(16, torch.float8_e4m3fn, 2.0**-6, 448)
_HEADROOM = 4
"""Calibration moves the weights after the tensor's scale is set, and the search tries wider scales."""
_PEAK_LEVELS = (7.0, 6.5, 5.5, 5.0, 4.5, 4.0)
"""Where the search tries a group's largest weight beside 6. At 4, the wide gap below 6 goes unused."""


@dataclass(frozen=True)
class NVFP4Grid(Grid):
    """No scale is learned: one of 8 bits is too coarse, so the search alone sets it."""

    name = "nvfp4"
    bits, group_size = 4, _BLOCK_SCALE.block
    levels = _LEVELS
    specs = {"scale": _TENSOR_SCALE, "sub_scale": _BLOCK_SCALE}  # noqa: RUF012
    nearby_changes = tuple(2 ** (eighths / 8) for eighths in sorted(range(-5, 6), key=abs))

    def fit_shared(self, weights: Iterable[Tensor]) -> Tensor:
        """A power of two, so that every weight is exact in bf16, which stock loaders expand them to."""
        peak = torch.stack([end.abs().float() for weight in weights for end in weight.aminmax()]).max()
        least = _TENSOR_SCALE.round(peak * (_HEADROOM / _SIZES[-1] / _BLOCK_SCALE.highest))
        return next_power_of_two(least)

    def round_to_nearest(self, weight: Tensor, shared: Tensor | None = None) -> GridParams:
        shared = self.fit_shared([weight]) if shared is None else shared
        scale = shared.to(weight.device).expand(*weight.shape[:-1], 1).clone()
        return GridParams(scale, sub_scale=_BLOCK_SCALE.round(_peaks(weight, self) / scale / _SIZES[-1]))

    def candidates(self, weight: Tensor, spanning: GridParams) -> Iterator[GridParams]:
        peaks = _peaks(weight, self) / spanning.scale
        return (spanning._replace(sub_scale=_BLOCK_SCALE.round(peaks / level)) for level in _PEAK_LEVELS)


@dataclass(frozen=True)
class MXFP4Grid(Grid):
    """No scale is learned: a power of two is too coarse, so the search alone sets it."""

    name = "mxfp4"
    bits, group_size = 4, _POWER_OF_TWO.block
    levels = _LEVELS
    specs = {"scale": _POWER_OF_TWO}  # noqa: RUF012
    has_coarse_scales = True

    def round_to_nearest(self, weight: Tensor, shared: Tensor | None = None) -> GridParams:
        """Puts each group's largest weight between 3.5 and 7: E8M0 rounds up from 1.5 times a power."""
        return GridParams(_POWER_OF_TWO.round(_peaks(weight, self) * (1.5 / 7)))

    def candidates(self, weight: Tensor, spanning: GridParams) -> Iterator[GridParams]:
        return (GridParams(_POWER_OF_TWO.round(spanning.scale / divisor)) for divisor in (2, 4))


def e2m1_bits(codes: Tensor) -> Tensor:
    """The four bits that every file gives an FP4 code: a sign, and the index of a size."""
    return (codes.abs() + 8 * (codes < 0)).byte()


def e2m1_values(bits: Tensor) -> Tensor:
    """The numbers that `e2m1_bits`, as int32, stand for."""
    sizes = torch.tensor((0, *_SIZES), device=bits.device)
    return torch.cat([sizes, -sizes])[bits]


def next_power_of_two(values: Tensor) -> Tensor:
    """Rounds positive fp32 values up, by a carry from the mantissa's bits. A power of two stays."""
    return ((values.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)


def _peaks(weight: Tensor, grid: Grid) -> Tensor:
    return signed_peaks(weight, grid.group_size).abs()
