"""GPTQ (Frantar et al. 2023): rounding in which each weight makes up for the errors of those before it.

Errors feed back from input to input by the Hessian, as in GPTQ, and from one band of outputs to the next by
the Fisher matrix, as in YAQA (Tseng et al. 2025).

Feedback moves the weights away from those that their scales were searched for. So where a grid offers nearby
scales, the inputs are taken group by group, and each group is rounded under all of those and keeps the best.

GPTQ never goes back to a code. Sweeps of coordinate descent then do (QuantEase, Behdin et al. 2023).
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hf_qat import ranks
from hf_qat.calibration.fisher import damped_fisher
from hf_qat.calibration.hessian import cholesky
from hf_qat.grids.grid import PER_TENSOR, Grid, GridParams
from hf_qat.grids.quantize import Scales
from hf_qat.kernels.feedback import descend, round_columns
from hf_qat.layers.trainable import TrainableLayer

AMPLE_TOKENS = 65_536
"""Further tokens gain little from here on, so time goes to work that gains a few percent."""
_BANDS, _MOST_BANDS, _TOKENS_PER_BAND = 12, 32, 2500
_FISHER_DAMPING = 0.5


class ErrorFeedback(NamedTuple):
    """How rounding errors pass between a weight's inputs. A batch of them has a first dimension more."""

    order: Tensor
    """The most costly entries first (activation order)."""
    feedback: Tensor
    """At `[i, j]`, the share of the i-th's error that the j-th takes on."""
    uncompensated: Tensor
    """What each entry's error costs once the others have."""
    descent: Tensor
    """As `feedback`, for the j-th alone making up for all others' errors."""
    costs: Tensor
    """What the j-th's error costs by itself."""

    @classmethod
    def of(cls, costs: Tensor, priority: Tensor | None = None) -> "ErrorFeedback":
        """From the Hessian of the inputs."""
        order = (costs.diagonal() if priority is None else priority).argsort(descending=True, stable=True)
        feedback, uncompensated = _factorized(costs, order)
        own = costs.diagonal()[order]
        return cls(order, feedback, uncompensated[order.argsort()], _reordered(costs, order).div_(own), own)

    @classmethod
    def of_inputs(cls, hessian: Tensor, layers: Iterable[TrainableLayer]) -> "ErrorFeedback":
        """In an order that suits the grids of the layers that read these inputs."""
        costs = hessian.diagonal()
        order = costs.argsort(descending=True, stable=True)
        for size in sorted({layer.grid.group_size for layer in layers if layer.grid.nearby_changes}):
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


