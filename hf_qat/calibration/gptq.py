"""GPTQ (Frantar et al. 2023): rounding in which each weight makes up for the errors of those before it.

Errors feed back from input to input by the Hessian, as in GPTQ, and from one band of outputs to the next by
the Fisher matrix, as in YAQA (Tseng et al. 2025).

Feedback moves the weights away from those that their scales were searched for. So where a grid offers nearby
scales, the inputs are taken group by group, and each group is rounded under all of those and keeps the best.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hf_qat import ranks
from hf_qat.calibration.fisher import damped_fisher
from hf_qat.calibration.hessian import cholesky
from hf_qat.grids.grid import PER_TENSOR, Grid, GridParams
from hf_qat.kernels.feedback import round_columns
from hf_qat.layers.trainable import TrainableLayer

_BANDS = 8
_FISHER_DAMPING = 0.5
_GROUP_SIZES = (16, 32)
"""Those of the grids that offer nearby scales."""


class ErrorFeedback(NamedTuple):
    """How rounding errors pass along one axis of a weight. A batch of them has a first dimension more."""

    order: Tensor
    """The most costly entries first (activation order)."""
    feedback: Tensor
    """At `[i, j]`, the share of the i-th's error that the j-th takes on."""
    uncompensated: Tensor
    """What each entry's error costs once the others have."""

    @classmethod
    def of(cls, costs: Tensor, priority: Tensor | None = None) -> "ErrorFeedback":
        """From the axis's Hessian or Fisher matrix."""
        order = (costs.diagonal() if priority is None else priority).argsort(descending=True, stable=True)
        backwards = order.flip(0)
        costs = costs[backwards]
        costs = costs.gather(1, backwards.expand_as(costs))
        factor = cholesky(costs)
        del costs
        # costs = U D U^T with U a unit upper triangle. Unlike the usual form, this needs no inverse.
        diagonal = factor.diagonal().flip(0)
        feedback = factor.flip(0, 1).div_(diagonal)
        del factor
        return cls(order, feedback.contiguous(), diagonal.square()[order.argsort()])

    @classmethod
    def of_inputs(cls, hessian: Tensor, layers: Iterable[TrainableLayer]) -> "ErrorFeedback":
        """In an order that suits the grids of the layers that read these inputs."""
        if not any(layer.grid.nearby_changes for layer in layers):
            return cls.of(hessian)
        costs = hessian.diagonal()
        order = costs.argsort(descending=True, stable=True)
        for size in (size for size in _GROUP_SIZES if len(costs) % size == 0):
            by_group = costs.reshape(-1, size).sum(-1).argsort(descending=True, stable=True).argsort()
            order = order[by_group[order // size].argsort(stable=True)]
        return cls.of(hessian, -order.argsort())

    @classmethod
    def stacked(cls, batch: Sequence["ErrorFeedback"]) -> "ErrorFeedback":
        return cls(
            *(parts[0][None] if len(parts) == 1 else torch.stack(parts) for parts in zip(*batch, strict=True))
        )

    def keeps_together(self, size: int) -> bool:
        """Whether `order` finishes each group of this size before it starts another."""
        groups = (self.order // size).view(-1, size)
        return bool((groups == groups[:, :1]).all())


class _Rows(NamedTuple):
    layer: TrainableLayer
    rows: Tensor | slice
    weight: Tensor


def weights_at_once(device: torch.device) -> int:
    """How many to search and round together: a CPU's cache is small, and a GPU's launches are slow."""
    return 1 << (22 if device.type == "cpu" else 25)


def quantize_layer(layer: TrainableLayer, weight: Tensor, inputs: ErrorFeedback | None = None) -> None:
    """Gives the layer scales and codes for `weight`. Without `inputs`, it only searches for the scales."""
    stride = max(1, weights_at_once(weight.device) // weight.shape[1])
    for part in (slice(start, start + stride) for start in range(0, len(weight), stride)):
        if inputs is None:
            importance = weight.new_ones(weight.shape[1])
            layer.set_grid(layer.grid.fit(weight[part], importance, layer.shared_scale), part)
        else:
            _quantize_rows([_Rows(layer, part, weight[part])], ErrorFeedback.stacked([inputs]))
    layer.calibrated = True


def quantize_alike(groups: Sequence[Sequence[TrainableLayer]], inputs: Sequence[ErrorFeedback]) -> None:
    """Quantizes, in one batch, groups of layers that have the same shapes and grids, as experts do."""
    batch = ErrorFeedback.stacked(inputs)
    for layers in _by_grid(layer for group in groups for layer in group):
        _quantize_rows([_Rows(layer, slice(None), layer.matrix) for layer in layers], batch)


def quantize_group(
    weights: Mapping[TrainableLayer, Tensor], inputs: ErrorFeedback, fishers: dict[TrainableLayer, Tensor]
) -> None:
    """Quantizes layers that share their inputs, together. It takes their matrices out of `fishers`."""

    def of_outputs(layer: TrainableLayer) -> ErrorFeedback:
        fisher = damped_fisher(fishers.pop(layer), _FISHER_DAMPING)
        return ErrorFeedback.of(fisher, fisher.diagonal() * weights[layer].square().mean(-1))

    for layer in [layer for layer in weights if layer not in fishers]:
        quantize_layer(layer, weights[layer], inputs)
    for layers in _by_grid(layer for layer in weights if layer in fishers):
        found = ranks.divided([partial(of_outputs, layer) for layer in layers], inputs.order.device)
        outputs = {layer: ErrorFeedback(*each) for layer, each in zip(layers, found, strict=True)}
        _quantize_in_bands(weights, ErrorFeedback.stacked([inputs]), outputs)
    for layer in weights:
        fishers.pop(layer, None)


def _quantize_in_bands(
    weights: Mapping[TrainableLayer, Tensor],
    inputs: ErrorFeedback,
    outputs: Mapping[TrainableLayer, ErrorFeedback],
) -> None:
    errors = {layer: weights[layer].new_empty(weights[layer].shape) for layer in outputs}
    for number in range(_BANDS):
        parts, pending = [], []
        for layer, (order, feedback, _) in outputs.items():
            size = -(-len(order) // _BANDS)
            earlier, band = slice(number * size), slice(number * size, (number + 1) * size)
            if len(rows := order[band]):
                passed_on = feedback[earlier, band].T @ errors[layer][earlier]
                shift = torch.linalg.solve_triangular(feedback[band, band].T, passed_on, upper=False)
                parts.append(_Rows(layer, rows, weights[layer][rows].add_(shift)))
                pending.append((errors[layer][band], shift))
        for (kept, shift), own in zip(pending, _quantize_rows(parts, inputs) if parts else (), strict=True):
            torch.sub(own, shift, out=kept)


def _by_grid(layers: Iterable[TrainableLayer]) -> Iterable[list[TrainableLayer]]:
    found = defaultdict(list)
    for layer in layers:
        found[layer.grid].append(layer)
    return found.values()


def _quantize_rows(parts: Sequence[_Rows], inputs: ErrorFeedback) -> Sequence[Tensor]:
    """Searches for scales and rounds. Each of `inputs` has an equal run of `parts`. Returns their errors."""
    grid, batch, sizes = parts[0].layer.grid, len(inputs.order), [len(part.weight) for part in parts]
    given = [[part.weight for part in parts]]
    if grid.specs["scale"].block == PER_TENSOR:
        given.append([part.layer.params.scale[part.rows] for part in parts])
    # Rows are independent, so each rank takes some.
    shares = zip(
        *(torch.cat(each).unflatten(0, (batch, -1)).chunk(ranks.count(), 1) for each in given), strict=True
    )
    found = ranks.divided([partial(fit_and_round, grid, inputs, *own) for own in shares], inputs.order.device)
    latents, errors, *params = (
        (each[0] if len(each) == 1 else torch.cat(each, 1)).flatten(0, 1).split(sizes)
        for each in zip(*found, strict=True)
    )
    for (layer, index, _), latent, *own in zip(parts, latents, *params, strict=True):
        layer.set_grid(GridParams(**dict(zip(grid.specs, own, strict=True))), index)
        layer.matrix[index] = latent
        layer.calibrated = True
    return errors


def fit_and_round(
    grid: Grid, inputs: ErrorFeedback, weight: Tensor, shared: Tensor | None = None
) -> list[Tensor]:
    """GPTQ on `[batch, out, in]` weights.

    Returns latent weights that round to its codes, the codes' errors, and a tensor for each of `grid.specs`.
    """
    (batch, rows, width), order = weight.shape, inputs.order
    importance = inputs.uncompensated.repeat_interleave(rows, 0) if batch > 1 else inputs.uncompensated[0]
    params = grid.fit(weight.flatten(0, 1), importance, None if shared is None else shared.flatten(0, 1))
    if grid.nearby_changes and inputs.keeps_together(grid.group_size):
        params = grid.nearby(params)
    groups, entries = grid.groups(width), torch.arange(batch, device=weight.device).unsqueeze(-1)
    scales = grid.rounding_scales(params).map(
        lambda each: each.reshape(-1, batch, rows, groups).permute(1, 3, 0, 2)
    )
    costs, group_of = inputs.uncompensated.gather(1, order), order // (width // groups)
    *columns, chosen = round_columns(weight.mT[entries, order], inputs.feedback, costs, group_of, scales)
    chosen, restored = chosen.mT.reshape(1, -1, groups), order.argsort()
    params = params.map(
        lambda each: (each.gather(0, chosen) if each.ndim == 3 else each).reshape(batch, rows, -1)
    )
    return [
        *(each[entries, restored].mT for each in columns),
        *(getattr(params, name) for name in grid.specs),
    ]
