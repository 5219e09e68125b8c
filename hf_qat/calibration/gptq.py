"""GPTQ (Frantar et al. 2023): rounding in which each weight makes up for the errors of those before it.

Errors feed back from input to input by the Hessian, as in GPTQ, and from one band of outputs to the next by
the Fisher matrix, as in YAQA (Tseng et al. 2025).

Feedback moves the weights away from those that their scales were searched for. So where a grid offers nearby
scales, the inputs are taken group by group, and each group is rounded under all of those and keeps the best.
"""

from collections.abc import Iterable
from operator import itemgetter

import torch
from torch import Tensor

from hf_qat.calibration.fisher import damped_fisher
from hf_qat.calibration.hessian import cholesky
from hf_qat.grids.grid import Grid, GridParams
from hf_qat.grids.quantize import Scales, grouped
from hf_qat.layers.trainable import TrainableLayer

_COLUMNS_AT_ONCE = 64
_WEIGHTS_AT_ONCE = 1 << 22
_BANDS = 8
_FISHER_DAMPING = 0.5
_GROUP_SIZES = (16, 32)
"""Those of the grids that offer nearby scales."""


class ErrorFeedback:
    """How rounding errors pass along one axis of a weight, given that axis's Hessian or Fisher matrix.

    `order` has the most costly entries first (activation order), `feedback[i, j]` is the share of the i-th's
    error that the j-th takes on, and `uncompensated` is what each entry's error costs once the others have.
    """

    def __init__(self, costs: Tensor, priority: Tensor | None = None) -> None:
        self.order = (costs.diagonal() if priority is None else priority).argsort(
            descending=True, stable=True
        )
        backwards = self.order.flip(0)
        costs = costs[backwards]
        costs = costs.gather(1, backwards.expand_as(costs))
        factor = cholesky(costs)
        del costs
        # costs = U D U^T with U a unit upper triangle. Unlike the usual form, this needs no inverse.
        diagonal = factor.diagonal().flip(0)
        self.feedback = factor.flip(0, 1).div_(diagonal)
        self.uncompensated = diagonal.square()[self.order.argsort()]

    @classmethod
    def of_inputs(cls, hessian: Tensor, layers: Iterable[TrainableLayer]) -> "ErrorFeedback":
        """In an order that suits the grids of the layers that read these inputs."""
        if not any(layer.grid.nearby_changes for layer in layers):
            return cls(hessian)
        costs = hessian.diagonal()
        order = costs.argsort(descending=True, stable=True)
        for size in (size for size in _GROUP_SIZES if len(costs) % size == 0):
            by_group = costs.reshape(-1, size).sum(-1).argsort(descending=True, stable=True).argsort()
            order = order[by_group[order // size].argsort(stable=True)]
        return cls(hessian, -order.argsort())

    def keeps_together(self, size: int) -> bool:
        """Whether `order` finishes each group of this size before it starts another."""
        groups = (self.order // size).view(-1, size)
        return bool((groups == groups[:, :1]).all())


def quantize_layer(
    layer: TrainableLayer, weight: Tensor, inputs: ErrorFeedback | None = None, fisher: Tensor | None = None
) -> None:
    """Gives the layer scales and codes for `weight`. Without `inputs`, it only searches for the scales."""
    layer.calibrated = True
    if inputs is None or fisher is None:
        stride = max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
        for part in (slice(start, start + stride) for start in range(0, len(weight), stride)):
            if inputs is None:
                importance = weight.new_ones(weight.shape[1])
                layer.set_grid(layer.grid.fit(weight[part], importance, layer.shared_scale), part)
            else:
                _quantize_rows(layer, part, weight[part], inputs)
        return
    fisher = damped_fisher(fisher, _FISHER_DAMPING)
    outputs = ErrorFeedback(fisher, fisher.diagonal() * weight.square().mean(-1))
    del fisher
    errors, start = torch.empty_like(weight, memory_format=torch.contiguous_format), 0
    for rows in outputs.order.chunk(_BANDS):
        band = slice(start, start + len(rows))
        passed_on = outputs.feedback[:start, band].T @ errors[:start]
        shift = torch.linalg.solve_triangular(outputs.feedback[band, band].T, passed_on, upper=False)
        errors[band] = _quantize_rows(layer, rows, weight[rows] + shift, inputs) - shift
        start = band.stop


def _quantize_rows(
    layer: TrainableLayer, rows: Tensor | slice, weight: Tensor, inputs: ErrorFeedback
) -> Tensor:
    """Searches for the rows' scales and rounds them. Returns their errors."""
    grid = layer.grid
    params = grid.fit(weight, inputs.uncompensated, layer.shared_scale)
    if grid.nearby_changes and inputs.keeps_together(grid.group_size):
        params, latent, errors = round_group_by_group(weight, inputs, grid, params)
    else:
        latent, errors = round_with_feedback(weight, inputs, grid.rounding_scales(params))
    layer.set_grid(params, rows)
    layer.matrix[rows] = latent
    return errors


def round_with_feedback(weight: Tensor, inputs: ErrorFeedback, scales: Scales) -> tuple[Tensor, Tensor]:
    """GPTQ's loop over columns. Returns latent weights that round to its codes, and the codes' errors."""
    order, feedback = inputs.order, inputs.feedback
    groups = (order // (weight.shape[1] // scales.step.shape[1])).tolist()
    transposed = scales.map(lambda each: each.T.contiguous())
    by_group = [transposed.map(itemgetter(group)) for group in range(len(transposed.step))]

    original = weight.T[order].contiguous()
    latent, errors = original.clone(), torch.empty_like(original)
    for start in range(0, len(order), _COLUMNS_AT_ONCE):
        stop = min(start + _COLUMNS_AT_ONCE, len(order))
        latent[start:stop].addmm_(feedback[:start, start:stop].T, errors[:start])
        for column, group in enumerate(groups[start:stop], start):
            wanted = latent[column].addmv_(errors[start:column].T, feedback[start:column, column])
            torch.sub(original[column], by_group[group].nearest_weight(wanted), out=errors[column])
    restored = order.argsort()
    return latent[restored].T, errors[restored].T


def round_group_by_group(
    weight: Tensor, inputs: ErrorFeedback, grid: Grid, params: GridParams
) -> tuple[GridParams, Tensor, Tensor]:
    """`round_with_feedback`, with each group under the best of the `nearby` parameters, which it returns."""
    order, feedback, size, rows = inputs.order, inputs.feedback, grid.group_size, len(weight)
    nearby = grid.nearby(params)
    # [groups, choices * rows]
    scales = grid.rounding_scales(nearby).map(lambda each: each.flatten(0, 1).T.contiguous())
    costs, choices = inputs.uncompensated[order], len(grid.nearby_changes)

    original = weight.T[order].contiguous()
    latent, errors = torch.empty_like(original), torch.empty_like(original)
    chosen = order.new_empty(1, rows, len(scales.step))
    for start, group in zip(range(0, len(order), size), (order[::size] // size).tolist(), strict=True):
        own, tried = slice(start, start + size), scales.map(itemgetter(group))
        wanted = original[own].addmm(feedback[:start, own].T, errors[:start]).repeat(1, choices)
        missed, within = original[own].repeat(1, choices), feedback[own, own].T.contiguous()
        for column in range(size):
            missed[column] -= tried.nearest_weight(
                wanted[column].addmv_(missed[:column].T, within[column, :column])
            )
        wanted, missed = grouped(wanted, choices), grouped(missed, choices)
        rounding = (wanted + missed).sub_(original[own].unsqueeze(1)).square_()
        best = (costs[own] @ rounding.flatten(1)).view(choices, rows).min(0).indices
        chosen[0, :, group], best = best, best.expand(size, 1, rows)
        latent[own], errors[own] = wanted.gather(1, best)[:, 0], missed.gather(1, best)[:, 0]
    restored = order.argsort()
    params = nearby.map(lambda each: each.gather(0, chosen)[0] if each.ndim == 3 else each)
    return params, latent[restored].T, errors[restored].T