def row_slices(weight: Tensor) -> list[slice]:
    """Runs of rows that each hold about `weights_at_once`."""
    stride = max(1, weights_at_once(weight.device) // weight.shape[1])
    return [slice(start, start + stride) for start in range(0, len(weight), stride)]


def quantize_layer(layer: TrainableLayer, weight: Tensor, inputs: ErrorFeedback | None = None) -> None:
    """Gives the layer scales and codes for `weight`. Without `inputs`, it only searches for the scales."""
    batch = None if inputs is None else ErrorFeedback.stacked([inputs])
    for part in _in_parts(layer, weight):
        if batch is None:
            importance = weight.new_ones(weight.shape[1])
            layer.set_grid(layer.grid.fit(part.weight, importance, layer.shared_scale), part.rows)
        else:
            _search_rows([part], batch)
            _round_rows([part], batch)
    layer.calibrated = True


def quantize_alike(groups: Sequence[Sequence[TrainableLayer]], inputs: Sequence[ErrorFeedback]) -> None:
    """Quantizes, in one batch, groups of layers that have the same shapes and grids, as experts do."""
    batch = ErrorFeedback.stacked(inputs)
    for layers in _by_grid(layer for group in groups for layer in group):
        parts = [_Rows(layer, slice(None), layer.matrix) for layer in layers]
        _search_rows(parts, batch)
        _round_rows(parts, batch)


def quantize_group(
    weights: Mapping[TrainableLayer, Tensor],
    inputs: ErrorFeedback,
    fishers: dict[TrainableLayer, Tensor],
    tokens: int = 0,
) -> None:
    """Quantizes layers that share their inputs, together. It takes their matrices out of `fishers`.

    `tokens` are those that the statistics come from.
    """

    def of_outputs(layer: TrainableLayer) -> tuple[Tensor, Tensor]:
        fisher = damped_fisher(fishers.pop(layer), _FISHER_DAMPING)
        order = (fisher.diagonal() * weights[layer].square().mean(-1)).argsort(descending=True, stable=True)
        return order, _factorized(fisher, order)[0]

    batch, device = ErrorFeedback.stacked([inputs]), inputs.order.device
    for layer in [layer for layer in weights if layer not in fishers]:
        quantize_layer(layer, weights[layer], inputs)
    for layers in _by_grid(layer for layer in weights if layer in fishers):
        outputs = ranks.divided([partial(of_outputs, layer) for layer in layers], device)
        _round_in_bands(weights, batch, dict(zip(layers, outputs, strict=True)), tokens)
    for layer in weights:
        fishers.pop(layer, None)


def search_scales(
    grid: Grid, inputs: ErrorFeedback, weight: Tensor, shared: Tensor | None = None
) -> list[Tensor]:
    """For `[batch, out, in]` weights, a tensor for each of `grid.specs`."""
    batch, rows, _ = weight.shape
    importance = inputs.uncompensated.repeat_interleave(rows, 0) if batch > 1 else inputs.uncompensated[0]
    params = grid.fit(weight.flatten(0, 1), importance, None if shared is None else shared.flatten(0, 1))
    return [getattr(params, name).unflatten(0, (batch, rows)) for name in grid.specs]


def round_weights(grid: Grid, inputs: ErrorFeedback, weight: Tensor, *searched: Tensor) -> list[Tensor]:
    """GPTQ and coordinate descent on `[batch, out, in]` weights, from the results of `search_scales`.

    Returns latent weights that round to its codes, the codes' errors, and a tensor for each of `grid.specs`.
    """
    (batch, rows, width), order = weight.shape, inputs.order
    groups, entries = grid.groups(width), torch.arange(batch, device=weight.device).unsqueeze(-1)

    def by_column(params: GridParams) -> Scales:
        scales = grid.rounding_scales(params)
        return scales.map(lambda each: each.reshape(-1, batch, rows, groups).permute(1, 3, 0, 2))

    params = _params(grid, (each.flatten(0, 1) for each in searched))
    if grid.nearby_changes and inputs.keeps_together(grid.group_size):
        params = grid.nearby(params)
    costs, group_of = inputs.uncompensated.gather(1, order), order // (width // groups)
    columns = weight.mT[entries, order].contiguous()
    _, errors, chosen = round_columns(columns, inputs.feedback, costs, group_of, by_column(params))
    params = params.map(
        lambda each: each.gather(0, chosen.mT.reshape(1, -1, groups))[0] if each.ndim == 3 else each
    )
    latent, errors = descend(columns, errors, inputs.descent, inputs.costs, group_of, by_column(params))
    restored = order.argsort()
    return [
        *(each[entries, restored].mT for each in (latent, errors)),
        *(getattr(params, name).reshape(batch, rows, -1) for name in grid.specs),
    ]


def _reordered(costs: Tensor, order: Tensor) -> Tensor:
    return costs[order].gather(1, order.expand_as(costs))


def _factorized(costs: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """U and D, where `costs` in this order is U D U^T with U a unit upper triangle. It needs no inverse."""
    factor = cholesky(_reordered(costs, order.flip(0)))
    diagonal = factor.diagonal().flip(0)
    factor = factor.flip(0, 1).div_(diagonal)
    return factor.contiguous(), diagonal.square()


def _round_in_bands(
    weights: Mapping[TrainableLayer, Tensor],
    inputs: ErrorFeedback,
    outputs: Mapping[TrainableLayer, Sequence[Tensor]],
    tokens: int,
) -> None:
    """`outputs` are each layer's `order` and `feedback`."""
    is_thorough = tokens >= AMPLE_TOKENS
    bands = min(_MOST_BANDS, tokens // _TOKENS_PER_BAND) if is_thorough else _BANDS
    for layer in () if is_thorough else outputs:
        for part in _in_parts(layer, weights[layer]):
            _search_rows([part], inputs)
    errors = {layer: weights[layer].new_empty(weights[layer].shape) for layer in outputs}
    # No error passes within a band, so those of the costliest outputs are narrow.
    for ends in pairwise((number / bands) ** 1.5 for number in range(bands + 1)):
        parts, pending = [], []
        for layer, (order, feedback) in outputs.items():
            start, stop = (round(end * len(order)) for end in ends)
            earlier, band = slice(start), slice(start, stop)
            if len(rows := order[band]):
                passed_on = feedback[earlier, band].T @ errors[layer][earlier]
                shift = torch.linalg.solve_triangular(feedback[band, band].T, passed_on, upper=False)
                parts.append(_Rows(layer, rows, weights[layer][rows].add_(shift)))
                pending.append((errors[layer][band], shift))
        if parts and is_thorough:  # scales for the weights as earlier bands have moved them
            _search_rows(parts, inputs)
        for (kept, shift), own in zip(pending, _round_rows(parts, inputs) if parts else (), strict=True):
            torch.sub(own, shift, out=kept)


def _by_grid(layers: Iterable[TrainableLayer]) -> Iterable[list[TrainableLayer]]:
    found = defaultdict(list)
    for layer in layers:
        found[layer.grid].append(layer)
    return found.values()


def _in_parts(layer: TrainableLayer, weight: Tensor) -> list[_Rows]:
    return [_Rows(layer, rows, weight[rows]) for rows in row_slices(weight)]


def _search_rows(parts: Sequence[_Rows], inputs: ErrorFeedback) -> None:
    has_shared = parts[0].layer.grid.specs["scale"].block == PER_TENSOR
    found = _divided(search_scales, parts, inputs, ["scale"] if has_shared else [])
    for (layer, rows, _), *params in zip(parts, *found, strict=True):
        layer.set_grid(_params(layer.grid, params), rows)


def _round_rows(parts: Sequence[_Rows], inputs: ErrorFeedback) -> Sequence[Tensor]:
    """Returns the errors of each part."""
    latents, errors, *found = _divided(round_weights, parts, inputs, parts[0].layer.grid.specs)
    for (layer, rows, _), latent, *params in zip(parts, latents, *found, strict=True):
        layer.set_grid(_params(layer.grid, params), rows)
        layer.matrix[rows] = latent
        layer.calibrated = True
    return errors


def _divided(
    work: Callable[..., list[Tensor]], parts: Sequence[_Rows], inputs: ErrorFeedback, names: Iterable[str]
) -> list[Sequence[Tensor]]:
    """Runs `work` on the parts' weights and named parameters, and returns each of its results by part.

    Each of `inputs` has an equal run of `parts`. Rows are independent, so each rank takes some.
    """
    grid, batch, sizes = parts[0].layer.grid, len(inputs.order), [len(part.weight) for part in parts]
    given = [[part.weight for part in parts]]
    given += [[getattr(part.layer.params, name)[part.rows] for part in parts] for name in names]
    shares = zip(
        *(torch.cat(each).unflatten(0, (batch, -1)).chunk(ranks.count(), 1) for each in given), strict=True
    )
    found = ranks.divided([partial(work, grid, inputs, *own) for own in shares], inputs.order.device)
    return [
        (each[0] if len(each) == 1 else torch.cat(each, 1)).flatten(0, 1).split(sizes)
        for each in zip(*found, strict=True)
    ]


def _params(grid: Grid, tensors: Iterable[Tensor]) -> GridParams:
    return GridParams(**dict(zip(grid.specs, tensors, strict=True)))
