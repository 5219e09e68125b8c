"""Sensitivity: the KL, in nats per token, that a change of one layer's weight alone would add.

To second order, the error e that the change makes in the layer's output adds the mean of (g . e)^2 / 2, where
the gradient g has the Fisher matrix as its covariance. `measure_sensitivity` estimates that. `inspect` gives
it the layers of a saved model, and mixed precision the rounding errors that a scheme is expected to make.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.batches import Batch, total_tokens
from hf_qat.calibration.fisher import fisher_gradients, label_noise, output_width, sign_noise, trimmed
from hf_qat.calibration.outside_blocks import input_feedbacks
from hf_qat.calibration.scale_recovery import recover_factors
from hf_qat.errors import QATError
from hf_qat.grids.activations import fake_quantize_blocks
from hf_qat.grids.grid import Grid
from hf_qat.grids.quantize import fake_quantize
from hf_qat.grids.scheme import Scheme
from hf_qat.layers.base import QuantizedLayer, find_blocks, find_layers
from hf_qat.layers.offloading import holding
from hf_qat.layers.states import unquantized
from hf_qat.layers.trainable import TrainableLayer, trainable_layers

_SAMPLED_ROWS = 256
_SEQUENCES_OF_PRIOR = 16


def measure_sensitivity(
    model: PreTrainedModel,
    layers: Sequence[Any],
    batches: Sequence[Batch],
    changed: Callable[..., Tensor] | None = None,
) -> dict[nn.Module, Tensor]:
    """For each layer, the KL that its errors add: first as if they were independent, then summed by batch.

    `changed(layer, *args, **kwargs)` gives the output of the changed layer, and the result is `[2, 1]`.
    Without it the change is not known yet, and the result is `[2, out]`, for errors of size 1 in each output.
    """
    sums = {
        layer: torch.zeros(2, 1 if changed else output_width(layer), device=model.device) for layer in layers
    }

    def add(layer: nn.Module, error: Tensor | None, gradient: Tensor) -> None:
        effects = trimmed(layer, gradient) if error is None else (gradient * error).sum(-1).reshape(-1, 1)
        sums[layer] += torch.stack([effects.square().sum(0), effects.sum(0).square()]).to(model.device)

    @torch.no_grad()
    def watch(
        layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor
    ) -> Callable[[Tensor], None]:
        # A broken layer's figure stays a number, so that it ranks first.
        error = (changed(layer, *args, **kwargs) - output).nan_to_num_(1e9, 1e9, -1e9) if changed else None
        return partial(add, layer, error)

    blocks = list(find_blocks(model).values())
    fisher_gradients(model, blocks, layers, batches, watch, sign_noise if changed else label_noise)
    ranks.add_up(sums.values())
    tokens = total_tokens(batches)
    return {layer: total.div_(2 * tokens) for layer, total in sums.items()}


@torch.no_grad()
def kl_of_schemes(
    model: PreTrainedModel, candidates: Mapping[TrainableLayer, Sequence[Scheme]], batches: Sequence[Batch]
) -> dict[TrainableLayer, dict[Scheme, float]]:
    """The KL that each layer would add if calibration quantized it by each of its candidate schemes.

    The layers are projections, or the embedding of tokens. Give a tied pair as its head.
    """
    homes = {module: block for block in find_blocks(model).values() for module in block.modules()}
    tokens = total_tokens(batches)
    estimates = {layer: dict.fromkeys(schemes, 0.0) for layer, schemes in candidates.items()}

    def estimate(layer: TrainableLayer, row_costs: Tensor, column_costs: Tensor) -> None:
        with holding(homes.get(layer, model)):
            weight = layer.float_weight()
        for scheme in candidates[layer]:
            estimates[layer][scheme] = rounding_cost(weight, scheme.grid, row_costs, column_costs) / tokens

    embeddings = [layer for layer in candidates if isinstance(layer, nn.Embedding)]
    projections = [layer for layer in candidates if layer not in embeddings]
    with unquantized(trainable_layers(model).values()):
        sensitivities = measure_sensitivity(model, list(candidates), batches)
        for layer, inputs in input_feedbacks(model, projections, batches):
            if inputs is not None:
                estimate(layer, sensitivities[layer][0], inputs.uncompensated)
        for layer in embeddings:
            ids = torch.cat([each for batch in batches for each in batch.sequences()])
            ranks.add_up([counts := ids.bincount(minlength=len(layer.matrix)).float()])
            estimate(layer, counts, sensitivities[layer][0])
    return estimates


@torch.no_grad()
def kl_of_rounded_inputs(
    model: PreTrainedModel, layers: Sequence[TrainableLayer], batches: Sequence[Batch], block_size: int
) -> dict[nn.Module, float]:
    """The KL that each projection would add if a kernel rounded its inputs to 8 bits, in blocks."""

    def changed(layer: TrainableLayer, inputs: Tensor) -> Tensor:
        return layer.forward(fake_quantize_blocks(inputs, block_size))

    with unquantized(trainable_layers(model).values()):
        sums = measure_sensitivity(model, layers, batches, changed) if layers else {}
    return {layer: float(each[0]) for layer, each in sums.items()}


def rounding_cost(weight: Tensor, grid: Grid, output_costs: Tensor, input_costs: Tensor) -> float:
    """The squared errors of rounding `weight`, times the costs of their rows and columns, from a sample."""
    at_stake = output_costs * (weight.square() * input_costs).sum(-1)
    # A sample of rows gives the share that is lost. A row with one huge weight can hold most of what is at
    # stake and lose little of it, so each row is drawn in proportion to its stake, at evenly spaced points.
    ends = at_stake.cumsum(0)
    points = (torch.arange(_SAMPLED_ROWS, device=weight.device) + 0.5) / _SAMPLED_ROWS * ends[-1]
    rows = weight[torch.searchsorted(ends, points).clamp_max(len(weight) - 1)]
    scales = grid.rounding_scales(grid.fit(rows, input_costs))
    errors = fake_quantize(rows, scales, scales) - rows
    shares = (errors.square() * input_costs).sum(-1) / (rows.square() * input_costs).sum(-1)
    return float(shares.nan_to_num(0).mean() * at_stake.sum())


@dataclass(frozen=True)
class Ranking:
    kl: dict[str, float]
    """What each layer adds alone, largest first. A tied pair is under its owner's name."""
    groups: list[list[str]]
    """The layers that read one tensor, which servers fuse."""


