"""Estimates the KL that each layer would add at each bit width.

To second order it is the rounding error, weighted by how strongly each output moves the model's predictions
(the Fisher information) and by the part of each input that compensated rounding cannot make up for.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.batches import Batch
from hf_qat.calibration.fisher import prediction_gradients, sparing_memory
from hf_qat.calibration.loose import gather_compensations
from hf_qat.calibration.rounding import Compensation
from hf_qat.grid.quantize import fake_quantize
from hf_qat.grid.scales import search_grid
from hf_qat.grid.scheme import BIT_WIDTHS
from hf_qat.layers.base import find_blocks
from hf_qat.layers.paging import holding
from hf_qat.layers.states import unquantized
from hf_qat.layers.trainable import TrainableLayer, trainable_layers

_SAMPLED_ROWS = 256


@torch.no_grad()
def harm_by_bits(
    model: PreTrainedModel, layers: Sequence[TrainableLayer], batches: Sequence[Batch]
) -> dict[TrainableLayer, dict[int, float]]:
    """For projections of a model that gives logits. The figures share one unknown factor."""
    fishers = {layer: layer.base_scale.new_zeros(len(layer.matrix)) for layer in layers}

    def take(layer: TrainableLayer, rows: Tensor) -> None:
        fishers[layer] += rows.square().sum(0)

    with unquantized(trainable_layers(model).values()):
        blocks = list(find_blocks(model).values())
        with sparing_memory(model, blocks):
            prediction_gradients(model, layers, batches, take)
        ranks.add_up(fishers.values())
        homes = {module: block for block in blocks for module in block.modules()}
        harm = {}
        for layer, inputs in gather_compensations(model, layers, batches):
            with holding(homes.get(layer, model)):
                harm[layer] = _harm(layer, fishers[layer], inputs)
        return harm


def _harm(layer: TrainableLayer, fisher: Tensor, inputs: Compensation | None) -> dict[int, float]:
    if inputs is None:
        return dict.fromkeys(BIT_WIDTHS, 0.0)
    variance, weight = inputs.uncompensated, layer.float_weight()
    at_stake = fisher * (weight.square() * variance).sum(-1)
    # A sample of rows gives the share that is lost. A row with one huge weight can hold most of what is at
    # stake and lose little of it, so each row is drawn in proportion to its stake.
    rows = weight[_spread_over(at_stake, _SAMPLED_ROWS)]
    harm = {}
    for bits in BIT_WIDTHS:
        scheme = replace(layer.scheme, bits=bits)
        error = fake_quantize(rows, *search_grid(rows, variance, scheme), scheme) - rows
        shares = (error.square() * variance).sum(-1) / (rows.square() * variance).sum(-1)
        harm[bits] = float(shares.nan_to_num(0).mean() * at_stake.sum())
    return harm


def _spread_over(sizes: Tensor, count: int) -> Tensor:
    """The items under `count` evenly spaced points, with the items laid end to end."""
    ends = sizes.cumsum(0)
    points = (torch.arange(count, device=sizes.device) + 0.5) / count * ends[-1]
    return torch.searchsorted(ends, points).clamp_max(len(sizes) - 1)
