"""Scale searches by weighted least squares.

A trial step gives each value of a group its level, and the best step for those levels has a closed form.
The same search on the groups' steps then finds the factor that they share in a super-block.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from hf_qat.grids.levels import Levels
from hf_qat.grids.quantize import grouped

_TINY = 1e-30


class AffineFit(NamedTuple):
    """For each group, `step * level - offset`, and what it costs to move away from it."""

    step: Tensor
    offset: Tensor
    step_cost: Tensor
    """Of a squared change of the step, if the offset follows by `mean_level` times that change."""
    offset_cost: Tensor
    mean_level: Tensor


def signed_peaks(values: Tensor, size: int) -> Tensor:
    """Of each run of `size` values, the one farthest from zero."""
    groups = values.float().unflatten(-1, (-1, size))
    low, high = groups.amin(-1), groups.amax(-1)
    return high.where(high > -low, low)


def search_steps(
    values: Tensor, importance: Tensor, size: int, levels: Levels, peak_levels: Iterable[float]
) -> tuple[Tensor, Tensor]:
    """The step of each run of `size` values, and the cost of a squared change of that step.

    Each trial puts the run's peak at one of `peak_levels`.
    """
    peaks = signed_peaks(values, size)
    shares, importance = _by_place(values, size) / peaks.where(peaks != 0, 1), _by_place(importance, size)
    weighted, trial, scratch = shares * importance, torch.empty_like(shares), torch.empty_like(shares)
    products, squares = [], []
    for peak_level in peak_levels:
        level = levels.nearest(torch.mul(shares, peak_level, out=trial), None)
        products.append(torch.mul(level, weighted, out=scratch).sum(0))
        squares.append(level.square_().mul_(importance).sum(0))
    product, square = torch.stack(products), torch.stack(squares).clamp_min_(_TINY)
    steps = product / square
    best = (steps * product).max(0, keepdim=True).indices
    return steps.gather(0, best)[0] * peaks, square.gather(0, best)[0]


def search_affine(
    values: Tensor, importance: Tensor, size: int, levels: Levels, margins: Iterable[tuple[float, float]]
) -> AffineFit:
    """The step and offset of each run of `size` values, for levels from zero up. Neither is negative.

    Each trial lets the run's lowest and highest value lie beyond the outermost levels by `margins`, in steps.
    """
    values, importance = _by_place(values, size), _by_place(importance, size)
    low = values.amin(0).clamp_max(0)
    span, total = (values.amax(0) - low).clamp_min(_TINY), importance.sum(0).clamp_min(_TINY)
    shares, importance = (values - low) / span, importance / total
    mean = (shares * importance).sum(0)
    centred, trial, scratch = (shares - mean) * importance, torch.empty_like(shares), torch.empty_like(shares)
    sums = []
    for below, above in margins:
        torch.mul(shares, levels.max_code - levels.min_code + below + above, out=trial).sub_(below)
        level = levels.nearest(trial, None)
        mean_level = torch.mul(level, importance, out=scratch).sum(0)
        product = torch.mul(level.sub_(mean_level), centred, out=scratch).sum(0)
        sums.append((mean_level, product, level.square_().mul_(importance).sum(0)))
    mean_level, product, variance = map(torch.stack, zip(*sums, strict=True))
    mean, variance = mean + low / span, variance.clamp_min_(1e-8)
    free = product / variance
    # Where the best offset is negative, the best step without one takes the place of the free step.
    anchored = (product + mean * mean_level) / (variance + mean_level.square())
    step = free.where(free * mean_level >= mean, anchored).clamp_min_(0)
    offset = (step * mean_level - mean).clamp_min_(0)
    error = step * (step * variance - 2 * product) + (step * mean_level - mean - offset).square()
    best = error.min(0, keepdim=True).indices
    step, offset, variance, mean_level = (
        each.gather(0, best)[0] for each in (step, offset, variance, mean_level)
    )
    return AffineFit(step * span, offset * span, variance * total, total.expand_as(step), mean_level)


def multiples(values: Tensor, unit: Tensor) -> Tensor:
    """Each group's value in units of its block's factor. Under a factor of zero it is zero."""
    unit = unit.where(unit != 0, torch.inf)
    return (grouped(values, unit.shape[-1]) / unit.unsqueeze(-1)).flatten(-2)


def _by_place(values: Tensor, size: int) -> Tensor:
    """`[size, rows, groups]`: a sum over a short last dimension would not be vectorised."""
    return torch.atleast_2d(values).float().unflatten(-1, (-1, size)).movedim(-1, 0).contiguous()
