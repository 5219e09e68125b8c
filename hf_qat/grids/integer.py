"""The integer grid of GPTQ, AWQ and compressed-tensors: weight = scale * (code - zero_point)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hf_qat.errors import QATError
from hf_qat.grids.grid import PER_CHANNEL, Grid, GridParams, Spec
from hf_qat.grids.levels import integers
from hf_qat.grids.quantize import Scales
from hf_qat.grids.signed import nearby_factors

BIT_WIDTHS = (2, 3, 4, 5, 6, 8)
# Inside this range every bf16 number is an fp16 number too, so formats of either kind hold our scales.
MIN_SCALE, MAX_SCALE = 2.0**-17, 4096.0
_CANDIDATES = 14
_NEARBY_GROUP_SIZES = (16, 32, 64)
"""The CUDA kernel holds a group under all its scales in registers."""
# Fewer levels make it pay to clip more of the range.
_NARROWEST_RANGE = {2: 0.35, 3: 0.5, 4: 0.65, 5: 0.8, 6: 0.9, 8: 0.98}
_WIDEST_RANGE = {2: 1.15, 3: 1.15, 4: 1.15, 5: 1.15, 6: 1.1, 8: 1.04}


def check_bits(bits: object, name: str = "bits") -> None:
    if type(bits) is not int or bits not in BIT_WIDTHS:
        raise QATError(f"{name}={bits!r} is not supported: use 2, 3, 4, 5, 6 or 8.")


def check_group_size(group_size: object, name: str = "group_size") -> None:
    if type(group_size) is not int or (group_size < 2 and group_size != PER_CHANNEL):
        raise QATError(
            f"{name}={group_size!r} cannot work: use a size such as 32, 64 or 128, -1 for per channel, "
            "or 'auto'."
        )


def scale_spec(block: int) -> Spec:
    """Of positive scales, which every runtime reads."""
    return Spec(block, torch.float16, MIN_SCALE, MAX_SCALE, is_learned=True, precision=torch.bfloat16)


class _SignedScaleSpec(Spec):
    """The values of `scale_spec`, and their negatives."""

    def round(self, values: Tensor) -> Tensor:
        sizes = scale_spec(self.block).round(values.abs())
        return sizes.where(values >= 0, -sizes)


@dataclass(frozen=True)
class IntegerGrid(Grid):
    """A symmetric one has no zero point, and one level more below zero than above.

    With `signed_scales`, each group can have that level on the side that needs it.
    """

    bits: int
    group_size: int
    symmetric: bool = True
    signed_scales: bool = False
    name = "int"

    def __post_init__(self) -> None:
        check_bits(self.bits)
        check_group_size(self.group_size)
        levels = integers(self.bits)
        specs = {"scale": scale_spec(self.group_size)}
        if self.signed_scales:
            specs["scale"] = _SignedScaleSpec(**{**vars(specs["scale"]), "lowest": -MAX_SCALE})
        if self.signed_scales and self.group_size in _NEARBY_GROUP_SIZES and self.bits < 8:
            vars(self).update(nearby_changes=[each for each in nearby_factors(levels) if each > 0])
        if not self.symmetric:
            specs["zero_point"] = Spec(self.group_size, torch.int8, levels.min_code, levels.max_code)
        vars(self).update(levels=levels, specs=specs, is_lopsided=self.symmetric and not self.signed_scales)

    def round_to_nearest(self, weight: Tensor, shared: Tensor | None = None) -> GridParams:
        low, high = self.group_ranges(weight)
        if self.signed_scales:  # the largest weight takes the lowest level, as in llama.cpp's Q4_0
            larger, smaller = torch.maximum(high, -low), torch.minimum(high, -low)
            step = torch.maximum(larger / -self.levels.min_code, smaller / (self.levels.max_code + 0.5))
            return self._params(step.where(high <= -low, -step), low, high)
        if self.symmetric:
            return self._params(torch.maximum(high, -low) / (self.levels.max_code + 0.5), low, high)
        return self._params((high - low) / (self.levels.max_code - self.levels.min_code), low, high)

    def candidates(self, weight: Tensor, spanning: GridParams) -> Iterator[GridParams]:
        low, high = self.group_ranges(weight)
        top, bottom = self.levels.max_code + 0.5, self.levels.min_code - 0.5
        steps = [torch.maximum(high / top, low / bottom) if self.symmetric else (high - low) / (top - bottom)]
        if self.signed_scales:
            steps.append(torch.minimum(low / top, high / bottom))
        for share in torch.linspace(_WIDEST_RANGE[self.bits], _NARROWEST_RANGE[self.bits], _CANDIDATES):
            for tightest in steps:
                yield self._params(tightest * share.item(), low * share, high * share)

    def rounding_scales(self, params: GridParams) -> Scales:
        """No step is zero."""
        return self.scales(params)

    def by_width(self) -> dict[int, Grid]:
        return {bits: replace(self, bits=bits) for bits in BIT_WIDTHS}

    def as_override(self) -> dict[str, Any]:
        return {"bits": self.bits, "group_size": self.group_size}

    @property
    def checkpoint_id(self) -> int:
        return -self.bits if self.signed_scales else self.bits

    def _params(self, step: Tensor, low: Tensor, high: Tensor) -> GridParams:
        """A zero point centres the levels on the range."""
        scale = self.specs["scale"].round(step)
        if self.symmetric:
            return GridParams(scale)
        middle_code = (self.levels.min_code + self.levels.max_code) / 2
        return GridParams(scale, self.specs["zero_point"].round(middle_code - (low + high) / (2 * scale)))

    def __str__(self) -> str:
        groups = "per channel" if self.group_size == PER_CHANNEL else f"groups of {self.group_size}"
        kind = "signed scales" if self.signed_scales else "symmetric" if self.symmetric else "asymmetric"
        return f"INT{self.bits}, {groups}, {kind}"
