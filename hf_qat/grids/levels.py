"""The levels of a grid: the values that a weight can take, in units of its group's step.

A position maps the levels piecewise-linearly onto consecutive integers, and a code is a rounded position.
Codes are centred on zero, as those of a signed integer are, whatever their levels.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor


class Levels(Hashable, Protocol):
    """Each method may overwrite its first argument."""

    @property
    def min_code(self) -> int: ...
    @property
    def max_code(self) -> int: ...
    @property
    def spacing(self) -> float:
        """The mean gap between two neighbouring levels."""

    @property
    def reach(self) -> float:
        """How far the outermost level lies from zero, in units of `spacing`."""

    def position(self, values: Tensor) -> Tensor:
        """Beyond the outermost levels, it goes on at the slope of the outermost gaps."""

    def value(self, positions: Tensor) -> Tensor:
        """The inverse of `position`. It is exact for codes."""

    def of_codes(self, codes: Tensor) -> Tensor:
        """`value` for whole positions, in fp32. It may be quicker."""

    def nearest(self, values: Tensor, zero: Tensor | None) -> Tensor:
        """The level nearest to each value. An integer zero point shifts the range of the levels."""

    def is_inside(self, values: Tensor, nearest: Tensor) -> Tensor:
        """1 where a value was only rounded to its `nearest` level, and 0 where it was clipped."""


@dataclass(frozen=True)
class UniformLevels:
    """Consecutive integers: level = code + shift."""

    min_code: int
    max_code: int
    shift: int = 0
    spacing = 1.0

    @property
    def reach(self) -> float:
        return max(-self.min_code - self.shift, self.max_code + self.shift)

    def position(self, values: Tensor) -> Tensor:
        return values.sub_(self.shift) if self.shift else values

    def value(self, positions: Tensor) -> Tensor:
        return positions.add_(self.shift) if self.shift else positions

    def of_codes(self, codes: Tensor) -> Tensor:
        return self.value(codes)

    def nearest(self, values: Tensor, zero: Tensor | None) -> Tensor:
        lowest, highest = self.min_code + self.shift, self.max_code + self.shift
        if zero is None:
            return values.round_().clamp_(lowest, highest)
        # Adding the zero point before rounding would break ties another way than saved checkpoints do.
        return values.round_().clamp_(lowest - zero, highest - zero)

    def is_inside(self, values: Tensor, nearest: Tensor) -> Tensor:
        return values.round_().eq_(nearest)


def integers(bits: int) -> UniformLevels:
    """The levels of a signed integer."""
    return UniformLevels(-(1 << (bits - 1)), (1 << (bits - 1)) - 1)


@dataclass(frozen=True)
class TableLevels:
    """Ascending multiples of a half, such as those of a small float. They take no zero point."""

    values: tuple[float, ...]

    @property
    def min_code(self) -> int:
        return -(len(self.values) // 2)

    @property
    def max_code(self) -> int:
        return self.min_code + len(self.values) - 1

    @property
    def spacing(self) -> float:
        return (self.values[-1] - self.values[0]) / (len(self.values) - 1)

    @property
    def reach(self) -> float:
        return max(map(abs, self.values)) / self.spacing

    def position(self, values: Tensor) -> Tensor:
        levels, gaps, _ = _tables(self.values, values.device)
        below = torch.bucketize(values.contiguous(), levels[1:-1], right=True)
        return values.sub_(look_up(levels, below)).div_(look_up(gaps, below)).add_(below + self.min_code)

    def value(self, positions: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            # A ramp for each change of slope, which a compiler vectorises. For a compact base it is exact.
            slopes = [upper - lower for lower, upper in pairwise(self.values)]
            found = positions.sub_(self.min_code) * slopes[0] + self.values[0]
            for place, (before, after) in enumerate(pairwise(slopes), 1):
                if after != before:
                    found = found + (after - before) * (positions - place).relu()
            return positions.copy_(found)
        levels, gaps, _ = _tables(self.values, positions.device)
        below = positions.sub_(self.min_code).floor().nan_to_num_().clamp_(0, len(gaps) - 1).int()
        return positions.sub_(below).mul_(look_up(gaps, below)).add_(look_up(levels, below))

    def of_codes(self, codes: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self.value(codes)
        return look_up(_tables(self.values, codes.device)[0], codes.sub_(self.min_code).nan_to_num_().int())

    def nearest(self, values: Tensor, zero: Tensor | None) -> Tensor:
        if not torch.compiler.is_compiling():
            # Every edge between two levels is a whole quarter, so a table by quarters spares a search.
            lowest, highest = 4 * self.values[0], 4 * self.values[-1]
            quarters = values.mul_(4).ceil_().clamp_(lowest, highest).sub_(lowest).nan_to_num_().int()
            return look_up(_tables(self.values, values.device)[2], quarters)
        # The same comparisons one by one, which a compiler fuses and vectorises. A search it cannot.
        nearest = torch.full_like(values, self.values[0])
        for lower, upper in pairwise(self.values):
            nearest = torch.where(values > (lower + upper) / 2, upper, nearest)
        return nearest

    def is_inside(self, values: Tensor, nearest: Tensor) -> Tensor:
        first, second, *_, last_but_one, last = self.values
        lowest, highest = first - (second - first) / 2, last + (last - last_but_one) / 2
        return values.clamp(lowest, highest).eq_(values)


@cache
def ends(levels: Levels) -> tuple[float, ...]:
    """The lowest and the highest level."""
    codes = torch.tensor([levels.min_code, levels.max_code], dtype=torch.float32, device="cpu")
    return tuple(levels.value(codes).tolist())


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]`, several times quicker on a CPU. The result keeps the indices' order in memory."""
    order = sorted(range(indices.ndim), key=indices.stride, reverse=True)
    dense = indices.permute(order)
    found = table.index_select(0, dense.flatten()).view(dense.shape)
    return found.permute([order.index(dimension) for dimension in range(indices.ndim)])


@cache
def _tables(values: tuple[float, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The levels, the gaps between them, and the nearest level to each quarter from the lowest one up."""
    levels = torch.tensor(values, dtype=torch.float32, device=device)
    quarters = torch.arange(4 * values[0], 4 * values[-1] + 1, device=device) / 4
    return levels, levels.diff(), levels[torch.bucketize(quarters, (levels[:-1] + levels[1:]) / 2)]
