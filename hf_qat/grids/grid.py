"""What a grid is: a table of levels, and the parameters from which its file makes each group's step.

    step = scale * sub_scale        offset = minimum * sub_minimum

Training, calibration, the kernels and the planner are written over `Grid`, and never ask which one it is.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_qat.grids.levels import Levels
from hf_qat.grids.packing import packed_width
from hf_qat.grids.quantize import Scales, grouped

PER_CHANNEL, PER_TENSOR = -1, 0
_SMALLEST_DIVISOR = 2.0**-40


class GridParams(NamedTuple):
    """A weight's parameters, each `[..., out, blocks]` and holding values that its file can store.

    A parameter of the whole tensor is repeated in every row, so that any set of rows stands alone.
    """

    scale: Tensor
    zero_point: Tensor | None = None
    sub_scale: Tensor | None = None
    minimum: Tensor | None = None
    sub_minimum: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "GridParams":
        changed: list[Any] = [None if each is None else change(each) for each in self]
        return GridParams(*changed)

    def by_name(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._asdict().items() if each is not None}


@dataclass(frozen=True)
class Spec:
    """How a file stores one of a grid's parameters."""

    block: int
    """The inputs that share a value, or PER_CHANNEL, or PER_TENSOR."""
    dtype: torch.dtype
    lowest: float
    highest: float
    is_learned: bool = False
    """Only a `scale` or `minimum` of 16 bits can be: a coarser one needs too many updates to move."""
    precision: torch.dtype | None = None
    """The dtype that values are rounded to, if it is coarser than the stored one."""

    def blocks(self, width: int) -> int:
        return width // self.block if self.block > 0 else 1

    def round(self, values: Tensor) -> Tensor:
        """The nearest storable values, in fp32."""
        values = values.clamp(self.lowest, self.highest)
        return (
            values.to(self.precision or self.dtype).float()
            if self.dtype.is_floating_point
            else values.round()
        )

    def encode(self, values: Tensor) -> Tensor:
        """As a file holds them. E8M0 is held as plain bytes, since transformers does not know that dtype."""
        stored = values.to(self.dtype, copy=True)
        return stored.view(torch.uint8) if self.dtype == torch.float8_e8m0fnu else stored

    def decode(self, stored: Tensor) -> Tensor:
        """The inverse of `encode`, in fp32."""
        return (stored.view(self.dtype) if self.dtype == torch.float8_e8m0fnu else stored).float()

    def round_outwards(self, values: Tensor) -> Tensor:
        """For fp16. Small factors are subnormal, and rounding those towards zero would clip many weights."""
        nearest = self.round(values)
        return nearest.where(nearest.abs() >= values.abs(), self.round(nearest + values.sign() * 2.0**-24))