def rank_saved_layers(
    original: PreTrainedModel,
    saved: nn.Module,
    sequences: Tensor | Sequence[Tensor],
    tied_to: Mapping[str, str],
    counted: Sequence[Tensor] | None = None,
) -> Ranking:
    """The KL that each layer of `saved`, from `load_packed`, adds to its float `original`, both in fp32.

    `counted` marks each sequence's positions whose predictions count: by default, all. It freezes `original`.
    """
    layers = find_layers(saved, QuantizedLayer)
    _require_same_layers(original, saved, layers)
    original.requires_grad_(False)  # so that no activations are kept for the weights' gradients
    factors = recover_factors(original, saved, sequences[0])
    names = {original.get_submodule(name): name for name in layers}

    def changed(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """The saved layer's output, with channel scaling taken out."""
        if (name := names[module]) in factors.inputs:
            args = (args[0] * factors.inputs[name], *args[1:])
        return layers[name](*args, **kwargs) / factors.outputs.get(name, 1)

    batches = [
        Batch({"input_ids": ids[None].to(original.device), "use_cache": False}, int(mask.sum()), (mask,))
        for ids, mask in zip(sequences, counted or map(torch.ones_like, sequences), strict=True)
    ]
    sums: dict[str, Any] = defaultdict(float)
    for module, each in measure_sensitivity(original, list(names), batches, changed).items():
        sums[tied_to.get(names[module], names[module])] += each
    kl = _steadied({name: each.flatten().tolist() for name, each in sums.items()}, len(batches))
    return Ranking(dict(sorted(kl.items(), key=lambda item: -item[1])), factors.groups)


def _steadied(estimates: Mapping[str, Sequence[float]], sequences: int) -> dict[str, float]:
    """One KL from each layer's two estimates.

    Attention adds up the errors of a sequence's tokens, so the summed estimate is the right one, but it has
    one noisy sample a sequence. Its ratio to the independent one, which is steady, is therefore drawn towards
    that of the same layer in the other blocks.
    """
    ratios = {name: summed / (independent or 1) for name, (independent, summed) in estimates.items()}
    kinds = {name: re.sub(r"\.\d+\.", ".", name) for name in ratios}
    alike = defaultdict(list)
    for name, ratio in ratios.items():
        alike[kinds[name]].append(ratio if math.isfinite(ratio) else 1)
    own = sequences / (sequences + _SEQUENCES_OF_PRIOR)
    kl = {n: (own * ratios[n] + (1 - own) * fmean(alike[kinds[n]])) * estimates[n][0] for n in ratios}
    return {name: math.inf if math.isnan(value) else value for name, value in kl.items()}


def _require_same_layers(original: PreTrainedModel, saved: nn.Module, layers: Mapping[str, Any]) -> None:
    theirs: dict[str, Any] = dict(original.named_modules())
    if theirs.keys() - dict(saved.named_modules()).keys() or any(
        name not in theirs or theirs[name].weight.shape != layer.weight.shape
        for name, layer in layers.items()
    ):
        raise QATError(
            f"{original.name_or_path} has other layers than the saved model: "
            "give the float model that it was made from as --reference."
        )
