"""How much channel scaling stretches each input of a group of layers."""

from functools import partial

import torch
from torch import Tensor

from hf_qat import ranks
from hf_qat.calibration.block import BlockStatistics
from hf_qat.calibration.gptq import row_slices
from hf_qat.calibration.hessian import cholesky
from hf_qat.grids.quantize import grouped
from hf_qat.kernels.device import in_full_precision
from hf_qat.layers.trainable import TrainableLayer

_LARGEST_FACTOR = 16
_SQUARINGS = 3
_NORM = 2**_SQUARINGS
"""A group's step follows its largest weights, much as this norm of them does."""
_ROUNDS, _RELAXATION = 4, 0.8


def awq_factors(group: list[TrainableLayer], statistics: BlockStatistics) -> Tensor:
    """Larger for an input that the others cannot predict, and smaller for one whose weights set the steps.

    A group's error is its squared step times the sum of what its inputs cost. That is least where each
    input has the same share in both, and each round moves the factors towards that balance.
    """
    hessian = statistics.hessians.pop(group[0])
    with in_full_precision(hessian.device):
        diagonal = hessian.diagonal()
        diagonal.add_(0.01 * (diagonal + diagonal.median()))
        unpredictable = 1 / _inverse_diagonal(cholesky(hessian))
        factors = torch.ones_like(unpredictable)
        for _ in range(_ROUNDS):
            costs = unpredictable / factors.square()
            by_cost, by_step = sum(
                _error_shares(layer, rows, factors, costs, statistics.fishers[layer].diagonal()[rows])
                for layer in group
                for rows in row_slices(layer.matrix)
            )  # type: ignore[misc]
            factors = _limited(factors * (by_cost / by_step) ** (_RELAXATION / (_NORM + 2)), _LARGEST_FACTOR)
        return factors


def _error_shares(
    layer: TrainableLayer, rows: slice, factors: Tensor, costs: Tensor, row_costs: Tensor
) -> Tensor:
    """`[2, in]`: the error of these rows, shared out by the inputs' costs and by their part in the steps."""
    count = layer.grid.groups(len(factors))
    sizes, costs = grouped((layer.matrix[rows] * factors).abs_(), count), grouped(costs, count)
    peaks = sizes.amax(-1, keepdim=True)
    # Without the floor the powers would be subnormal, which a CPU is slow at.
    powers = sizes.div_(peaks).nan_to_num_(1).clamp_min_(0.01)
    for _ in range(_SQUARINGS):
        powers.square_()
    totals = powers.sum(-1, keepdim=True)
    steps = (peaks * totals ** (1 / _NORM) / layer.grid.levels.reach).square() * row_costs[:, None, None]
    by_step = powers.mul_(steps / totals).sum(0) * costs.sum(-1, keepdim=True)
    return torch.stack([steps.sum(0) * costs, by_step]).flatten(1)


def _inverse_diagonal(factor: Tensor) -> Tensor:
    """From a Cholesky factor. Its inverse is a triangle too, so each band of columns needs fewer rows."""
    size = max(256, -(-len(factor) // 4))

    def of_band(start: int) -> list[Tensor]:
        rest = factor[start:, start:]
        identity = torch.eye(min(size, len(rest)), len(rest), device=rest.device).T
        return [torch.linalg.solve_triangular(rest, identity, upper=False).square_().sum(0)]

    bands = [partial(of_band, start) for start in range(0, len(factor), size)]
    return torch.cat([part for (part,) in ranks.divided(bands, factor.device)])


def smoothquant_factors(group: list[TrainableLayer], statistics: BlockStatistics) -> Tensor:
    """Shares each input's range between the activations and the weights."""
    peaks = statistics.peaks[group[0]]
    columns = sum(layer.matrix.square().mean(0) for layer in group) ** 0.5
    # The coarser the weights, the less of the range they can take.
    return _limited((peaks / columns) ** (0.5 if group[0].grid.bits == 8 else 0.3), 4 * _LARGEST_FACTOR)


def _limited(factors: Tensor, largest: float) -> Tensor:
    return (factors / factors.nanmedian()).nan_to_num(1, 1).clamp(1 / _LARGEST_FACTOR, largest)