class Grid(ABC):
    """A family of grids is one frozen dataclass: its levels, its specs, and how its scales are found."""

    name: str
    """As in `QATConfig(grid=...)`."""
    bits: int
    """Of one code."""
    group_size: int
    """The inputs that share a step, or PER_CHANNEL."""
    levels: Levels
    specs: Mapping[str, Spec]
    """By the fields of `GridParams`."""
    is_lopsided = False
    """Whether it clips positive weights sooner than negative ones, in every group."""
    has_coarse_scales = False
    """Whether its steps lie too far apart to be fitted to a group, so that the codes must do it all."""
    nearby_changes: Sequence[Any] = ()
    """One entry for each choice that `nearby` gives. The first changes nothing."""

    @abstractmethod
    def round_to_nearest(self, weight: Tensor, shared: Tensor | None = None) -> GridParams:
        """The parameters whose levels span each group. `shared` is from `fit_shared`."""

    def candidates(self, weight: Tensor, spanning: GridParams) -> Iterator[GridParams]:
        """What `fit` tries beside the `spanning` ones. They differ only in parameters of single groups."""
        return iter(())

    def fit_shared(self, weights: Iterable[Tensor]) -> Tensor | None:
        """The PER_TENSOR scale, if there is one, for layers that a runtime fuses into one matrix."""
        return None

    def fit(self, weight: Tensor, importance: Tensor, shared: Tensor | None = None) -> GridParams:
        """The scale search, for the least squared error weighted by `importance`.

        That is `[in]` or has the weight's shape, and `shared` is one number or `[out, 1]`.
        """
        spanning = self.round_to_nearest(weight, shared)
        return self.best_of(weight, importance, spanning, self.candidates(weight, spanning))

    def best_of(
        self,
        weight: Tensor,
        importance: Tensor,
        best: GridParams,
        others: Iterable[GridParams],
        block: int = 0,
    ) -> GridParams:
        """For each group, or each `block` of inputs if that is given, the parameters with the least error."""
        width = weight.shape[-1]
        parts = width // block if block else self.groups(width)

        def error_of(params: GridParams) -> Tensor:
            values, scales = self.rounding_scales(params).by_group(weight)
            errors = scales.nearest_weight(values).flatten(-2).sub_(weight).square_().mul_(importance)
            return grouped(errors, parts).sum(-1)

        least_error = error_of(best)
        for other in others:
            error = error_of(other)
            is_better = error < least_error
            least_error = torch.where(is_better, error, least_error)
            chosen: list[Any] = [
                old
                if new is old or new is None or old is None
                else grouped(new, parts).where(is_better.unsqueeze(-1), grouped(old, parts)).flatten(-2)
                for new, old in zip(other, best, strict=True)
            ]
            best = GridParams(*chosen)
        return best

    def nearby(self, params: GridParams) -> GridParams:
        """Choices for GPTQ, along a new first dimension of the parameters of single groups.

        Here each of `nearby_changes` is a factor on the step.
        """
        name = "scale" if params.sub_scale is None else "sub_scale"
        factors = params.scale.new_tensor(self.nearby_changes).view(-1, 1, 1)
        return params._replace(**{name: self.specs[name].round(getattr(params, name) * factors)})

    def scales(self, params: GridParams) -> Scales:
        """Each group's step and offset. In fp32 these products are exact."""
        offset = None if params.minimum is None else _times(params.minimum, params.sub_minimum)
        return Scales(self.levels, _times(params.scale, params.sub_scale), offset, params.zero_point)

    def rounding_scales(self, params: GridParams) -> Scales:
        """The `scales` that codes are found by. That divides by the step, so a step of zero becomes tiny."""
        scales = self.scales(params)
        return scales._replace(step=scales.step.where(scales.step != 0, _SMALLEST_DIVISOR))

    def with_gains(
        self, params: GridParams, scale_gain: Tensor | None, minimum_gain: Tensor | None
    ) -> GridParams:
        """A parameter learns the logarithm of a factor on it: it keeps its sign, and one rate suits all."""
        if scale_gain is not None:
            params = params._replace(scale=_Learned.apply(params.scale, scale_gain, self.specs["scale"]))
        if minimum_gain is not None:
            params = params._replace(
                minimum=_Learned.apply(params.minimum, minimum_gain, self.specs["minimum"])
            )
        return params

    @property
    def block_size(self) -> int:
        """What a row's width must be a multiple of."""
        return max(1, *(spec.block for spec in self.specs.values()))

    def fits(self, width: int) -> bool:
        return width % self.block_size == 0

    def groups(self, width: int) -> int:
        """How many groups a row of `width` inputs has."""
        return 1 if self.group_size == PER_CHANNEL else width // self.group_size

    def stored_bytes(self, rows: int, width: int) -> int:
        """Of the codes and parameters in a saved model."""
        total = 4 * rows * packed_width(width, self.bits)
        for name, spec in self.specs.items():
            if name == "zero_point":  # packed like the codes, down the rows
                total += 4 * packed_width(rows, self.bits) * spec.blocks(width)
            else:
                total += spec.dtype.itemsize * (1 if spec.block == PER_TENSOR else rows * spec.blocks(width))
        return total

    def by_width(self) -> dict[int, "Grid"]:
        """The grids among which mixed precision may choose for a layer that has this one, by their bits."""
        return {}

    def as_override(self) -> dict[str, Any]:
        """The entry of `QATConfig.overrides` that gives a layer this grid."""
        return {"grid": self.name}

    @property
    def checkpoint_id(self) -> int:
        """What tells this grid's checkpoints from those of another with the same tensors."""
        return zlib.crc32(self.name.encode())

    def group_ranges(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Each group's lowest and highest value, widened to hold zero."""
        groups = grouped(weight.float(), self.groups(weight.shape[-1]))
        return groups.amin(-1).clamp_max(0), groups.amax(-1).clamp_min(0)

    def __str__(self) -> str:
        return self.name.upper()


def _times(factor: Tensor, sub_factor: Tensor | None) -> Tensor:
    """One factor for each block, times one for each of the block's groups."""
    if sub_factor is None:
        return factor
    return (grouped(sub_factor, factor.shape[-1]) * factor.unsqueeze(-1)).flatten(-2)


class _Learned(torch.autograd.Function):
    """base * exp(log_gain), rounded to what the file stores. The gradient passes straight through that."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, log_gain: Tensor, spec: Spec) -> Tensor:
        ctx.save_for_backward(base, log_gain)
        ctx.spec = spec
        return spec.round(base * log_gain.exp())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        base, log_gain = ctx.saved_tensors
        gain = log_gain.exp()
        unrounded = base * gain
        is_in_range = unrounded.clamp(ctx.spec.lowest, ctx.spec.highest) == unrounded
        return None, grad.where(is_in_range, 0) * base * gain, None
