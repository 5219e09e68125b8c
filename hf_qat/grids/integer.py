"""The integer grid of GPTQ, AWQ and compressed-tensors: weight = scale * (code - zero_point)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hf_qat.errors import QATError
from hf_qat.grids.grid import PER_CHANNEL, Grid, GridParams, Spec
from hf_qat.grids.levels import UniformLevels
from hf_qat.grids.quantize import Scales

BIT_WIDTHS = (2, 3, 4, 8)
# Inside this range every bf16 number is an fp16 number too, so formats of either kind hold our scales.
MIN_SCALE, MAX_SCALE = 2.0**-17, 4096.0
_CANDIDATES = 14
# Fewer levels make it pay to clip more of the range.
_NARROWEST_RANGE = {2: 0.35, 3: 0.5, 4: 0.65, 8: 0.98}
_WIDEST_RANGE = {2: 1.15, 3: 1.15, 4: 1.15, 8: 1.04}


def check_bits(bits: object, name: str = "bits") -> None:
    if type(bits) is not int or bits not in BIT_WIDTHS:
        raise QATError(f"{name}={bits!r} is not supported: use 2, 3, 4 or 8.")


def check_group_size(group_size: object, name: str = "group_size") -> None:
    if type(group_size) is not int or (group_size < 2 and group_size != PER_CHANNEL):
        raise QATError(
            f"{name}={group_size!r} cannot work: use a size such as 32, 64 or 128, -1 for per channel, "
            "or 'auto'."
        )


def scale_spec(block: int) -> Spec:
    """Scales are positive, because some GPU kernels misread signed ones."""
    return Spec(block, torch.float16, MIN_SCALE, MAX_SCALE, is_learned=True, precision=torch.bfloat16)


@dataclass(frozen=True)
class IntegerGrid(Grid):
    """A symmetric one has no zero point."""

    bits: int
    group_size: int
    symmetric: bool = True
    name = "int"

    def __post_init__(self) -> None:
        check_bits(self.bits)
        check_group_size(self.group_size)
        levels = UniformLevels(-(1 << (self.bits - 1)), (1 << (self.bits - 1)) - 1)
        specs = {"scale": scale_spec(self.group_size)}
        if not self.symmetric:
            specs["zero_point"] = Spec(self.group_size, torch.int8, levels.min_code, levels.max_code)
        vars(self).update(levels=levels, specs=specs, is_lopsided=self.symmetric)

    def round_to_nearest(self, weight: Tensor, shared: Tensor | None = None) -> GridParams:
        low, high = self.group_ranges(weight)
        if self.symmetric:
            return self._params(torch.maximum(high, -low) / (self.levels.max_code + 0.5), low, high)
        return self._params((high - low) / (self.levels.max_code - self.levels.min_code), low, high)

    def candidates(self, weight: Tensor, spanning: GridParams) -> Iterator[GridParams]:
        low, high = self.group_ranges(weight)
        if self.symmetric:
            tightest = torch.maximum(high / (self.levels.max_code + 0.5), low / (self.levels.min_code - 0.5))
        else:
            tightest = (high - low) / (1 << self.bits)
        for share in torch.linspace(_WIDEST_RANGE[self.bits], _NARROWEST_RANGE[self.bits], _CANDIDATES):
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
        return self.bits

    def _params(self, step: Tensor, low: Tensor, high: Tensor) -> GridParams:
        """A zero point centres the levels on the range."""
        scale = self.specs["scale"].round(step)
        if self.symmetric:
            return GridParams(scale)
        middle_code = (self.levels.min_code + self.levels.max_code) / 2
        return GridParams(scale, self.specs["zero_point"].round(middle_code - (low + high) / (2 * scale)))

    def __str__(self) -> str:
        groups = "per channel" if self.group_size == PER_CHANNEL else f"groups of {self.group_size}"
        return f"INT{self.bits}, {groups}, {'symmetric' if self.symmetric else 'asymmetric'}"
